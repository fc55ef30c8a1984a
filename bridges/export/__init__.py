"""Writes a `Run` into live torch objects."""
