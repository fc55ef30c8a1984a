"""Converts an optimizer's state to arrays by key, and those to any state that fits them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Sharding

from jaxoptim.core.errors import TreeError, listing
from jaxoptim.core.named_state import Address, addresses
from jaxoptim.core.names import Tree
from jaxoptim.core.state import packed_like, unpacked
from jaxoptim.core.storage import is_narrow
from jaxoptim.training.checkpoint.leaves import Record, pack
from jaxoptim.training.checkpoint.shardings import uncut
from jaxoptim.training.checkpoint.stored_names import stored_name
from jaxoptim.transforms.accumulation import AccumulateState
from jaxoptim.transforms.guard import GuardState


def pack_state(state: Tree, params: Tree) -> dict[str, tuple[Record, Any]]:
    """What `pack` gives for each key of `state`."""
    state = unpacked(state)
    packed: dict[str, tuple[Record, Any]] = {}
    where = addresses(state, params, stored_name)
    for address, leaf in zip(where, jax.tree.leaves(state), strict=True):
        record, array = pack(address.keys[0], leaf, inline_scalar=True)
        if address.is_clock and not record.shape:
            record = record.model_copy(update={"clock": True})
        if address.form == "entries":
            for key, entry in zip(address.keys, np.asarray(leaf), strict=True):
                scalar = {"shape": (), "spec": None, "hex": entry.tobytes().hex()}
                packed[key] = record.model_copy(update=scalar), None
        else:
            packed |= dict.fromkeys(address.keys, (record, array))
    return packed


class StatePlan:
    """Which saved records fill which leaf of `tx`'s state. It raises before any array is read.

    Attributes:
        template: The shapes of the state.
        whole: The records that become a leaf each, by key.
        parameters: The parameter that each of those belongs to, if any.
        notes: What was inferred.
    """

    def __init__(
        self,
        tx: optax.GradientTransformation,
        params: Tree,
        records: Mapping[str, Record],
        step: int,
        stage_name: Callable[[type], str],
        misfit: Callable[[str], TreeError],
    ) -> None:
        self.template = jax.eval_shape(tx.init, params)
        template = jax.eval_shape(unpacked, self.template)
        leaves, self._structure = jax.tree.flatten(template)
        self._addresses = addresses(template, params, stage_name)
        self._guard = f"{stage_name(GuardState)}:"
        self._records, self._misfit = dict(records), misfit
        self.notes: list[str] = []
        self._swap_guards(tx, params)
        self._add_clocks(step)
        self._add_later_fields(f"{stage_name(AccumulateState)}:", leaves)
        self._check_keys()
        for address, leaf in zip(self._addresses, leaves, strict=True):
            self._check_leaf(address, leaf)
        self.parameters = {a.keys[0]: a.parameter for a in self._addresses if a.form == "whole"}
        self.whole = {key: self._records[key] for key in self.parameters}
        self._note_other_storage(leaves)

    def assemble(self, whole: Mapping[str, Any], replicated: Sharding | None) -> Tree:
        """The state, given the leaves of `self.whole`."""

        def leaf(address: Address) -> Any:
            if address.form == "whole":
                return whole[address.keys[0]]
            first = self._records[address.keys[0]]
            if address.form == "copies":
                return first.unpack(first.inline_value(), uncut(first, replicated))
            vector = np.stack([self._records[key].inline_value() for key in address.keys])
            return first.unpack(vector, uncut(first, replicated))

        state = jax.tree.unflatten(self._structure, map(leaf, self._addresses))
        return packed_like(self.template, state)

    def _swap_guards(self, tx: optax.GradientTransformation, params: Tree) -> None:
        """Lets the user add or remove a guard, and with it the clipping."""
        keys = (address.keys[0] for address in self._addresses)
        guards = {key: index for index, key in enumerate(keys) if key.startswith(self._guard)}
        if gone := [k for k in self._records if k.startswith(self._guard) and k not in guards]:
            self._records = {key: r for key, r in self._records.items() if key not in gone}
            self.notes.append("The transformation lacks a saved guard. Its state was dropped.")
        new = [key for key in guards if key not in self._records and not self._counts_calls(key)]

        def initial() -> list[jax.Array]:  # Under jit, the rest of the state is never allocated.
            leaves = jax.tree.leaves(unpacked(tx.init(jax.tree.map(jnp.zeros_like, params))))
            return [leaves[guards[key]] for key in new]

        if new:
            for key, leaf in zip(new, jax.jit(initial)(), strict=True):
                self._records[key], _ = pack(key, leaf, inline_scalar=True)
            self.notes.append("The checkpoint lacks a guard's state. That guard is reset.")

    def _add_clocks(self, step: int) -> None:
        """Starts a new stage whose only state is a clock at the value of the saved clocks."""
        clocks = self._clocks() or {step}
        for address in self._addresses:
            key = address.keys[0]
            is_clock = (address.is_clock and address.form == "whole") or self._counts_calls(key)
            if is_clock and key not in self._records and len(clocks) == 1:
                (count,) = clocks
                self._records[key], _ = pack(key, np.int32(count), inline_scalar=True)
                self.notes.append(f"The checkpoint has no {key}. It was set to {count}.")

    def _add_later_fields(self, accumulate: str, leaves: list[Any]) -> None:
        """Derives the fields that `accumulate` has gained since its first release."""
        for address, leaf in zip(self._addresses, leaves, strict=True):
            key = address.keys[0]
            match = re.fullmatch(f"{accumulate}(weight|updates)([@#].*)?", key, re.DOTALL)
            if match is None or key in self._records:
                continue
            pending = self._records.get(f"{accumulate}pending{match[2] or ''}")
            if pending is not None:
                is_weight = match[1] == "weight"
                value = pending.inline_value() if is_weight else max(self._clocks(), default=0)
                self._records[key], _ = pack(key, np.asarray(value, leaf.dtype), inline_scalar=True)

    def _note_other_storage(self, leaves: list[Any]) -> None:
        """A slot keeps its saved dtype, so a changed `mu_dtype` would have no effect."""
        wanted = {a.keys[0]: x for a, x in zip(self._addresses, leaves, strict=True) if a.parameter}
        if keys := [k for k, x in wanted.items() if is_narrow(x) != is_narrow(self.whole[k].dtype)]:
            self.notes.append(
                f"The transformation asks for another dtype for {listing(keys)}. The saved dtype "
                "is kept. To convert, call run.with_optimizer(run.tx)."
            )

    def _clocks(self) -> set[int]:
        return {int(record.inline_value()) for record in self._records.values() if record.clock}

    def _counts_calls(self, key: str) -> bool:
        return key.startswith(f"{self._guard}calls")

    def _check_keys(self) -> None:
        needed = dict.fromkeys(key for address in self._addresses for key in address.keys)
        missing = [key for key in needed if key not in self._records]
        unused = [k for k, r in self._records.items() if k not in needed and not r.clock]
        causes = []
        if missing:
            causes.append(f"it needs {listing(missing)}, which the checkpoint does not have")
        if unused:
            causes.append(f"it does not use {listing(unused)}")
        if causes:
            raise self._misfit(", and ".join(causes))

    def _check_leaf(self, address: Address, leaf: Any) -> None:
        saved = [self._records[key] for key in address.keys]
        cause = None
        if address.form == "whole" and (shape := saved[0].abstract().shape) != leaf.shape:
            cause = f"it needs the shape {leaf.shape} for {address.keys[0]!r}, not {shape}"
        if address.form != "whole" and any(r.hex is None or r.shape for r in saved):
            cause = f"it needs single numbers for {listing(address.keys)}"
        elif address.is_clock and len({record.hex for record in saved}) > 1:
            cause = f"it has one count for {listing(address.keys)}, which differ"
        if cause is not None:
            raise self._misfit(cause)
