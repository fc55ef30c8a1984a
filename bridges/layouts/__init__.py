"""Maps torch's weights to the leaves of a Flax model. The map also serves slots, both ways."""

from bridges.layouts.conversions import Convert
from bridges.layouts.filling import fill
from bridges.layouts.flax_model import spans_hosts
from bridges.layouts.flax_names import Rename
from bridges.layouts.leaf_mapping import Destination, join, join_slots
from bridges.layouts.splits import split_notes
from bridges.layouts.stacking import UNSTACKED, Join, Stacking
from bridges.layouts.views import Member, in_views, needed_cuts
from bridges.layouts.weight_map import MovedWeights, find_destinations, move_weights

__all__ = [
    "UNSTACKED",
    "Convert",
    "Destination",
    "Join",
    "Member",
    "MovedWeights",
    "Rename",
    "Stacking",
    "fill",
    "find_destinations",
    "in_views",
    "join",
    "join_slots",
    "move_weights",
    "needed_cuts",
    "spans_hosts",
    "split_notes",
]
