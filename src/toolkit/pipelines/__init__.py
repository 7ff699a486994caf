"""A base for workloads that run a diffusers pipeline, and what it is made of."""
