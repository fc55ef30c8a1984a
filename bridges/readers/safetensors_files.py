"""Reads a safetensors file. The safetensors library cannot read a bucket or free mapped pages."""

import json
import math
from typing import Any

import torch

from bridges.readers.limits import JSON_BYTES, DamageError
from bridges.readers.paths import File
from bridges.readers.placeholders import opaque_tensor
from bridges.readers.records import Record
from bridges.readers.storages import stored_tensor
from bridges.readers.torch_files import Document

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "BOOL": "bool",
}


def read_safetensors(file: File) -> Document:
    """Reads the tensors. The file has the length of a JSON header, the header, and the data."""
    position = base = 8 + int.from_bytes(file.read(0, 8), "little")
    if base > JSON_BYTES:
        raise DamageError(f"its header declares {base:,} bytes")
    header = json.loads(bytes(file.read(8, base)))
    metadata, tensors = header.pop("__metadata__", None) or {}, dict[str, Any]()
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
        dtype = getattr(torch, _DTYPES.get(entry["dtype"], ""), None)
        fits = dtype is None or math.prod(shape) * dtype.itemsize == stop - start
        if base + start != position or not fits or min(shape, default=0) < 0:
            raise DamageError(
                f"the offsets of {name!r} do not fit its shape or its position in the file"
            )
        record, position = Record.at(file, position, stop - start), base + stop
        if dtype is None:
            tensors[name] = opaque_tensor(entry["dtype"])
        else:
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            tensors[name] = stored_tensor(record, 0, dtype, shape, strides)
    if position != file.size:
        raise DamageError(f"its tensors end at byte {position:,}, but it has {file.size:,}")
    tensors = dict(sorted(tensors.items()))
    # `save_model` stores a tied weight once, and its other names here.
    ties = {n: tensors[kept] for n, kept in metadata.items() if kept in tensors and "." in n}
    return Document(tensors | ties | tensors, "safetensors", ordered=False)
