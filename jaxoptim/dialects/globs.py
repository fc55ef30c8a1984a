"""Globs over parameter names that several dialects use."""

# Flax calls a norm's weight `scale`, and Linen numbers the modules that it names itself.
BERT_NO_DECAY = ("*bias*", "*LayerNorm.weight*", "*LayerNorm.scale", "*LayerNorm_*.scale")


def excluding(globs: tuple[str, ...]) -> tuple[str, ...]:
    """The globs that exclude what `globs` match."""
    return tuple(f"!{glob}" for glob in globs)
