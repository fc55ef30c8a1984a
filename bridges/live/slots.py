"""Moves a torch optimizer's state into jaxoptim's."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from bridges.layouts import Place
from bridges.optimizers.groups import plain
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.state import RuleState, slot_templates, with_slots


def fill_slots(
    node: RuleState,
    states: Mapping[str, Mapping[str, Any]],
    places: Mapping[str, Place],
    notes: list[str],
) -> RuleState:
    """`node`, which is used up, with torch's slots. `states` and `places` go by JAX names."""
    filled = {}
    for name, templates in slot_templates(node).items():
        if not (theirs := states[name]):
            continue
        if missing := [slot for slot in templates if slot not in theirs]:
            raise MigrationError(
                f"torch's state for {name!r} lacks {missing}, which its group's settings need. "
                f"It has {list(theirs)}. Restore the settings that the state was made with. "
                "In a rule of your own, name the slots as torch's class does."
            )
        if unused := [slot for slot in theirs if slot not in templates]:
            notes.append(f"The slots {unused} of {name!r} were left behind: no setting uses them.")
        filled[name] = {
            slot: plain(theirs[slot])
            if template is None
            else places[name].move_slot(slot, theirs, template)
            for slot, template in templates.items()
        }
    return with_slots(node, filled)


def fill_lbfgs(
    node: RuleState, state: Mapping[str, Any], params: Sequence[tuple[torch.Tensor, Place | None]]
) -> RuleState:
    """`node` with L-BFGS's memory, which torch keeps as flat vectors over all of `params`."""
    shared = {key: state.get(key, 0) for key in ("n_iter", "func_evals")}
    if state.get("d") is not None:
        pairs, size = len(state["ro"]), len(node.shared["ro"])
        if pairs > size:
            raise MigrationError(f"LBFGS holds {pairs} pairs. Raise history_size to that many.")
        shared |= {key: plain(state[key]) for key in ("t", "prev_loss", "H_diag")}
        shared |= {"pairs": pairs, "ro": np.pad(plain(state["ro"]), (0, size - pairs))}
        filled: dict[str, dict[str, Any]] = {}
        templates, span, previous = slot_templates(node), slice(0, 0), None
        for param, place in params:
            if param is not previous:  # A split parameter is listed once for each of its places.
                span = slice(span.stop, span.stop + param.numel() * (1 + param.is_complex()))
            previous = param
            if place is not None:
                filled[place.name] = _lbfgs_slots(state, span, param, place, templates[place.name])
        node = with_slots(node, filled)
    arrays = {key: jnp.asarray(value, node.shared[key].dtype) for key, value in shared.items()}
    return node._replace(shared=node.shared | arrays)


def _lbfgs_slots(
    state: Mapping[str, Any], span: slice, param: torch.Tensor, place: Place, templates: Any
) -> dict[str, Any]:
    def cut(vector: torch.Tensor) -> Any:
        part = vector[span]
        part = torch.complex(part[0::2], part[1::2]) if param.is_complex() else part
        return place.move(part.reshape(param.shape), templates["d"].dtype)

    slots = {slot: cut(state[slot]) for slot in ("d", "prev_flat_grad")}
    for ring in ("old_dirs", "old_stps"):
        if stored := [cut(vector) for vector in state[ring]]:
            slots[ring] = templates[ring].at[: len(stored)].set(jnp.stack(stored))
    return slots
