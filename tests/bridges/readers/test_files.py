"""The readers against what torch and safetensors write, and against incomplete files."""

import argparse
import collections
import io
import json
import os
import pathlib
import pickle
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from bridges.description.tensors import Tensor, as_tensor, to_numpy
from bridges.readers.files import read_file
from bridges.readers.paths import as_path
from bridges.readers.placeholders import Placeholder, fields
from jaxoptim import MigrationError

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def saved(tmp_path, content, zipped=True, **options):
    path = tmp_path / "file.pt"
    torch.save(content, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def repacked(path, edit=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        records = {name: edit(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    return path


def assert_same(ours, theirs):
    assert list(ours) == list(theirs)
    for name, tensor in theirs.items():
        assert isinstance(ours[name], torch.Tensor if tensor.numel() == 1 else Tensor), name
        expected, block = to_numpy(tensor), (slice(1, 3), slice(2, None))[: tensor.ndim]
        np.testing.assert_array_equal(to_numpy(ours[name]), expected, name, strict=True)
        np.testing.assert_array_equal(as_tensor(ours[name]).read(block), expected[block], name)


@FORMATS
@pytest.mark.parametrize("protocol", range(6))
def test_every_kind_of_tensor_reads_as_it_was_saved(tmp_path, zipped, protocol):
    base = torch.randn(6, 5)
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
    tensors = collections.OrderedDict({str(dtype): base.abs().to(dtype) for dtype in dtypes})
    tensors |= dict(
        base=base,
        transposed=base.T,
        window=base[2:5, 1::2],
        expanded=base[0].expand(3, 5),
        element=base[1, 2:3],
        scalar=torch.tensor(3.0),
        empty=torch.zeros(0, 4),
        parameter=torch.nn.Parameter(base + 1),
        conjugate=torch.randn(3, dtype=torch.complex64).conj(),
        sparse=base.relu().to_sparse(1),
    )
    path = saved(tmp_path, tensors, zipped, pickle_protocol=protocol)
    assert_same(read_file(path).content, tensors)


@FORMATS
def test_a_tied_weight_is_one_object_and_a_clone_is_not(tmp_path, zipped):
    weight = torch.randn(3, 3)
    content = dict(a=weight.detach(), b=weight.detach(), c=weight.clone(), d=weight.T)
    read = read_file(saved(tmp_path, content, zipped)).content
    assert [read["a"] is read[name] for name in "bcd"] == [True, False, False]
    assert read["a"].span == read["d"].span != read["c"].span


@FORMATS
def test_tensors_saved_on_cuda_come_to_the_host(tmp_path, zipped, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    tensors = {"w": torch.randn(4)}
    path = saved(tmp_path, tensors, zipped)
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path)
    assert_same(read_file(path).content, tensors)


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_tensors_are_mapped_and_cannot_be_written_to(tmp_path, kind):
    tensors, path = {"w": torch.ones(4096)}, tmp_path / "file.pt"
    if kind == "safetensors":
        safetensors.torch.save_file(tensors, path)
    else:
        saved(tmp_path, tensors, kind == "zip")
    array = read_file(path).content["w"].read()
    if (maps := pathlib.Path("/proc/self/maps")).exists():
        lines = [line for line in maps.read_text().splitlines() if str(path) in line]
        spans = [[int(edge, 16) for edge in line.split()[0].split("-")] for line in lines]
        assert any(start <= array.ctypes.data < end for start, end in spans)
    assert not array.flags.writeable


class Marker:
    """Unpickling it would make a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@FORMATS
def test_unknown_objects_are_inert_and_do_not_block_the_load(tmp_path, zipped):
    content = {
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs")),
        "marker": Marker(tmp_path / "made"),
        "array": np.arange(3),
        "best": np.float32(0.25),
        "w": torch.ones(2),
    }
    document = read_file(saved(tmp_path, content, zipped))
    assert not (tmp_path / "made").exists()
    assert isinstance(document.content["marker"], Placeholder)
    assert fields(document.content["args"])["lr"] == 0.1
    assert document.content["best"] == 0.25
    assert document.content["w"].read().tolist() == [1, 1]
    assert "argparse.Namespace" in document.unknown


class Subclass(torch.Tensor):
    pass


@FORMATS
@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_cannot_be_read_is_a_placeholder_that_says_what_it_is(tmp_path, zipped):
    base, axis = torch.randn(4, 4), torch.zeros(4, dtype=int)
    tensors = [
        ("quantized", torch.quantize_per_tensor(base, 0.1, 0, torch.qint8)),
        ("quantized", torch.quantize_per_tensor(base, 0.1, 0, torch.quint4x2)),
        ("quantized", torch.quantize_per_channel(base, torch.ones(4), axis, 0, torch.quint8)),
        ("meta", base.to("meta")),
        ("meta", torch.nn.Parameter(base.to("meta"))),
        ("sparse", base.to_sparse_csr()),
        ("sparse", torch.sparse_coo_tensor([[0], [0]], [1.0], (2**20, 2**20))),
        ("nested", torch.nested.nested_tensor([base, base[:2]])),
        ("torch.float8_e4m3fn", base.to(torch.float8_e4m3fn)),
        ("torch.complex32", base.to(torch.complex32)),
    ]
    readable = {"subclass": base.as_subclass(Subclass), "unsigned": base.abs().to(torch.uint16)}
    odd, rest = read_file(saved(tmp_path, (tensors, readable), zipped)).content
    assert [tensor.tensor_kind for _, tensor in odd] == [kind for kind, _ in tensors]
    assert_same(rest, readable)


def test_safetensors_of_every_dtype_read_as_they_were_saved(tmp_path):
    names = [f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (16, 32, 64)]
    names += ["bfloat16", "int8", "uint8", "bool", "complex64"]
    tensors = {n: torch.randn(4, 3).abs().mul(9).to(getattr(torch, n)) for n in names}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3)}
    narrow = {"narrow": torch.ones(3).to(torch.float8_e5m2)}
    safetensors.torch.save_file(tensors | narrow, tmp_path / "file", {"a.tie": "bool"})
    content = read_file(tmp_path / "file").content
    assert content.pop("narrow").tensor_kind == "F8_E5M2"
    assert content.pop("a.tie") is content["bool"]
    assert_same(content, dict(sorted(tensors.items())))


@pytest.mark.parametrize("position", [0, 2**18, 2**20 + 11])
def test_a_flipped_bit_in_any_block_of_a_record_is_detected(tmp_path, position):
    tensors = {"w": torch.randn(2**18 + 3)}
    data = bytearray((path := saved(tmp_path, tensors)).read_bytes())
    assert_same(read_file(path).content, tensors)
    data[data.index(tensors["w"].numpy().tobytes()) + position] ^= 4
    path.write_bytes(data)
    with pytest.raises(MigrationError, match=r"file\.pt is damaged: its record 'file/data/0'"):
        read_file(path)


def test_any_local_name_reads_and_only_gs_is_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("layers=[64,64]/*.pt", "a?b/step=8#1.pt", "run:/x.pt"):
        (tmp_path / name).parent.mkdir()
        torch.save({"name": name}, tmp_path / name)
        assert read_file(as_path(name)).content == {"name": name}
    assert type(as_path("/s3/mount/x.pt")) is type(tmp_path)
    for url in ("s3://bucket/x.pt", "https://host/x.pt", pathlib.Path("hf://user/x.pt")):
        with pytest.raises(MigrationError, match=r"scheme \w+://, which is not supported"):
            as_path(url)


def test_an_archive_that_was_compressed_again_reads(tmp_path):
    tensors = {"w": torch.randn(50)}
    path = repacked(saved(tmp_path, tensors), compression=zipfile.ZIP_DEFLATED)
    assert_same(read_file(path).content, tensors)


def test_shards_are_joined_and_their_order_is_not_trusted(tmp_path):
    tensors = {"a": torch.randn(2).bfloat16(), "b": torch.randn(3)}
    for name, tensor in tensors.items():
        safetensors.torch.save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {n: f"{n}.safetensors" for n in "ba"}}))
    document = read_file(index)
    assert_same(document.content, tensors)
    assert not document.ordered
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(MigrationError, match=r"b\.safetensors does not exist"):
        read_file(index)
    index.write_text(json.dumps({"weight_map": {"a": "../a.safetensors"}}))
    with pytest.raises(MigrationError, match="outside its folder"):
        read_file(index)


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_a_file_cut_anywhere_is_called_truncated(tmp_path, kind):
    tensors, path = {"w": torch.randn(100), "b": torch.randn(30)}, tmp_path / "file.pt"
    if kind == "safetensors":
        safetensors.torch.save_file(tensors, path)
    else:
        saved(tmp_path, tensors, kind == "zip")
    whole = path.read_bytes()
    for length in [*range(1, len(whole), 37), len(whole) - 1]:
        (cut := tmp_path / f"cut{length}.pt").write_bytes(whole[:length])
        with pytest.raises(MigrationError, match=rf"cut{length}\.pt is truncated"):
            read_file(cut)


@FORMATS
def test_a_damaged_file_reads_or_gets_an_error_that_names_it(tmp_path, zipped):
    whole = saved(tmp_path, {"model": {"w": torch.randn(3, 2)}, "n": [1, 2.0]}, zipped).read_bytes()
    rng, refused = random.Random(0), []
    for number in range(300):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        (path := tmp_path / f"{number}.pt").write_bytes(data)
        try:
            read_file(path)
        except MigrationError as error:
            refused.append(path.name in str(error))
    assert len(refused) > 60  # A change to a tensor's data or to padding cannot be detected.
    assert all(refused)


def other_zip():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("notes.txt", "hello")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html><body>Not found</body></html>", "neither a torch.save"),
        (pickle.dumps({"weights": list(range(30))}), "plain pickle"),
        (other_zip(), "torch.save did not write"),
    ],
    ids=["empty", "lfs", "html", "pickle", "zip"],
)
def test_a_foreign_file_is_named_with_its_cause(tmp_path, data, cause):
    (path := tmp_path / "odd.pt").write_bytes(data)
    with pytest.raises(MigrationError, match=rf"odd\.pt .*{cause}"):
        read_file(path)


def nested(depth, width=1):
    content = [1]
    for _ in range(depth):
        content = [content] * width
    return content


def holds_itself():
    content = []
    content.append(content)
    return content


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        (nested(150), "limit of 100 levels"),
        (holds_itself(), "limit of 100 levels"),
        (nested(40, width=2), "limit of 20,000,000"),
        (torch.zeros(1).expand(2**20, 2**20), "declares 4,398,046,511,104 bytes"),
    ],
    ids=["deep", "cycle", "wide", "expanded"],
)
def test_a_file_past_a_limit_is_refused(tmp_path, content, limit):
    with pytest.raises(MigrationError, match=limit):
        read_file(saved(tmp_path, {"x": content}))


def test_a_tensor_may_not_declare_more_than_is_stored(tmp_path):
    path = saved(tmp_path, {"w": torch.ones(100)})
    repacked(path, lambda name, data: data[:40] if name.endswith("data/0") else data)
    with pytest.raises(MigrationError, match=r"shape \(100,\) declares more than is stored"):
        read_file(path)
