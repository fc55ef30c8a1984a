"""Cerebras' rules about parameter names, as globs that also match Flax's names."""

import re
from collections.abc import Iterable, Mapping, Sequence

from jaxoptim.core.globs import escape

# Cerebras detects a norm by its module's type. A config has no types, so use the usual names.
_NORMS = (
    "*[Nn]orm[!a]*weight",
    "*[Nn]ormaliz*.weight",
    *(f"{start}[lbg]n{end}.weight" for start in ("", "*[._]") for end in ("", "[_0-9]*")),
    "scale",
    "*.scale",
)
FLAT_LAYER_TYPES = {
    "embedding": ("*embedding*weight*", "*weight*embedding*"),
    "decoder_kernel": ("*linear*weight*", "*dense*weight*", "*weight*linear*", "*weight*dense*"),
}
# Model Zoo's models define all except the first two. These patterns are from GPT, BERT and T5.
TRAINER_LAYER_TYPES = {
    "embedding": ("*embedding*weight",),
    "decoder_kernel": (
        "*decoder*dense*weight",
        "*decoder*linear*weight",
        "*decoder*linear*expert_weights",
    ),
    "decoder_attention": ("*decoder*attn*dense*weight",),
    "encoder_attention": ("*encoder*attn*dense*weight",),
    "pooler": ("*pooler*weight",),
    "lm_head": ("*lm_head*weight",),
    **{
        f"{half}_{kind}": tuple(f"*{half}*{pattern}" for pattern in patterns)
        for half in ("encoder", "decoder")
        for kind, patterns in {
            "input_ffn": ("ffn.ffn.[!1]*weight", "ffn.ffn.[!1]*expert_weights"),
            "output_ffn": ("ffn.ffn.1*weight", "ffn.ffn.1*expert_weights"),
            "qkv_projection": ("attn.proj_[qkv]*dense*weight",),
            "output_projection": ("attn.proj_output*dense*weight",),
        }.items()
    },
}

_WEIGHT = re.compile(r"(?:\.|(?<=\*))weight\*?$")
_INDEX = re.compile(r"\.(?=\d)")
_CLASS = re.compile(r"(?<=\*)(dense|linear|decoder|encoder|embedding)")


def _with_flax(globs: Iterable[str]) -> tuple[str, ...]:
    """`globs`, and the same for Flax's `kernel`, `scale`, `embedding`, `layers_0` and `Dense_0`."""
    widened = []
    for glob in globs:
        flax = _CLASS.sub(lambda m: f"[{m[0][0].upper()}{m[0][0]}]{m[0][1:]}", glob)
        flax = _INDEX.sub("[._]", flax)
        if _WEIGHT.search(flax):
            leaves = (_WEIGHT.sub(f".{leaf}", flax) for leaf in ("kernel", "scale", "embedding"))
            widened += [glob, *leaves]
        else:
            widened.append(_INDEX.sub("[._]", glob))
    return tuple(dict.fromkeys(widened))


def layer_globs(layer_type: str, globs: Sequence[str]) -> tuple[str, ...]:
    """The globs of a layer type of `adjust_learning_rate`."""
    tables = ("embedding", "*.embedding") if layer_type == "embedding" else ()
    return _with_flax(globs) + tables


def tag_globs(patterns: Sequence[str]) -> tuple[str, ...]:
    """The globs of a tag, whose patterns are anchored only at their end."""
    return _with_flax(pattern if pattern.startswith("*") else f"*{pattern}" for pattern in patterns)


def exempt_globs(norms: Sequence[str] | None) -> tuple[str, ...]:
    """Globs for the parameters without weight decay: names that contain "bias" or a norm's name."""
    return ("*bias*", *(_NORMS if norms is None else (f"*{escape(norm)}*" for norm in norms)))


def norms_among(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The modules that have a `scale`, or a `weight` that is a vector or shaped like their bias."""
    gains = {}
    for name, shape in shapes.items():
        module, _, leaf = name.rpartition(".")
        elementwise = len(shape) == 1 or shape == shapes.get(f"{module}.bias")
        if leaf == "scale" or (leaf == "weight" and elementwise):
            gains[module] = leaf, shape
    for name, shape in shapes.items():  # A norm has no submodule and no matrix.
        module, dot, _ = name.rpartition(".")
        if module in gains and len(shape) > 1 and shape != gains[module][1]:
            del gains[module]
        while dot:
            module, dot, _ = module.rpartition(".")
            gains.pop(module, None)
    # Linen's variables have one more level than the trained parameters.
    return [module.removeprefix("params.") or leaf for module, (leaf, _) in gains.items()]
