"""Times a schedule that is a table of a million steps: `python benchmarks/schedule_table.py`."""

import contextlib
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxoptim

STEPS = 1_000_000


def start(steps: int) -> jaxoptim.Run:
    rate = jaxoptim.schedules.tabulate(lambda step: 1e-3 * math.cos(step / STEPS), steps)
    recipe = jaxoptim.Recipe([jaxoptim.Group("all", "AdamW", {"lr": rate})])
    return jaxoptim.Run.start({"weight": jnp.ones(8)}, recipe)


@contextlib.contextmanager
def timed(work: str) -> Iterator[None]:
    before = time.perf_counter()
    yield
    print(f"| {work} | {time.perf_counter() - before:.2f} s |")


def main(folder: Path) -> None:
    jaxoptim.save(folder / "warm-up", start(1))  # Imports Orbax.
    print(f"| A table of {STEPS:,} steps | Time |\n|---|--:|")
    with timed("Build the table and the run"):
        run = start(STEPS)
    with timed("Compile a step"):
        jax.jit(run.tx.update).lower(run.params, run.opt_state, run.params).compile()
    with timed("`save`"):
        jaxoptim.save(folder / "run", run)
    with timed("`restore`"):
        restored = jaxoptim.restore(folder / "run")
    with timed("Compare the recipes"):
        assert restored.recipe == run.recipe
    with timed("`to_json` and `from_json`"):
        jaxoptim.Recipe.from_json(run.recipe.to_json())
    (manifest,) = folder.glob("run/*/jaxoptim.json")
    print(f"\nThe manifest has {manifest.stat().st_size:,} bytes.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
