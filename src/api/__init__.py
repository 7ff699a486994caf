"""The library. Each function imports what it needs, so that a worker can import the package."""
