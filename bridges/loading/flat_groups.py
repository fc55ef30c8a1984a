"""Finds the parameters in the flat vectors of apex's FP16_Optimizer."""

import collections
from collections.abc import Mapping, Sequence

import torch

from bridges.loading.keys import bare
from bridges.loading.names import Grouped, Names, flattened
from jaxoptim.core.errors import MigrationError, listing


def flat_members(
    masters: Sequence[torch.Tensor],
    params: Mapping[str, torch.Tensor],
    names: Names | None,
    notes: list[str],
) -> Grouped:
    """The names in each group. A master, rounded, has its parameter's values, which identify it."""
    given = None if names is None else collections.deque(flattened(names))
    by_first = collections.defaultdict[object, list[str]](list)
    for name, param in params.items():
        if param.numel():
            by_first[param.dtype, param.reshape(-1)[0].item()].append(name)
    dtypes, groups, taken = {param.dtype for param in params.values()}, [], set[str]()
    for index, master in enumerate(masters):
        group, rest = [], master.detach().reshape(-1)
        while rest.numel():
            fitting = [
                name
                for dtype in dtypes
                for name in by_first[dtype, rest[0].to(dtype).item()]
                if name not in taken and _starts_with(rest, params[name])
            ]
            place = f"entry {master.numel() - rest.numel()} of FP16_Optimizer's group {index}"
            if given is not None:
                wanted = given.popleft() if given else ""
                fitting = [name for name in fitting if name in (wanted, bare(wanted))]
            if not fitting:
                way_out = "Check names=." if given is not None else "They are from different steps."
                raise MigrationError(
                    f"No weight has the values of the masters at {place}. {way_out}"
                )
            if len(fitting) > 1:
                raise MigrationError(
                    f"The masters at {place} are ambiguous: they could be {listing(fitting)}. Pass "
                    "names=, with the parameters' names in the optimizer's order."
                )
            group += fitting
            taken.update(fitting)
            rest = rest[params[fitting[0]].numel() :]
        groups.append(group)
    if given:
        raise MigrationError(
            f"FP16_Optimizer's groups have no room for {listing(given)} of names=."
        )
    origin = "inferred" if names is None else "from names=, and checked"
    notes.append(f"The parameters' names were {origin} by the values of their float32 masters.")
    return groups


def _starts_with(vector: torch.Tensor, param: torch.Tensor) -> bool:
    return vector[: param.numel()].to(param.dtype).equal(param.detach().reshape(-1))
