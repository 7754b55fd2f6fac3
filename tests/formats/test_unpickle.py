"""The opcode machine: it reads what Python's pickle writes, runs none of it, and stays within its limits."""

import argparse
import collections
import os
import pickle
import random
import struct
import tracemalloc
import zipfile

import pytest
import torch

from nnconvert import _limits
from nnconvert._errors import UnreadableError
from nnconvert._formats.detect import read_contents
from nnconvert._formats.open import open_checkpoint
from nnconvert._model.record import GlobalName
from tests.support.torch_files import write_zip

START = b"\x80\x04"
DEEP_TUPLE = b")" + b"\x85" * 200_000
DOUBLED_TUPLE = b")" + b"2\x86" * 60


@pytest.fixture
def load(tmp_path):
    def read(data):
        (tmp_path / "m.pkl").write_bytes(data)
        return read_contents(tmp_path / "m.pkl").root

    return read


class Table(dict):
    pass


class Row(list):
    pass


class Slotted:
    __slots__ = ("size",)

    def __init__(self):
        self.size = 3

    def __getstate__(self):
        return None, {"size": self.size}


class Keyed:
    def __getnewargs_ex__(self):
        return (1,), {"key": 2}


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values(protocol, load):
    value = {
        "numbers": [0, 255, 65535, -1, 1 << 31, -(1 << 200), 1 << 2100, 0.1, float("inf"), 1j, True, False, None],
        "text": ["", "a\nb\\", "\r", "é模\ud800", "x" * 300, b"", b"\0\xff\n" * 100, bytearray(b"ab")],
        "tuples": [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)],
        "sets": [set(), {1, (2, "a")}, frozenset({3})],
        "dicts": [collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), collections.Counter("aab")],
        "many": [[i] for i in range(1500)],
    }
    assert load(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", range(6))
def test_objects_become_records(protocol, load):
    values = [argparse.Namespace(lr=0.1), Table(a=1), Row([1, 2]), Slotted(), Keyed(), torch.Size([2]), torch.half]
    namespace, table, row, slotted, keyed, size, dtype = load(pickle.dumps(values, protocol))
    assert (namespace.class_name, namespace.fields) == ("argparse.Namespace", {"lr": 0.1})
    assert (table.items, row.elements, slotted.fields) == ({"a": 1}, [1, 2], {"size": 3})
    assert (size, dtype) == ((2,), GlobalName("torch", "float16"))
    assert protocol < 4 or keyed.args == (1, {"key": 2})


@pytest.mark.parametrize("protocol", range(6))
def test_cycles_are_kept(protocol, load):
    loop = ([],)
    loop[0].append(loop)
    (found,) = load(pickle.dumps([loop], protocol))
    assert found[0][0] is found


def test_python_2_strings_and_instances(load):
    found = load(b"(lp0\nS'caf\\xc3\\xa9'\naU\x02\xff\xfea(iold\nStyle\n(dS'a'\nI01\nsba(cold\nStyle\nL5L\noa.")
    assert found[0] == "café"
    assert found[1].encode("utf-8", "surrogateescape") == b"\xff\xfe"
    assert (found[2].class_name, found[2].fields, found[3].args) == ("old.Style", {"a": True}, (5,))


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
        lambda value, path: path.write_bytes(pickle.dumps(value)),
    ],
)
def test_nothing_that_a_file_names_is_run(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save({"guard": MakesFolder(), "w": torch.ones(2)}, tmp_path / "m")
    checkpoint = open_checkpoint(tmp_path / "m")
    assert checkpoint.tensors["w"].read() == struct.pack("<2f", 1, 1)
    assert f"{os.name}.mkdir" in checkpoint.contents.references
    assert not (tmp_path / "ran").exists()


def test_a_huge_memo_index_costs_nothing(load):
    load(START + b"N.")  # the imports
    tracemalloc.start()
    value = load(START + b"K\x07r\xff\xff\xff\xff0j\xff\xff\xff\xff.")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert value == 7
    assert peak < 1 << 20


@pytest.mark.parametrize("opcode", [b"\x8d", b"\x8e", b"\x96"])
def test_a_declared_length_is_checked_before_it_is_allocated(opcode, load):
    with pytest.raises(UnreadableError, match="cut off"):
        load(START + opcode + struct.pack("<Q", 1 << 40) + b"abc.")


@pytest.mark.parametrize("key", [DEEP_TUPLE, DOUBLED_TUPLE], ids=["deep", "doubled"])
@pytest.mark.parametrize(
    "use",
    [
        b"}%bNs",
        b"(%bNd",
        b"\x8f(%b\x90",
        b"(%b\x91",
        b"cbuiltins\nset\n]%ba\x85R",
        b"ccollections\nOrderedDict\n]%bN\x86a\x85R",
    ],
)
def test_keys_that_are_slow_to_hash_are_refused(key, use, load):
    with pytest.raises(UnreadableError, match="parts in one dictionary key"):
        load(START + use % key + b".")


@pytest.mark.parametrize("use", [b"%b2\x93", b"%b)R", b"%bQ", b"(\x8c\x01sctorch\nFloatStorage\n%b\x8c\x01cK\x01tQ"])
def test_nothing_else_is_hashed(use, load):
    with pytest.raises(UnreadableError, match="cannot make sense"):
        load(START + use % DEEP_TUPLE + b".")


def test_keys_chosen_to_collide_are_refused(load):
    with pytest.raises(UnreadableError, match="one hash"):
        load(pickle.dumps(dict.fromkeys(i * (2**61 - 1) for i in range(100))))


def test_an_enormous_integer_is_refused(load):
    with pytest.raises(UnreadableError, match="one integer"):
        load(pickle.dumps(1 << 100_000))


@pytest.mark.parametrize("value", [b"]" * 100_000 + b"a" * 99_999, DEEP_TUPLE, DOUBLED_TUPLE], ids=len)
def test_endless_nesting_and_paths_are_refused(value, tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "PATHS", _limits.PATHS._replace(most=10_000))  # the real one takes seconds
    (tmp_path / "m").write_bytes(START + value + b".")
    with pytest.raises(UnreadableError, match=r"nest|paths"):
        open_checkpoint(tmp_path / "m")


@pytest.mark.parametrize(
    "work",
    [
        b"]" * 50_000,
        b"cbuiltins\nlist\n\x94(" + b"N" * 1000 + b"l\x85\x94" + b"h\x00h\x01R" * 50,
        b"c_codecs\nencode\n\x94X\x10\x27\0\0" + b"a" * 10_000 + b"\x8c\x06latin1\x86\x94" + b"h\x00h\x01R" * 50,
    ],
    ids=["objects", "copies of a list", "copies of a string"],
)
def test_work_is_counted_however_few_bytes_ask_for_it(work, load, monkeypatch):
    load(START + work + b".")
    for name in ("RECORDS", "INFLATED_BYTES"):
        monkeypatch.setattr(_limits, name, getattr(_limits, name)._replace(most=10_000))
    with pytest.raises(UnreadableError, match="limit of 10,000"):
        load(START + work + b".")


def test_a_pickle_that_inflates_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "INFLATED_BYTES", _limits.INFLATED_BYTES._replace(most=100_000))
    records = {"m/data.pkl": pickle.dumps(bytes(1_000_000)), "m/version": b"3"}
    with pytest.raises(UnreadableError, match="inflated"):
        read_contents(write_zip(tmp_path / "m", records, zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize(
    ("data", "problem"),
    [(b"cjoblib.numpy_pickle\nNumpyArrayWrapper\n.", "joblib"), (b"\x97.", "separate buffers"), (b"\xff.", "damaged")],
)
def test_what_cannot_be_read_is_named(data, problem, load):
    with pytest.raises(UnreadableError, match=problem):
        load(START + data)


def test_further_pickles_in_the_file_get_a_note(tmp_path):
    (tmp_path / "m").write_bytes(pickle.dumps(1) + pickle.dumps(2))
    assert "follow the first saved value" in read_contents(tmp_path / "m").notes[0]


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_many_tensors_of_any_rank_size_and_sharing_are_those_that_torch_saved(tmp_path, monkeypatch, device):
    draw = random.Random(0)
    saved = {}
    for n in range(900):
        shape = [draw.choice([1, 2, 3]) for _ in range(n % 6)] + [draw.choice([5, 300])] * (n % 7 > 0)
        values = torch.randn(70_000 if n == 500 else shape).to(draw.choice([torch.float32, torch.float16]))
        earlier = saved.get(f"t{n - 1}", values)
        views = [values, torch.nn.Parameter(values), earlier.transpose(0, -1), earlier.flatten()[1:]]
        saved[f"t{n}"] = draw.choice(views)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: device[:3] + device[3:])
    torch.save(saved, tmp_path / "m.pth")
    tensors = open_checkpoint(tmp_path / "m.pth").tensors
    assert list(tensors) == list(saved)
    assert {tensor.device for tensor in tensors.values()} == {device}
    assert all(torch.equal(tensors[name].torch(), values) for name, values in saved.items())


def test_a_tensor_may_be_rebuilt_from_the_very_arguments_of_an_earlier_one(tmp_path):
    class Reduced:
        def __reduce__(self):
            return reduced

    reduced = torch.arange(6).reshape(2, 3).t().__reduce_ex__(2)
    saved = {f"t{n}": torch.full([2], n) for n in range(900)}
    torch.save(saved | {"first": Reduced(), "again": Reduced()}, tmp_path / "m.pth")
    tensors, loaded = open_checkpoint(tmp_path / "m.pth").tensors, torch.load(tmp_path / "m.pth")
    assert list(tensors) == list(loaded)
    assert all(torch.equal(tensors[name].torch(), values) for name, values in loaded.items())
    assert tensors["again"].place == tensors["first"].place
