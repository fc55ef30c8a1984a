"""Maps torch's weights to the leaves of a Flax model. The map also serves slots, both ways."""

from bridges.layouts.conversions import Convert
from bridges.layouts.filling import fill
from bridges.layouts.flax_model import spans_hosts
from bridges.layouts.flax_names import Rename
from bridges.layouts.leaf_mapping import Place, join, join_slots
from bridges.layouts.splits import split_notes
from bridges.layouts.stacking import UNSTACKED, Join, Stacking
from bridges.layouts.views import Member, in_views, needed_cuts
from bridges.layouts.weight_map import Placement, find_places, place_weights

__all__ = [
    "UNSTACKED",
    "Convert",
    "Join",
    "Member",
    "Place",
    "Placement",
    "Rename",
    "Stacking",
    "fill",
    "find_places",
    "in_views",
    "join",
    "join_slots",
    "needed_cuts",
    "place_weights",
    "spans_hosts",
    "split_notes",
]
