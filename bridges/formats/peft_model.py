"""Computes the weights of a PEFT model from its base and its adapters, without PEFT."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from bridges.description.notes import Question
from bridges.description.tensors import Shape, Tensor
from bridges.description.weights import Use, Weight
from bridges.sources.peft import ADAPTER, PREFIX, saved_name
from jaxoptim.core.names import lineage

ADAPTED = re.compile(rf"(.*)\.({ADAPTER})(\.weight|\.bias|)")
"""An adapter's saved name: its layer, its kind and its last part."""
_ORDER = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
_WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")
_WRONG_BASE = "Pass the base model of these adapters as {base}, or the PEFT model as {model}."


def short_name(name: str) -> str:
    """Returns a name as in PEFT's own file, without the prefix. DeepSpeed saves the live names."""
    return (saved_name(name) if ".default" in name else name).removeprefix(PREFIX)


def on_base(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], base: Sequence[Weight]
) -> list[Weight]:
    """Combines the saved tensors with those of `base`, with the PEFT model's names and order."""
    saved = {short_name(name): t for name, t in tensors.items() if ".original_module." not in name}
    # `get_peft_model` changes the base in place, so it may have adapters already.
    base = [weight for weight in base if saved_name(weight.name) == weight.name]
    uses = {_bare(use.name): (use.module, weight) for weight in base for use in weight.uses}
    adapters, copies = _adapters(saved), _copies(config, saved, uses)
    # The rest are biases that train, and embeddings that may have been resized.
    saved = {_bare(name): tensor for name, tensor in saved.items()}
    if lost := sorted({*saved, *(f"{home}.weight" for home in adapters)} - uses.keys()):
        raise Question(f"The base lacks {lost[0]!r}.", _WRONG_BASE)
    for home, adapter in adapters.items():
        name = f"{home}.weight"
        _check_fit(home, saved.get(name, uses[name][1].tensor).shape, adapter)
    added, found = adapters | copies, dict[Weight, Weight]()
    last = {home: name for name in uses for home in lineage(name) if home in added}
    for name, (module, weight) in uses.items():
        trains = name in saved and name.endswith("bias") and config.get("bias", "none") != "none"
        own = Weight(saved.get(name, weight.tensor), [], weight.is_buffer, not trains)
        found.setdefault(weight, own).uses.append(Use(_live(name, adapters, copies), module))
        for home in (home for home in lineage(name) if last.get(home) == name):
            found |= {each: each for each in added.pop(home)}
    # A head that is not in the base comes last.
    return [*found.values(), *(weight for weights in added.values() for weight in weights)]


def _adapters(saved: dict[str, Tensor]) -> dict[str, list[Weight]]:
    """Removes the adapters from `saved`, and returns them in order for each layer."""
    found: dict[str, list[Weight]] = {}
    matches = filter(None, map(ADAPTED.fullmatch, list(saved)))
    for match in sorted(matches, key=lambda each: (_ORDER.index(each[2]), each[3] == ".bias")):
        (home, kind, leaf), tensor = match.groups(), saved.pop(match[0])
        leaf = leaf or (".weight" if kind == "lora_magnitude_vector" else "")
        use = Use(f"{PREFIX}{home}.{kind}.default{leaf}")
        found.setdefault(home, []).append(Weight(tensor, [use]))
    return found


def _copies(
    config: Mapping[str, Any], saved: dict[str, Tensor], uses: Mapping[str, tuple[Any, Weight]]
) -> dict[str, list[Weight]]:
    """Removes the trained copies of `modules_to_save` from `saved`, and returns them by module."""
    found: dict[str, list[Weight]] = {}
    endings, positions = (
        tuple(config.get("modules_to_save") or ()),
        {n: i for i, n in enumerate(uses)},
    )
    for name in sorted(
        saved, key=lambda n: (positions.get(n, 0), n.rpartition(".")[0], "bias" in n)
    ):
        if home := next((each for each in [*lineage(name)][1:] if each.endswith(endings)), None):
            module, original = uses.get(name, (None, None))
            use = Use(f"{PREFIX}{home}.modules_to_save.default{name.removeprefix(home)}", module)
            is_buffer = original is not None and original.is_buffer
            found.setdefault(home, []).append(Weight(saved.pop(name), [use], is_buffer))
    return found


def _bare(name: str) -> str:
    return _WRAPPED.sub("", name).removeprefix(PREFIX)


def _live(name: str, adapted: Collection[str], copied: Collection[str]) -> str:
    """Returns the name that a tensor of the base has in the PEFT model."""
    if home := next((home for home in lineage(name) if home in copied), None):
        return f"{PREFIX}{home}.original_module{name.removeprefix(home)}"
    home, _, leaf = name.rpartition(".")
    return f"{PREFIX}{home}.base_layer.{leaf}" if home in adapted else PREFIX + name


def _check_fit(home: str, shape: Shape, adapter: Sequence[Weight]) -> None:
    matrices = [weight.shape for weight in adapter if len(weight.shape) == 2]
    sizes = [matrices[0][1], matrices[1][0]] if len(matrices) == 2 else []
    if len(shape) == 2 and sorted(sizes) != sorted(shape):
        text = f"The base's {home!r} has shape {shape}, which does not fit its adapter {matrices}."
        raise Question(text, _WRONG_BASE)
