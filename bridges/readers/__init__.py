"""Reads checkpoint files into plain tensors and dicts. No code in a file is run."""
