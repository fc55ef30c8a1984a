"""Each error and note about a layout offers a remedy, and the remedy works."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

import bridges
from bridges.description.notes import Level, Question
from bridges.description.tensors import as_tensor
from bridges.description.weights import Use, Weight
from bridges.layouts import move_weights
from jaxoptim import MigrationError


def place(theirs, ours, rename=None, convert=None):
    """The params and the notes, for a file's tensors and Flax's leaves of these shapes."""
    arrays = {name: np.arange(np.prod(s), dtype="float32").reshape(s) for name, s in theirs.items()}
    weights = [Weight(as_tensor(array), [Use(name)]) for name, array in arrays.items()]
    like, notes = {name: np.zeros(shape, "float32") for name, shape in ours.items()}, []
    return move_weights(weights, like, rename, convert, notes).params, notes


def refusal(*arguments, **options):
    with pytest.raises(Question) as caught:
        place(*arguments, **options)
    return caught.value


@pytest.mark.parametrize(
    ("theirs", "ours", "rename"),
    [
        ({"c_proj.weight": (2, 2)}, {"c_proj.kernel": (2, 2)}, None),
        ({"{a}.weight": (2, 2)}, {"{a}.w": (2, 2)}, {"{a}.weight": "{a}.w"}),
    ],
)
def test_the_suggested_layout_resolves_an_ambiguity(theirs, ours, rename):
    question = refusal(theirs, ours, rename)
    assert f"convert={question.values['convert']}" in str(question)
    params, notes = place(theirs, ours, rename, **question.values)
    assert [kernel.tolist() for kernel in params.values()] == [[[0, 2], [1, 3]]]
    assert not notes


@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 2)])
def test_the_suggested_layout_reverses_an_assumption(shape):
    models = {"a.weight": shape}, {"a.kernel": shape}
    assumed, (note,) = place(*models)
    params, notes = place(*models, **note.values)
    assert note.level is Level.ASSUMPTION
    assert not notes
    assert not np.array_equal(params["a.kernel"], assumed["a.kernel"])


@pytest.mark.parametrize(
    ("theirs", "ours", "remedy"),
    [
        ({"a.bias": (2,), "b": (3,)}, {"x.bias": (2,)}, {"rename": {"a": "x", "b": None}}),
        ({"a.b_0": (2,), "a.b.0": (2,)}, {"a.b_0": (2,), "c": (2,)}, {"rename": {"a.b.0": "c"}}),
        ({"a": (2,)}, {"a.layers.0": (2,)}, {"rename": {"a": "a.0"}}),
        ({"table": (2, 3)}, {"table": (3, 2)}, {"convert": {"table": "kernel"}}),
        ({"table": (2, 3)}, {"table": (6,)}, {"convert": {"table": np.ravel}}),
        (
            {"weight_ih": (8, 3), "bias_ih": (8,)},
            {"ih.kernel": (3, 8), "ih.bias": (8,)},
            {"rename": {"weight_ih": "ih.kernel", "bias_ih": "ih.bias"}},
        ),
    ],
)
def test_the_argument_that_an_error_names_fixes_it(theirs, ours, remedy):
    assert refusal(theirs, ours).arguments == list(remedy)
    assert list(place(theirs, ours, **remedy)[0]) == sorted(ours)


def test_a_conversion_is_not_offered_where_none_can_work():
    theirs, stacked = {f"h.{i}.weight": (3, 2) for i in range(4)}, {"g.kernel": (4, 2, 3)}
    assert refusal(theirs, stacked).arguments[0] == "rename"
    assert "convert" not in refusal(theirs, stacked).arguments
    for rename in ({"h": "g"}, {"h.*": "g.*"}, {f"h.{i}": "g" for i in range(4)}):
        assert place(theirs, stacked, rename)[0]["g.kernel"].shape == (4, 2, 3)
    assert len(place(theirs, {f"h.{i}.kernel": (2, 3) for i in range(4)})[0]) == 4
    assert not refusal({"a.weight": (3, 2)}, {"a.kernel": (2, 5)}).arguments


@pytest.mark.parametrize("from_file", [False, True])
def test_an_integer_keeps_its_value_or_is_refused(tmp_path, from_file):
    model = nn.Linear(2, 2)
    model.register_buffer("seed", torch.tensor([7, 2**40 + 5]))
    model.register_buffer("small", torch.tensor([-3, 2**31 - 1]))
    optimizer = torch.optim.SGD(model.parameters())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a")

    def migrate():
        return bridges.load(tmp_path / "a") if from_file else bridges.from_torch(model, optimizer)

    with pytest.raises(MigrationError, match=r"'seed' holds 1099511627781 .*JAX_ENABLE_X64=1"):
        migrate()
    with jax.enable_x64(True):
        assert migrate().buffers["seed"].tolist() == [7, 2**40 + 5]


@pytest.mark.parametrize(
    ("value", "narrow"),
    [
        (np.int16(300), "int8"),
        (np.int32(-1), "uint32"),
        (np.int32(2**24 + 1), "float32"),
        (np.float32(0.5), "int32"),
    ],
)
def test_a_leaf_of_another_dtype_must_hold_the_values(value, narrow):
    def placed(value, dtype):
        weight = Weight(as_tensor(np.array([1, value], value.dtype)), [Use("n")], is_buffer=True)
        return move_weights([weight], {"n": np.zeros(2, dtype)}, None, None, []).params["n"]

    with pytest.raises(MigrationError, match=f"Give it the dtype {value.dtype}"):
        placed(value, narrow)
    assert placed(value, value.dtype)[1] == value
    assert placed(value.dtype.type(5), narrow)[1] == 5


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        ({"gamma": (1, 3, 1, 1)}, {"gamma": (3,)}, [0, 1, 2]),
        ({"a.weight": (2, 2, 1, 1)}, {"a.kernel": (2, 2)}, [[0, 2], [1, 3]]),
    ],
)
def test_the_suggested_function_removes_axes_of_length_1(theirs, ours, expected):
    function = eval(str(refusal(theirs, ours)).split("`")[1])
    params, _ = place(theirs, ours, convert={"*": function})
    assert [leaf.tolist() for leaf in params.values()] == [expected]
