"""`Run`, its conversion to and from Flax, checkpoints, and the training loops."""
