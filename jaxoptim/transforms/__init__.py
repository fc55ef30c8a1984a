"""Transformations that route, clip or wrap other transformations."""
