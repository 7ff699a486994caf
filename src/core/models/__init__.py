"""Handle live models. Everything here needs torch."""
