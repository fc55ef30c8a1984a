"""Turns the entries of corpus.json and schedulers.json back into checkpoints.

tests/originals/record_state_dicts.py wrote them from the real classes. Each entry has:

    class     What wrote it.
    by        The releases that write this layout. "1.6.0>2.0.0" is a file of the first release
              that the second one loaded, trained and saved again.
    group     The settings of its one group.
    state     Each parameter's slots, or one entry if all have the same.
    shapes    The parameters' shapes, if they are not (4, 3) and (4,).
    loads     The classes that it may load as, which all compute the same. Or:
    asks      The classes that the question must offer. With neither, it is not one of ours.
    as        The class that it then continues as, if that is another.
    names     Words that a note must have, where another class saves the very same.

An entry of schedulers.json is SGD's, with:

    scheduler The scheduler's state dict after 3 steps.
    rates     The rates of the next updates, in the release that wrote it.
"""

import collections
import json
import re
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from torch.optim import lr_scheduler, swa_utils

CORPUS, SCHEDULERS = (
    json.loads(Path(__file__).with_name(f"{name}.json").read_text())
    for name in ("corpus", "schedulers")
)


def label(entry):
    return f"{entry['class']} of {entry['by'].split(', ')[0]}".replace(" ", "_")


def find(name, by=""):
    """The last entry for a class that has `by` among its writers, and was not saved again."""
    wrote = re.compile(rf"(^|, )[^>,]*{re.escape(by)}[^>,]*($|,)")
    return [each for each in CORPUS if each["class"] == name and wrote.search(each["by"])][-1]


def _quantized(name, shape, homes):
    """A stand-in that is pickled as torchao's tensor subclass is, with its name and fields."""
    home = f"torchao.optim.subclass_{name.removeprefix('OptimState')}"
    homes.update({n: homes.get(n, types.ModuleType(n)) for n in ("torchao", "torchao.optim", home)})
    members = {"__module__": home, "__torch_dispatch__": classmethod(lambda *_: NotImplemented)}
    kind = vars(homes[home]).setdefault(name, type(name, (torch.Tensor,), members))
    tensor, bits = torch.Tensor._make_wrapper_subclass(kind, shape), int(name[-4])
    codes = torch.ones(shape if bits == 8 else [tensor.numel() // 2], dtype=torch.uint8)
    scale, qmap = torch.ones(tensor.numel() // 256), torch.linspace(0, 1, 2**bits)
    vars(tensor).update(codes=codes, scale=scale, qmap=qmap, signed=False, block_size=256)
    vars(tensor).update({"_shape": tensor.shape} if bits == 4 else {})
    return tensor


def _decode(value, shape, homes, sequence):
    if isinstance(value, dict):
        return {key: _decode(item, shape, homes, sequence) for key, item in value.items()}
    if isinstance(value, list):
        return sequence(_decode(item, shape, homes, sequence) for item in value)
    if isinstance(value, str) and value.startswith("<torch."):
        return getattr(torch, value[7:-1])
    if not (found := re.fullmatch(r"<(?:(\w+):)?(\w+) (\S*)(?: =(.+))?>", str(value))):
        return value
    subclass, dtype, size, only = found.groups()
    size = shape if size == "param" else [int(n) for n in size.split(",") if n]
    if subclass:
        return _quantized(subclass, size, homes)
    return torch.full(size, float(only or 0.25)).to(getattr(torch, dtype))


class _Attribute:
    """It is pickled as a method is: by its owner and its name."""

    def __init__(self, owner, name):
        self.owner, self.name = owner, name

    def __reduce__(self):
        return getattr, (self.owner, self.name)


def _decode_scheduler(value):
    if isinstance(value, dict) and "<Counter>" in value:
        return collections.Counter(value["<Counter>"])
    if isinstance(value, dict):
        return {key: _decode_scheduler(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_decode_scheduler(item) for item in value]
    if found := re.fullmatch(r"<(method|function) (\w+)\.(\w+)>", str(value)):
        kind = getattr(swa_utils if found[2] == "SWALR" else lr_scheduler, found[2])
        return _Attribute(object.__new__(kind) if found[1] == "method" else kind, found[3])
    return value


def write(entry, path, extra=()):
    """Saves the entry beside a model, with `extra` keys in its group."""
    shapes, homes = entry.get("shapes", [[4, 3], [4]]), {}
    first = 140_000_000_000_000 if entry.get("keyed_by_address") else 0
    keys = [first + index * (64 if first else 1) for index in range(len(shapes))]
    states = entry["state"] * (len(shapes) // len(entry["state"]))
    state = {
        key: _decode(slots, shape, homes, list)
        for key, slots, shape in zip(keys, states, shapes, strict=True)
        if slots is not None
    }
    group = _decode(entry["group"], None, homes, tuple) | dict(extra) | {"params": keys}
    model = dict(zip(["weight", "bias"], map(torch.ones, shapes), strict=False))
    parts = {"model": model, "optimizer": {"state": state, "param_groups": [group]}}
    if "scheduler" in entry:
        parts["scheduler"] = _decode_scheduler(entry["scheduler"])
    with mock.patch.dict(sys.modules, homes):
        torch.save(parts, path)
    return path
