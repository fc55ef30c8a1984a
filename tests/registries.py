"""Hides what one test registers from all other tests."""

from jaxoptim.core.registry import OPTIMIZERS


def isolate(monkeypatch):
    entries = {source: dict(named) for source, named in OPTIMIZERS._entries.items()}
    monkeypatch.setattr(OPTIMIZERS, "_entries", entries)
