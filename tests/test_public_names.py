"""The public names are pinned, have docstrings, and are in the manual. They stay once released."""

import ast
import functools
import importlib
import inspect
import itertools
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PUBLIC = {
    "jaxoptim": """
        Accumulation CheckpointError Checkpoints ConfigError Group JaxoptimError JsonLinesWriter
        AdaptiveClip evaluation_params
        Lookahead LossScale MigrationError MigrationWarning Plateau Recipe RowEmbed Rows Run
        Greedy
        TaskScheduler TensorBoardWriter TrainState TreeError UnusedKeyWarning accumulate adadelta
        adafactor adagrad adam adamax adamw asgd averaged_params bert_adam clip_grad_norm
        clip_grad_value dialects extend frozen guard has_gradient hogwild lamb lbfgs learn lion
        lookahead master_weights metrics multitask_step muon nadam optimizer packed print_towers
        per_layer Cut shard_state
        radam read_config reduce_on_plateau report_metric restore restore_args rmsprop rprop save
        save_args scale_loss schedule schedules sgd slots_by_name sparse_adam step towers
        compact Average average_weights value_and_grad
    """,
    "jaxoptim.schedules": """
        Schedule chained constant cosine_annealing cosine_annealing_warm_restarts cyclic exponential
        lambda_lr linear multi_step multiplicative one_cycle per_epoch polynomial product scaled
        sequential step tabulate
    """,
    "jaxoptim.extend": "Beta Leaf Mask NonNegative Real Rule bias_correction lift norm register",
    "jaxoptim.dialects": "cerebras consistency emmental recap slm_lab timm transformers",
    "jaxoptim.dialects.cerebras": """
        translate configure_lr_scheduler configure_optimizer configure_param_groups
    """,
    "jaxoptim.dialects.consistency": "translate GradientCheck get_optimizer grad_sanity_check",
    "jaxoptim.dialects.emmental": "translate build_optimizer",
    "jaxoptim.dialects.recap": "translate build_optimizer compute_lr",
    "jaxoptim.dialects.slm_lab": "translate get_lr_scheduler get_optim",
    "bridges": """
        ModelReport ParityReport as_jax check_model check_parity from_torch load to_torch to_trainer
    """,
    "jaxoptim.dialects.timm": "translate",
    "jaxoptim.dialects.transformers": "translate",
    "bridges.references": "reference",
}
every_module = pytest.mark.parametrize("path", PUBLIC)


def module_at(path):
    return importlib.import_module(path)


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] in ("jaxoptim", "bridges")


@functools.cache
def documented_aliases():
    """The annotated names in `jaxoptim.core` that a docstring follows."""
    bodies = [ast.parse(file.read_bytes()).body for file in ROOT.glob("jaxoptim/core/*.py")]
    return {
        node.target.id
        for body in bodies
        for node, after in itertools.pairwise(body)
        if isinstance(node, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def undocumented(name, thing):
    if inspect.isclass(thing) and is_ours(thing):
        # Not `__doc__`, which a dataclass or a named tuple makes up.
        if not ast.get_docstring(ast.parse(inspect.getsource(thing)).body[0]):
            yield name
        for attribute in (each for each in dir(thing) if not each.startswith("_")):
            member = inspect.getattr_static(thing, attribute)
            for wrapped in "fget", "func", "__func__":
                member = getattr(member, wrapped, member)
            if inspect.isfunction(member) and is_ours(member) and not member.__doc__:
                yield f"{name}.{attribute}"
    elif inspect.isfunction(thing) or inspect.ismodule(thing):
        if not thing.__doc__:
            yield name
    elif name not in documented_aliases():
        yield name


@every_module
def test_the_names_are_pinned(path):
    assert sorted(module_at(path).__all__) == sorted(PUBLIC[path].split())


@every_module
def test_each_name_and_method_has_its_own_docstring(path):
    module = module_at(path)
    things = {path: module} | {name: getattr(module, name) for name in module.__all__}
    assert [lack for item in things.items() for lack in undocumented(*item)] == []


@every_module
def test_each_name_is_in_the_manual(path):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if path.startswith("jaxoptim.dialects."):
        stack = path.rpartition(".")[2].replace("_", "-").replace("transformers", "hugging-face")
        stack = stack.replace("timm", "timm-runs")
        pages = [ROOT / "docs/configs.md", ROOT / f"docs/{stack}.md"]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    assert sorted(set(module_at(path).__all__) - set(re.findall(r"\w+", code))) == []
