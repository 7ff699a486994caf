"""What plugins are written against. Imports only the standard library and pluggy."""
