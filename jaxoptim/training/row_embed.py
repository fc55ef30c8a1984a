"""An embedding table whose gradient holds only the rows that were looked up."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.tracers import TraceState

from jaxoptim.core import compat
from jaxoptim.core.errors import TreeError
from jaxoptim.core.sharding import explicit_sharding, on_every_device, replicated


class RowEmbed(nnx.Embed):
    """`nnx.Embed` with a sparse gradient, like torch's `Embedding(sparse=True)`.

    It has the arguments, the parameter and the results of `nnx.Embed`. Under `learn`,
    `multitask_step` and `jaxoptim.value_and_grad` its gradient is `Rows`, so a step takes the same
    time for a table of any height. Under `jax.grad` and `nnx.grad` the gradient is dense.
    """

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        """The rows at `inputs`. On an explicit mesh they are sharded as `inputs` is by default."""
        indices, table = jnp.asarray(inputs), compat.get_value(self.embedding)
        if not jnp.issubdtype(indices.dtype, jnp.integer):
            raise TreeError(f"RowEmbed looks up integers, but got {indices.dtype}. Cast them.")
        if self.num_embeddings == 1:  # nnx.Embed then gives its one row for any index.
            indices = jnp.zeros_like(indices)
        tape = _TAPE.get()
        rows = _take(table, indices) if tape is None else tape.look_up(table, indices)
        if out_sharding is None and (cut := explicit_sharding(indices)) is not None:
            out_sharding = cut.update(spec=jax.P(*cut.spec, None))
        if out_sharding is not None:
            rows = compat.reshard(rows, out_sharding)
        return self.promote_dtype((rows,), dtype=self.dtype, inexact=False)[0]


def _take(table: Any, indices: jax.Array) -> jax.Array:
    """Every device reads its own rows for all indices, so a sharded table is never gathered."""
    rows = jnp.asarray(table).at[replicated(indices)]
    return rows.get(mode="fill", out_sharding=on_every_device(table))


def table_names(model: Any) -> frozenset[str]:
    """The names of the parameters of the model's `RowEmbed`s. A Linen model has none."""
    nodes = list(nnx.iter_graph(model)) if isinstance(model, nnx.Module) else []
    tables = {id(node.embedding) for _, node in nodes if isinstance(node, RowEmbed)}
    return frozenset(".".join(map(str, path)) for path, node in nodes if id(node) in tables)


class Table(NamedTuple):
    """A parameter as it is stored, and as the model sees it, which may be in another dtype."""

    stored: jax.Array
    seen: jax.Array


class Lookup(NamedTuple):
    """One call of a `RowEmbed`."""

    indices: jax.Array
    rows: jax.Array


@dataclasses.dataclass
class Tape:
    """Records the lookups of some tables, and stops the gradient of those tables.

    Each lookup gets an offset of zeros added. The gradient of that offset is the gradient of the
    rows. The offsets' shapes come from an earlier trace, which has none.

    Attributes:
        tables: The tables by name.
        offsets: One for each lookup, in their order.
        names: The table of each lookup so far.
        lookups: The lookups so far.
        missed: Whether a lookup could not be recorded, and so has a dense gradient.
    """

    tables: Mapping[str, Table]
    offsets: Sequence[jax.Array] | None
    names: list[str] = dataclasses.field(default_factory=list)
    lookups: list[Lookup] = dataclasses.field(default_factory=list)
    missed: bool = False
    _trace: TraceState = dataclasses.field(default_factory=TraceState)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = _TAPE.set(self)
        try:
            yield
        finally:
            _TAPE.reset(token)

    def look_up(self, seen: jax.Array, indices: jax.Array) -> jax.Array:
        name = next((name for name, table in self.tables.items() if table.seen is seen), None)
        # The indices of a lookup inside an inner transform, such as scan, cannot leave it.
        if name is None or not self._trace.is_valid():
            self.missed = True
            return _take(seen, indices)
        rows = _take(jax.lax.stop_gradient(self.tables[name].stored), indices)
        if self.offsets is not None:
            rows += self.offsets[len(self.lookups)]
        self.names.append(name)
        self.lookups.append(Lookup(replicated(indices), rows))
        return rows.astype(seen.dtype)


_TAPE: contextvars.ContextVar[Tape | None] = contextvars.ContextVar("tape", default=None)
