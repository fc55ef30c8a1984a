"""A training run, and its way into Flax."""
