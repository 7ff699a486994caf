"""The harness. It names no backend and no workload."""
