"""The stored result, and all that is worked out from it."""
