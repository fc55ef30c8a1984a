"""Live objects and folders of FSDP2, DDP and accelerate, each continued beside the original."""

import shutil

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lrs

import bridges
from tests.bridges.lockstep import (
    advance,
    assert_continues,
    assert_same_run,
    assert_weights,
    each,
    gradient,
    linear_loss,
    net,
    quietly,
    train,
    weights_of,
    with_remedies,
)
from tests.bridges.one_rank import one_rank

pytestmark = pytest.mark.slow

OPTIMIZERS = {
    "AdamW": lambda params: torch.optim.AdamW(params, 0.05),
    "SGD": lambda params: torch.optim.SGD(params, 0.05, momentum=0.9),
    "NAdam": lambda params: torch.optim.NAdam(params, 0.05),
}


@each("build", OPTIMIZERS)
def test_fsdp2s_tensors(build):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor

    def whole():
        return {
            name: p.full_tensor().detach().numpy().copy() for name, p in model.named_parameters()
        }

    def train_sharded(steps):
        for step in steps:
            for name, p in model.named_parameters():
                grad = torch.from_numpy(gradient(name, p.shape, step))
                p.grad = distribute_tensor(grad, mesh, p.placements)
            optimizer.step()
            scheduler.step()

    with one_rank():
        model, mesh = net(), init_device_mesh("cpu", (1,))
        fully_shard([model[0]], mesh=mesh)
        fully_shard(model, mesh=mesh)
        scheduler = lrs.ExponentialLR(optimizer := build(model.parameters()), 0.9)
        train_sharded(range(4))
        run, start = quietly(bridges.from_torch, model, optimizer, scheduler), whole()
        train_sharded(range(4, 8))
        assert_weights(advance(run, range(4, 8)).params, start, whole())


def test_ddps_prefix_and_hooks_leave_no_trace():
    with one_rank():
        model = torch.nn.parallel.DistributedDataParallel(net())
        train(model, optimizer := torch.optim.AdamW(model.parameters(), 0.05))
        assert_continues([quietly(bridges.from_torch, model, optimizer)], model, optimizer)


class Accelerated:
    """accelerate's own loop. More processes are only a number in its state, which is all that
    its scheduler reads."""

    def __init__(self, build=OPTIMIZERS["AdamW"], processes=1, overflows=(), **arguments):
        from accelerate import Accelerator

        self.accelerator = accelerator = Accelerator(cpu=True, **arguments)
        self.processes, self.overflows = processes, overflows
        if overflows:  # This is what mixed_precision="fp16" sets up on a GPU.
            accelerator.scaler = torch.amp.GradScaler("cpu", 64.0)
        optimizer = build((model := net()).parameters())
        self.objects = accelerator.prepare(model, optimizer, lrs.CosineAnnealingLR(optimizer, 50))
        accelerator.state.num_processes = processes

    def train(self, calls):
        model, optimizer, scheduler = self.objects
        for call in calls:
            with self.accelerator.accumulate(model):
                factor = np.inf if call in self.overflows else 1
                self.accelerator.backward(linear_loss(model, call) * factor)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    def save(self, folder):
        self.accelerator.save_state(folder)
        for rank in range(1, self.processes):
            shutil.copy(folder / "random_states_0.pkl", folder / f"random_states_{rank}.pkl")
        return folder

    def assert_continues(self, runs, calls):
        start = weights_of(self.objects[0])
        self.train(calls)
        for run in runs:
            ours = advance(run, calls, self.overflows).params
            assert_weights(ours, start, weights_of(self.objects[0]))


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()


@each("build", OPTIMIZERS)
def test_prepared_objects_go_through_as_they_are_and_take_the_run_back(build):
    loop = Accelerated(build)
    loop.train(range(4))
    model, optimizer, scheduler = loop.objects
    run = quietly(bridges.from_torch, model, optimizer, scheduler)
    assert_same_run(run, bridges.from_torch(model, optimizer.optimizer, scheduler.scheduler))
    bridges.to_torch(later := advance(run, range(4, 6)), model, optimizer, scheduler)
    loop.assert_continues([later], range(6, 9))


def test_prepared_objects_under_accumulation():
    loop = Accelerated(gradient_accumulation_steps=2)
    loop.train(range(8))
    loop.assert_continues([bridges.from_torch(*loop.objects, accumulate=2)], range(8, 14))


@pytest.mark.parametrize("way", ["live", "folder"])
@pytest.mark.parametrize(("name", "processes"), [("AdamW", 2), ("AdamW", 4), ("SGD", 2)])
def test_a_prepared_scheduler_steps_once_per_process(name, processes, way, tmp_path):
    loop = Accelerated(OPTIMIZERS[name], processes)
    loop.train(range(5))

    def migrate(**options):
        if way == "live":
            return bridges.from_torch(*loop.objects, **options)
        return bridges.load(loop.save(tmp_path), model=net(), **options)

    run = with_remedies(migrate, scheduler_steps_per_update=processes)
    loop.assert_continues([run], range(5, 10))


def test_a_prepared_scheduler_steps_once_per_update_if_batches_are_split(tmp_path):
    from accelerate import DataLoaderConfiguration

    loop = Accelerated(processes=2, dataloader_config=DataLoaderConfiguration(split_batches=True))
    loop.train(range(5))
    runs = [bridges.from_torch(*loop.objects), bridges.load(loop.save(tmp_path), model=net())]
    loop.assert_continues(runs, range(5, 10))


@pytest.mark.parametrize("way", ["live", "live with its scaler", "folder"])
@pytest.mark.parametrize("overflows", [(7,), (1, 2, 6, 7)], ids=["after", "before_too"])
def test_an_overflow_pauses_a_prepared_scheduler(overflows, way, tmp_path):
    loop = Accelerated(overflows=overflows)
    loop.train(range(5))
    if way == "folder":
        run = bridges.load(loop.save(tmp_path), model=net())
    else:
        scaler = None if way == "live" else loop.accelerator.scaler
        run = quietly(bridges.from_torch, *loop.objects, scaler=scaler)
    loop.assert_continues([run], range(5, 14))
