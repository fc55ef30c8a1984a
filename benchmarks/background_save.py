"""How long a background save delays training: `Checkpoints` beside Orbax's own manager.

    python benchmarks/background_save.py [--rounds 9] [--folder DIR]

Both save GPT-2 small's parameters and AdamW's state, 1.5 GB. They take turns, and each save ends
before the next begins. The folder needs room for three such checkpoints.
"""

import argparse
import dataclasses
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from shapes import Shapes, gpt2

import jaxoptim


def make_run(shapes: Shapes) -> jaxoptim.Run:
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {
        name: jax.random.uniform(k, shapes[name]) for name, k in zip(shapes, keys, strict=True)
    }
    return jaxoptim.Run.start(params, jaxoptim.Recipe([jaxoptim.Group("all", "AdamW")]))


def compare(run: jaxoptim.Run, folder: Path, rounds: int) -> dict[str, list[list[float]]]:
    """By side and round: seconds until `save` returns, the next step ends, and all is done."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any) -> tuple[Any, Any]:
        return jaxoptim.step(tx, params, state, params)

    tx = run.tx
    ours = jaxoptim.Checkpoints(folder / "jaxoptim", keep=1)
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    theirs = ocp.CheckpointManager(folder / "orbax", options=options)

    def save_with_orbax(run: jaxoptim.Run) -> None:
        theirs.save(run.step, args=ocp.args.StandardSave([run.params, run.opt_state]))

    def advance(run: jaxoptim.Run) -> jaxoptim.Run:
        params, state = jax.block_until_ready(step(run.params, run.opt_state))
        return dataclasses.replace(run, params=params, opt_state=state, step=run.step + 1)

    sides: dict[str, tuple[Callable[[jaxoptim.Run], None], Callable[[], None]]] = {
        "Orbax": (save_with_orbax, theirs.wait_until_finished),
        "jaxoptim": (ours.save, ours.wait),
    }
    seconds: dict[str, list[list[float]]] = {name: [] for name in sides}
    run = advance(run)
    for _ in range(rounds + 1):
        for name, (save, wait) in sides.items():
            start = time.perf_counter()
            save(run)
            returned = time.perf_counter()
            run = advance(run)
            stepped = time.perf_counter()
            wait()
            seconds[name].append([end - start for end in (returned, stepped, time.perf_counter())])
    theirs.close()
    return {name: rows[1:] for name, rows in seconds.items()}  # The first round warms up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", help="Where to save. By default, a temporary folder.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        seconds = compare(make_run(gpt2()), Path(folder).resolve(), arguments.rounds)
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)]
        for name, rows in seconds.items()
    }
    print("| Median seconds until | `save` returns | the next step ends | the save is complete |")
    print("|---|---|---|---|")
    for name, row in medians.items():
        print(f"| {name} |", " | ".join(f"{value:.3f}" for value in row), "|")
    ratios = (a / b for a, b in zip(medians["jaxoptim"], medians["Orbax"], strict=True))
    print("| Ratio |", " | ".join(f"{ratio:.2f}" for ratio in ratios), "|")


if __name__ == "__main__":
    main()
