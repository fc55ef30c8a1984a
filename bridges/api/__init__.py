"""The public functions that move a run between torch and JAX."""
