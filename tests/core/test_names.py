import dataclasses

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxoptim
from jaxoptim.core import masks
from jaxoptim.core.globs import escape, matching
from jaxoptim.core.names import named_leaves

X = jnp.ones(2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Attention:
    """Like an Equinox module: a callable tree, here with a field that is called `value`."""

    value: object

    def __call__(self):
        raise AssertionError("A tree is not a mask function.")


@pytest.mark.parametrize(
    "tree",
    [
        {"blocks": [{"value": X}]},
        {"blocks.0.value": X},
        flax.core.freeze({"blocks": {"0": {"value": nn.Partitioned(X, (None,))}}}),
        {"blocks": (Attention(X),)},
        nnx.state(nnx.Dict(blocks=nnx.List([nnx.Dict(value=nnx.Param(X))]))),
    ],
)
def test_a_name_is_the_same_in_every_kind_of_tree(tree):
    assert list(named_leaves(tree)) == ["blocks.0.value"]


def test_two_leaves_with_one_name_are_refused():
    with pytest.raises(jaxoptim.TreeError, match=r"both named 'a\.b'"):
        jaxoptim.adam().init({"a.b": X, "a": {"b": X}})


@pytest.mark.parametrize("name", ["a[0].w", "what?", "*", "!odd", "plain.w"])
def test_an_escaped_name_matches_only_itself(name):
    names = ["a[0].w", "a0.w", "what?", "whats", "*", "!odd", "]odd", "odd", "plain.w"]
    assert matching([escape(name)], names) == {name}


TREE = {"enc": {"kernel": X, "bias": X}, "head": {"kernel": X}}


@pytest.mark.parametrize(
    "mask",
    [
        "*.kernel",
        "!*.bias",
        ["enc.*", "head.kernel", "!enc.bias"],
        {"enc": {"kernel": True, "bias": False}, "head": True},
        {"enc.kernel": 1, "enc.bias": jnp.array(False), "head": True},
        lambda params: jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params),
    ],
)
def test_every_form_of_a_mask(mask):
    wanted = {"enc.kernel": True, "enc.bias": False, "head.kernel": True}
    assert masks.resolve(mask, TREE, "mask") == wanted


def test_a_callable_tree_is_a_mask_and_not_a_function():
    assert masks.resolve(Attention(False), Attention(X), "mask") == {"value": False}


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ("*.kernal", r"matches no parameter. Did you mean '\*.kernel'"),
        ({"enc": True}, "no entry for 'head.kernel'"),
        ({"enc": True, "haed": True}, "Did you mean 'head'"),
        ({"enc": True, "head": jnp.ones(2, bool)}, "one bool per parameter"),
    ],
)
def test_a_bad_mask_fails_at_init(mask, message):
    with pytest.raises(jaxoptim.TreeError, match=message):
        jaxoptim.adamw(mask=mask).init(TREE)
