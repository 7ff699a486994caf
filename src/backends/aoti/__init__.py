"""AOTInductor: export, compile to a shared library, and run that."""
