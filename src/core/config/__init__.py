"""Read `bench.toml` and flags, and check them."""
