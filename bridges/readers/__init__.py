"""Checkpoint files in, plain tensors and dicts out. Nothing in a file is run as code."""
