"""Records what real optimizers and schedulers save, in tests/bridges/.

    python tests/originals/record_state_dicts.py RELEASES PACKAGES

RELEASES holds the `torch/optim` folder of each torch release, named after its version. Each is run
on the installed torch's tensors. conda-forge has them: `micromamba create --no-deps -p DIR
"pytorch=1.6.0=cpu*"`. PACKAGES is a `pip install --no-deps --target` folder with timm,
schedulefree, prodigyopt, lion-pytorch, stable-baselines3, bitsandbytes, torchao, torchrec and
deepspeed. Its subfolder tf449 has transformers 4.49.0, the last release with its own AdamW.

The files keep keys, settings and shapes, but no tensor's values. corpus.py explains them.
"""

import collections.abc
import copy
import importlib
import importlib.metadata
import importlib.util
import json
import math
import os
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would look for a kernel there on import.

import torch

FOLDER = Path(__file__).parents[1] / "bridges"
STEPS = 3
DECAY = dict(weight_decay=0.05)
# For each of torch's classes, the arguments under which it has all of its slots.
FULL = {
    **dict.fromkeys(["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "Muon"], DECAY),
    **dict.fromkeys(["NAdam", "RAdam"], DECAY),
    **dict.fromkeys(["Adam", "AdamW"], DECAY | dict(amsgrad=True)),
    "Rprop": {},
    "SparseAdam": {},
    "LBFGS": dict(max_iter=1, history_size=2),
    "RMSprop": DECAY | dict(momentum=0.5, centered=True),
    "SGD": DECAY | dict(momentum=0.9),
}
OTHER_ARGUMENTS = {
    "Adam": [dict(weight_decay=0), DECAY | dict(decoupled_weight_decay=True)],
    "AdamW": [dict(weight_decay=0)],
    "NAdam": [DECAY | dict(decoupled_weight_decay=True)],
    "RAdam": [DECAY | dict(decoupled_weight_decay=True)],
    "RMSprop": [{}],
    "SGD": [{}],
}

SCHEDULERS = {
    "StepLR": dict(step_size=2, gamma=0.5),
    "MultiStepLR": dict(milestones=[2, 6], gamma=0.5),
    "ExponentialLR": dict(gamma=0.5),
    "ConstantLR": dict(factor=0.5, total_iters=6),
    "LinearLR": dict(start_factor=0.5, total_iters=8),
    "PolynomialLR": dict(total_iters=8, power=2),
    "CosineAnnealingLR": dict(T_max=20),
    "CosineAnnealingWarmRestarts": dict(T_0=2, T_mult=2),
    "CyclicLR": dict(base_lr=0.01, max_lr=0.1, step_size_up=2, mode="triangular2"),
    "OneCycleLR": dict(max_lr=0.1, total_steps=20, anneal_strategy="linear"),
    "SWALR": dict(swa_lr=0.001, anneal_epochs=8, anneal_strategy="linear"),
    "SequentialLR": dict(schedulers=["ConstantLR", "CosineAnnealingLR"], milestones=[6]),
    "ChainedScheduler": dict(schedulers=["ConstantLR", "ExponentialLR"]),
}


def parameters(name="", rows=4, columns=3):
    torch.manual_seed(0)
    weight, bias = (torch.nn.Parameter(torch.randn(s)) for s in [(rows, columns), (rows,)])
    return [weight] if name in ("Muon", "RowWiseAdagrad") else [weight, bias]


def train(optimizer, steps=STEPS):
    params = optimizer.param_groups[0]["params"]

    def closure():
        loss = sum(p.pow(4).sum() for p in params)
        second_order = type(optimizer).__name__ == "Adahessian"
        grads = torch.autograd.grad(loss, params, create_graph=second_order)
        for p, grad in zip(params, grads, strict=True):
            p.grad = grad.to_sparse() if type(optimizer).__name__ == "SparseAdam" else grad
        return loss

    getattr(optimizer, "train", lambda: None)()  # Schedule-free optimizers have two modes.
    for _ in range(steps):
        if type(optimizer).__name__ == "LBFGS":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    return optimizer


def encode(value, shape=None, digits=6):
    """A tensor becomes "<float32 4,3>", "<float32 param>" or, with one entry, "<float32  =3.0>"."""
    if torch.is_tensor(value):
        dtype = str(value.dtype).removeprefix("torch.")
        kind = "" if type(value) is torch.Tensor else f"{type(value).__name__}:"
        size = "param" if value.shape == shape else ",".join(map(str, value.shape))
        only = f" ={float(f'{value.item():.6g}')}" if value.numel() == 1 else ""
        return f"<{kind}{dtype} {size}{only}>"
    if isinstance(value, dict):
        return {key: encode(item, shape, digits) for key, item in sorted(value.items())}
    if isinstance(value, list | tuple):
        return [encode(item, shape, digits) for item in value]
    if isinstance(value, float):
        return float(f"{value:.{digits}g}")
    return value if isinstance(value, int | str | None) else f"<{value}>"


def describe(optimizer, digits=6):
    saved, params = optimizer.state_dict(), optimizer.param_groups[0]["params"]
    group = dict(saved["param_groups"][0])
    keys = group.pop("params")
    states = [encode(saved["state"].get(k), p.shape) for k, p in zip(keys, params, strict=True)]
    facts = {
        "group": encode(group, digits=digits),
        "state": states[:1] if states[0] == states[-1] else states,
    }
    if (shapes := [list(p.shape) for p in params]) != [[4, 3], [4]]:
        facts["shapes"] = shapes
    return facts | ({"keyed_by_address": True} if keys[0] else {})


def file_of(name, path):
    """One module, without its package's __init__.py."""
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def bare_package(name, folder):
    sys.modules[name] = package = types.ModuleType(name)
    package.__path__ = [str(folder)]


def torch_releases(folder):
    """{version: {name: class}}, from the oldest."""
    sys.modules["torch._six"] = types.SimpleNamespace(container_abcs=collections.abc, inf=math.inf)
    folders = {each.name: each for each in folder.iterdir()}
    folders[torch.__version__.partition("+")[0]] = Path(torch.optim.__file__).parent
    releases = {}
    for version in sorted(folders, key=lambda v: [int(part) for part in v.split(".")]):
        bare_package(package := f"optim_{version.replace('.', '_')}", folders[version])
        # swa_utils imports its neighbour by the full name.
        scheduling = importlib.import_module(f"{package}.lr_scheduler")
        with mock.patch.dict(sys.modules, {"torch.optim.lr_scheduler": scheduling}):
            has_swa = (folders[version] / "swa_utils.py").exists()
            swa = has_swa and importlib.import_module(f"{package}.swa_utils")
        scheduling.SWALR = swa and swa.SWALR
        releases[version] = {}
        for name in FULL:
            stem = "sparse_adam" if name == "SparseAdam" else name.lower()
            for file in (f for f in (stem, f"_{stem}") if (folders[version] / f"{f}.py").exists()):
                module = importlib.import_module(f"{package}.{file}")
                releases[version][name] = getattr(module, name)
    return releases


def record_torch(releases):
    """Yields (class, writer, optimizer), also for files that a later release loaded and saved."""
    for name, full in FULL.items():
        classes = {version: found[name] for version, found in releases.items() if name in found}
        seen = []
        for position, (version, kind) in enumerate(classes.items()):
            for arguments in OTHER_ARGUMENTS.get(name, []):
                if set(arguments) <= set(kind(parameters(name), lr=0.01).defaults):
                    yield name, version, train(kind(parameters(name), lr=0.01, **arguments))
            yield name, version, (first := train(kind(parameters(name), lr=0.01, **full)))
            if (layout := signature(describe(first))) in seen:
                continue
            seen.append(layout)
            for later in list(classes)[position + 1 :]:
                resumed = classes[later](parameters(name), lr=0.01)
                try:
                    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
                    train(resumed, 1)
                except (KeyError, RuntimeError, AttributeError) as error:
                    print(f"{name} of {version} cannot continue in {later}: {error!r:.70}")
                else:
                    yield name, f"{version}>{later}", resumed


def build_scheduler(module, name, optimizer):
    arguments = dict(SCHEDULERS[name])
    if "schedulers" in arguments:
        arguments["schedulers"] = [
            build_scheduler(module, part, optimizer) for part in arguments["schedulers"]
        ]
    if name == "ChainedScheduler":
        return module.ChainedScheduler(**arguments)
    return getattr(module, name)(optimizer, **arguments)


def encode_scheduler(value):
    """A method becomes "<method Class.name>". Numbers keep all their digits."""
    if isinstance(value, collections.Counter):
        return {"<Counter>": list(value.elements())}
    if isinstance(value, dict):
        return {key: encode_scheduler(item) for key, item in sorted(value.items())}
    if isinstance(value, list | tuple):
        return [encode_scheduler(item) for item in value]
    if isinstance(value, types.MethodType | types.FunctionType):
        return f"<{type(value).__name__} {value.__qualname__}>"
    return value if isinstance(value, int | float | str | None) else f"<{type(value).__name__}>"


def record_schedulers(releases):
    """Yields what each scheduler saves on its release's SGD, and the rates that follow."""
    for name in SCHEDULERS:
        for version, classes in releases.items():
            package = classes["SGD"].__module__.rpartition(".")[0]
            if not getattr(module := sys.modules[f"{package}.lr_scheduler"], name, None):
                continue
            optimizer = classes["SGD"](parameters(), lr=0.01, momentum=0.9)
            scheduler, rates = build_scheduler(module, name, optimizer), []
            for step in range(STEPS + 8):
                if step == STEPS:
                    facts = describe(optimizer, digits=17)
                    facts["scheduler"] = encode_scheduler(scheduler.state_dict())
                rates.append(encode(optimizer.param_groups[0]["lr"]))
                train(optimizer, 1)
                scheduler.step()
            if "<WeakMethod>" not in facts["scheduler"].values():  # torch.save fails on that.
                yield name, version, facts | {"rates": rates[STEPS:]}


def record_others(folder):
    """Yields (class, writer, optimizer) for the packages whose files look like torch's."""
    sys.path.insert(0, str(folder))

    def of(package, label=""):
        return f"{package} {importlib.metadata.version(package)} {label}".strip()

    def trained(package, by, kind, shape=(), **arguments):
        optimizer = kind(parameters(kind.__name__, *shape), **{"lr": 0.01} | arguments)
        return f"{package}.{kind.__name__}", by, train(optimizer)

    bare_package("timm", folder / "timm")
    sys.modules["timm.models"] = mock.MagicMock()  # It needs torchvision.
    timm = importlib.import_module("timm.optim")
    for name in [*timm.list_optimizers(), "lookahead_adamw", "lookahead_sgd"]:
        if not name.startswith(("fused", "bnb")):  # These are apex's and bitsandbytes' classes.
            optimizer = timm.create_optimizer_v2(parameters(), name, lr=0.01, **DECAY)
            if type(optimizer).__module__.startswith("timm"):
                yield f"timm.{type(optimizer).__name__}", of("timm", name), train(optimizer, 7)

    free = importlib.import_module("schedulefree")
    for name in (n for n in dir(free) if n.endswith(("ScheduleFree", "Paper", "FreeReference"))):
        yield trained("schedulefree", of("schedulefree"), getattr(free, name), **DECAY)
    wrapper = free.ScheduleFreeWrapper(torch.optim.SGD(parameters(), 0.01))
    yield "schedulefree.ScheduleFreeWrapper", of("schedulefree", "around SGD"), train(wrapper)
    yield trained("prodigyopt", of("prodigyopt"), importlib.import_module("prodigyopt").Prodigy)
    lion = importlib.import_module("lion_pytorch").Lion
    yield trained("lion_pytorch", of("lion-pytorch"), lion, **DECAY)
    by = of("lion-pytorch", "decoupled")
    yield trained("lion_pytorch", by, lion, decoupled_weight_decay=True, **DECAY)
    path = folder / "stable_baselines3/common/sb2_compat/rmsprop_tf_like.py"
    tf_like = file_of("tf_like", path).RMSpropTFLike
    yield trained("stable_baselines3", of("stable-baselines3"), tf_like, eps=1e-5)
    rowwise = file_of("rowwise", folder / "torchrec/optim/rowwise_adagrad.py").RowWiseAdagrad
    yield trained("torchrec", of("torchrec"), rowwise)

    large = (128, 64)  # Smaller tensors are not quantized.
    bnb = importlib.import_module("bitsandbytes").optim
    for name in ("Adam", "AdamW", "AdamW8bit", "Lion", "Lion8bit"):
        yield trained("bitsandbytes", of("bitsandbytes"), getattr(bnb, name), large, **DECAY)
    ao = importlib.import_module("torchao.optim")
    for kind in (ao.AdamW8bit, ao.AdamW4bit):
        yield trained("torchao", of("torchao"), kind, large, **DECAY)
    yield trained("torchao", of("torchao", "small tensors"), ao.AdamW8bit, **DECAY)

    adafactor = importlib.import_module("transformers.optimization").Adafactor
    by = of("transformers", "as the Trainer builds it")
    yield trained("transformers", by, adafactor, scale_parameter=False, relative_step=False)
    yield trained("transformers", of("transformers", "relative steps"), adafactor, lr=None)
    by = of("transformers", "with momentum")
    yield trained("transformers", by, adafactor, relative_step=False, beta1=0.9)
    bare_package("former", folder / "tf449/transformers")
    for name in ("trainer_pt_utils", "trainer_utils", "utils", "utils.versions"):
        sys.modules[f"former.{name}"] = mock.MagicMock()
    adamw = importlib.import_module("former.optimization").AdamW
    yield trained("transformers", "transformers 4.49.0", adamw, **DECAY)
    yield trained("transformers", "transformers 4.49.0 no decay", adamw)

    # The class keeps its state in Python. Only the kernel, which needs a GPU, is left out.
    bare_package("fused", folder / "deepspeed/ops/adam")
    for name in ("deepspeed", "deepspeed.accelerator", "deepspeed.ops", "deepspeed.ops.op_builder"):
        sys.modules[name] = mock.MagicMock()
    fused = importlib.import_module("fused.fused_adam").FusedAdam
    yield trained("deepspeed", of("deepspeed"), fused, **DECAY)


# apex has no package. This is read from apex/optimizers/fused_adam.py at commit 004da4e.
APEX = {
    "group": dict(betas=[0.9, 0.999], bias_correction=True, eps=1e-8, lr=0.01, step=STEPS, **DECAY),
    "state": [dict.fromkeys(["exp_avg", "exp_avg_sq"], "<float32 param>")],
}


def signature(facts):
    """The facts, without the numbers that change from step to step."""

    def form(value):
        if isinstance(value, list):
            return "list"
        return value.partition(" =")[0] if isinstance(value, str) else type(value).__name__

    states = [{k: form(v) for k, v in (state or {}).items()} for state in facts["state"]]
    return json.dumps(facts | {"state": states})


def answer(name, by, group):
    """What `load` must do with the file: see test_corpus.py."""
    short = name.removeprefix("torch.")
    if name in ("torch.Adam", "torch.AdamW"):
        if group.get("decoupled_weight_decay"):
            return {"loads": ["torch.AdamW", name][: 1 + (short == "Adam")]}
        if "decoupled_weight_decay" not in group and group["weight_decay"]:
            return {"asks": ["Adam", "AdamW"]}
        if "decoupled_weight_decay" not in group:
            return {"loads": ["torch.Adam", "torch.AdamW"]}
    if name == "torch.RAdam" and "foreach" not in group:
        return {"asks": ["RAdam"]}  # timm's RAdamLegacy and Emmental's BertAdam save the same.
    if name == "torch.RMSprop" and "foreach" not in group:
        return {"loads": [name], "names": ["RMSpropTFLike"]}
    if name.startswith("torch."):
        return {"loads": [name]}
    if name == "stable_baselines3.RMSpropTFLike":
        return {"loads": ["torch.RMSprop", name], "names": ["RMSpropTFLike"]}
    if name == "lion_pytorch.Lion":
        return {"loads": ["cerebras.Lion", name], "names": ["lion.pytorch", "decoupled"]}
    if name.startswith("bitsandbytes."):
        return {"loads": ["cerebras.Lion" if "Lion" in name else "torch.AdamW"]}
    if name.startswith("torchao."):
        return {"asks": ["Adam", "AdamW"], "as": "torch.AdamW"}
    if name == "deepspeed.FusedAdam":
        return {"loads": ["torch.AdamW"], "names": ["adam_w_mode"]}
    if by.endswith("as the Trainer builds it"):
        return {"loads": ["cerebras.Adafactor", name]}
    return {}


def write(name, entries):
    lines = (json.dumps(e | {"by": ", ".join(e["by"])}, separators=",:") for e in entries.values())
    (FOLDER / name).write_text("[\n" + ",\n".join(lines) + "\n]\n")


def main(releases, packages):
    warnings.simplefilter("ignore")
    releases, entries = torch_releases(releases), {}
    for name, by, facts in record_schedulers(releases):
        key = name, json.dumps([facts["scheduler"], facts["rates"]])
        entries.setdefault(key, {"class": name, "by": [], **facts})["by"].append(by)
    write("schedulers.json", entries)

    found = [(f"torch.{n}", by, describe(each)) for n, by, each in record_torch(releases)]
    found += [(name, by, describe(each)) for name, by, each in record_others(packages)]
    found.append(("apex.FusedAdam", "apex since 2019-08", APEX))
    entries = {}
    for name, by, facts in found:
        first = {"class": name, "by": [], **answer(name, by, facts["group"]), **facts}
        entries.setdefault((name, signature(facts)), first)["by"].append(by)
    write("corpus.json", entries)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
