"""The stages `fp8-linear` and `int8-linear`."""
