"""Python environments that the harness builds, for backends that need other packages."""
