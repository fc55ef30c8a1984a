"""Names the parameters of groups with layer-wise rate decay, as in timm, BEiT and MAE."""

import dataclasses
import itertools
from collections.abc import Sequence

from bridges.description.notes import Level, Note, Question
from bridges.description.runs import Settings
from bridges.resolve.naming import Grouped, Naming


def by_layer(naming: Naming, groups: Sequence[Settings], notes: list[Note]) -> Grouped | None:
    """Returns the only assignment in which the layers are in the model's order, or None.

    The blocks of a model have equal shapes, so shapes do not show which block a group holds. But if
    the groups with weight decay are concatenated, their parameters are in the model's order. The
    same is true for the groups without weight decay.
    """
    scales = [s for group in groups if isinstance(s := group.get("lr_scale"), int | float)]
    if len(scales) < len(groups) or scales != sorted(scales) or not naming.ordered:
        return None
    decays = [bool(group.get("weight_decay")) for group in groups]
    if not any(decays):  # Vectors and other tensors are still in separate groups.
        decays = [all(len(shape or ()) > 1 for shape in shapes) for shapes in naming.shapes]
    kinds = sorted(set(decays))
    joined = [
        [
            s
            for shapes, own in zip(naming.shapes, decays, strict=True)
            if own == kind
            for s in shapes
        ]
        for kind in kinds
    ]
    try:
        found = dataclasses.replace(naming, shapes=joined).inferred([])
    except Question:
        return None
    text = (
        "The parameters' names were inferred from their shapes. This assumes that lr_scale rises "
        "in the model's order, as it does with layer-wise decay."
    )
    notes.append(Note(text, "To override this, pass {names}.", Level.ASSUMPTION))
    names = dict(zip(kinds, map(iter, found), strict=True))
    pairs = zip(decays, naming.shapes, strict=True)
    return [list(itertools.islice(names[kind], len(shapes))) for kind, shapes in pairs]
