"""Finds the Flax call that corresponds to each call of a torch module.

Two modules correspond if they hold the same weights, whatever their names are. The layers of a
stack all hold the same leaves, and their calls correspond in the order in which they run.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bridges.description.weights import Weight
from bridges.layouts import Destination
from bridges.layouts.flax_names import normalized
from bridges.models.calls import Call, Pass
from jaxoptim.core.names import lineage

Part = tuple[str, range | None]
"""A Flax leaf and, if it joins or stacks several weights, one weight's range of its last axis."""

Leaves = Mapping[str, frozenset[Part]]
"""The parts that each module contains, at any depth."""


def pair_calls(
    theirs: Pass,
    ours: Pass,
    weights: Sequence[Weight],
    destinations: Mapping[str, Sequence[Destination]],
) -> dict[Call, Call]:
    """Returns the Flax call for each torch call that has one."""
    held = [
        (
            use.name,
            (
                destination.name,
                next((i for i in destination.index[::-1] if isinstance(i, range)), None),
            ),
        )
        for weight in weights
        for use in weight.uses
        for destination in destinations[weight.name]
        if not destination.is_buffer
    ]
    in_torch, in_flax = _by_module(held), _by_module((part[0], part) for _, part in held)
    torch_groups, flax_groups = _groups(theirs.calls, in_torch), _groups(ours.calls, in_flax)
    pairs: dict[Call, Call] = {}
    for (own, depth), calls in torch_groups.items():
        whole = frozenset[Part]().union(*(in_flax[leaf] for leaf, _ in own))
        matched = zip(calls, flax_groups.get((whole, depth), ()), strict=False)
        pairs.update(matched if whole == own else _columns(matched, own))
    modules = {call.name: other.name for call, other in pairs.items()}
    pairs |= _without_weights(theirs, ours, modules, in_torch)
    return _scan_steps(torch_groups, ours.scans, modules) | pairs


def _by_module(held: Iterable[tuple[str, Part]]) -> Leaves:
    leaves = collections.defaultdict(set)
    for weight, part in held:
        for module in lineage(weight):
            leaves[module].add(part)
    return {module: frozenset(each) for module, each in leaves.items()}


def _columns(
    matched: Iterable[tuple[Call, Call]], own: Iterable[Part]
) -> Iterator[tuple[Call, Call]]:
    """Pairs a layer that Flax joins with its siblings with its columns of the joined output."""
    columns = next(columns for _, columns in own) or range(0)
    for call, other in matched:
        outputs = [each[..., columns.start : columns.stop] for each in other.outputs[:1]]
        if [each.shape for each in outputs] == [each.shape for each in call.outputs]:
            yield call, dataclasses.replace(other, outputs=outputs)


def _groups(calls: Sequence[Call], leaves: Leaves) -> dict[tuple[frozenset[Part], int], list[Call]]:
    """Groups calls by their leaves and by depth, as a wrapper has the same leaves as its child."""
    groups = collections.defaultdict(list)
    for call in calls:
        if own := leaves.get(call.name):
            depths = {name.count(".") for name in call.inner if leaves.get(name) == own}
            groups[own, len(depths)].append(call)
    return groups


def _without_weights(
    theirs: Pass, ours: Pass, modules: Mapping[str, str], leaves: Leaves
) -> dict[Call, Call]:
    """Pairs modules without weights, such as activations, by their name in paired parents."""
    wanted, found = collections.defaultdict(list), collections.defaultdict(list)
    for call in theirs.calls:
        parent, _, own = call.name.rpartition(".")
        # Skip numbers, which are only positions, and outputs without a gradient, whose conventions
        # may differ.
        if call.name not in leaves and parent in modules and call.node and not own.isdigit():
            wanted[normalized(f"{modules[parent]}.{own}")].append(call)
    for call in ours.calls:
        found[normalized(call.name)].append(call)
    same = (name for name in wanted if len(wanted[name]) == len(found[name]))
    return {a: b for name in same for a, b in zip(wanted[name], found[name], strict=True)}


def _scan_steps(
    groups: Mapping[Any, list[Call]], scans: Sequence[list[Call]], modules: Mapping[str, str]
) -> dict[Call, Call]:
    """Pairs torch's numbered layers with the steps of a scan, if Flax has no module for a layer."""
    pairs: dict[Call, Call] = {}
    free = list(scans)
    for calls in groups.values():
        names = {call.name for call in calls}
        if len(names) > 1 and all(name.rpartition(".")[2].isdigit() for name in names):
            steps = next((steps for steps in free if len(steps) == len(calls)), None)
            if steps and not names & modules.keys():
                free.remove(steps)
                pairs.update(zip(calls, steps, strict=True))
    return pairs
