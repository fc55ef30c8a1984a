"""Runs a torch module in JAX, or compares it with its Flax port."""
