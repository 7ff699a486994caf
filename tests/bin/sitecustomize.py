"""Runs in pytest, and in each Python that a test starts."""

import gc

# At its usual rate, the collector takes a fifth of the time of importing torch.
gc.set_threshold(100_000, 20, 20)
