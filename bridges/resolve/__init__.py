"""Resolves a `SavedRun` and the user's arguments to a `TorchRun`, or raises a question."""
