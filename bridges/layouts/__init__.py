"""Where each torch weight goes in a Flax model. One map serves weights and slots, both ways."""

from bridges.layouts.conversions import Convert
from bridges.layouts.place import Place
from bridges.layouts.placement import Placement, find_places, place_weights
from bridges.layouts.spelling import Rename
from bridges.layouts.splits import split_notes

__all__ = ["Convert", "Place", "Placement", "Rename", "find_places", "place_weights", "split_notes"]
