"""Carry out a plan on GPUs or a cluster, so that it can be stopped and resumed."""
