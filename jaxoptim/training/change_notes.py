"""Describes what a change of optimizer does to the state."""

import collections
from collections.abc import Iterable, Mapping

from jaxoptim.core.errors import listing
from jaxoptim.core.names import lineage
from jaxoptim.training.keyed_leaves import Key, KeyedLeaf


def change_notes(
    old: list[KeyedLeaf], new: list[KeyedLeaf], sources: Mapping[Key, Key]
) -> list[str]:
    """Sentences about what was reset, dropped or moved. `sources` maps new keys to old ones."""
    before, after = ([k for x in each if x.is_memory for k in x.keys] for each in (old, new))
    used = {key._replace(tower="") for key in sources.values()}
    used |= {
        key._replace(parameter=name) for key in used for name in lineage(key.parameter) if name
    }
    dropped = [key for key in before if key._replace(tower="") not in used]
    fresh = [key for key in after if key not in sources]
    moved = [sources[k] for k in after if k in sources and sources[k].kind != k.kind]
    notes = [f"{each} is reset." for each in _described(fresh)]
    notes += [f"{each} was dropped." for each in _described(dropped)]
    notes += [f"{each} went to the new optimizer by name." for each in _described(moved)]

    switched = {key.parameter for key in moved if key.slot == "step"}
    plain = {k.kind for k in after if k.slot == "count" and k in sources} - {"Lookahead"}
    rules = {key.kind for key in after if key.slot == "step"}
    late = (
        key
        for key in fresh
        if key.parameter
        and (key.kind in plain or (key.kind in rules and key.parameter in switched))
    )
    return notes + [
        f"Warning: {each} is new, but its step count continues, so the first updates may be far "
        "too large. Add a warm-up, or start a new optimizer with Run.start."
        for each in _described(late)
    ]


def _described(keys: Iterable[Key]) -> list[str]:
    """A phrase for each kind of stage among `keys`."""
    by_kind = collections.defaultdict(list)
    for key in keys:
        by_kind[key.kind].append(key)
    phrases = []
    for kind, own in by_kind.items():
        slots = ", ".join(dict.fromkeys(key.slot for key in own))
        names = dict.fromkeys(key.parameter for key in own if key.parameter)
        phrases.append(f"The {kind} state ({slots})" + (f" of {listing(names)}" if names else ""))
    return phrases
