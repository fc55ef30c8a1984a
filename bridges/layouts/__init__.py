"""Where each torch weight goes in a Flax model. One map serves weights and slots, both ways."""

from bridges.layouts.conversions import Convert
from bridges.layouts.place import Place
from bridges.layouts.placement import Placement, find_places, place_weights
from bridges.layouts.spelling import Rename
from bridges.layouts.splits import split_notes

__all__ = ["Convert", "Place", "Placement", "Rename", "find_places", "place_weights", "split_notes"]


def torch_places(weights):  # TEMPORARY
    from bridges.layouts.placement import _own_place

    return {w.name: _own_place(w) for w in weights}


def flax_places(weights, target, rename):  # TEMPORARY
    from bridges.layouts.placement import _on_leaves, match

    return {
        n: p[0] for n, p in _on_leaves(match(weights, target, rename, {}, []), target).items() if p
    }
