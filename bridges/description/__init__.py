"""Describes a torch run as plain data. This package imports no other part of the bridge."""
