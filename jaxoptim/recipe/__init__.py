"""A whole optimization set-up as plain data, and the one builder for it."""
