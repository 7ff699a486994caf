"""Turn a configuration into cells, finding every mistake before anything runs."""
