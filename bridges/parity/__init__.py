"""Runs a torch optimizer and an optax transformation side by side."""
