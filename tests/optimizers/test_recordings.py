"""The JAX rules and the torch references, against numbers recorded from the originals."""

import jax
import numpy as np
import torch

import jaxoptim
from bridges.references import reference
from bridges.sources import unwrap
from tests.optimizers.recordings import (
    RECORDED,
    arrays,
    assert_ends_in,
    assert_follows,
    every_recording,
)


def torch_side(case):
    start = arrays(RECORDED["init"], case["dtype"])
    params = {name: torch.nn.Parameter(torch.from_numpy(value)) for name, value in start.items()}
    return params, reference(case["source"], case["name"])(params.values(), **case["kwargs"])


def test_all_recordings_are_there():
    assert len(RECORDED["cases"]) == 59


@every_recording
def test_the_rule(case):
    tx = jaxoptim.optimizer(case["name"], source=case["source"], **case["kwargs"])

    def advance(carry, grads):
        params, state = jaxoptim.step(tx, grads, carry[1], carry[0])
        return (params, state), params

    start = arrays(RECORDED["init"], case["dtype"])
    grads = {n: np.array([g[n] for g in RECORDED["grads"]], case["dtype"]) for n in start}
    with jax.enable_x64(case["dtype"] == "float64"):
        run = jax.jit(lambda params, grads: jax.lax.scan(advance, (params, tx.init(params)), grads))
        (_, state), stacked = jax.device_get(run(start, grads))
    assert_follows(case, [{n: stacked[n][step] for n in start} for step in range(len(grads["w"]))])

    params, optimizer = torch_side(case)
    parts, slots = unwrap(optimizer), jaxoptim.slots_by_name(state)
    if not isinstance(parts.objects[0], torch.optim.Adam):
        group = parts.groups[0]
        slots = {
            name: parts.kind.write_slots(group, param, jax.tree.map(torch.tensor, slots[name]))
            for name, param in params.items()
        }
    assert_ends_in(case, slots)


@every_recording
def test_the_torch_reference_matches_the_recording(case):
    params, optimizer = torch_side(case)
    trajectory = []
    for grads in RECORDED["grads"]:
        for name, grad in arrays(grads, case["dtype"]).items():
            params[name].grad = torch.from_numpy(grad)
        optimizer.step()
        trajectory.append({name: param.detach().numpy().copy() for name, param in params.items()})
    assert_follows(case, trajectory)
    assert_ends_in(case, {name: optimizer.state[param] for name, param in params.items()})
