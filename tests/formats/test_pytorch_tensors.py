"""Tensors of every kind, against the torch that saved them."""

import pickle
import random
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch

from nnconvert._errors import UnreadableError, UnsupportedError
from nnconvert._formats.detect import read_contents
from nnconvert._model.cast import dequantized
from nnconvert._model.dtype import DTYPES
from nnconvert._model.source import CHUNK_BYTES
from nnconvert._model.storage import FileStorage
from nnconvert._model.tensor import Tensor, find_ties
from tests.support.mutations import assert_survives_mutations
from tests.support.torch_files import assert_same_state, assert_same_tensor, records_of, saved, write_zip

pytestmark = pytest.mark.filterwarnings("ignore")
PLAIN_DTYPES = [getattr(torch, dtype.name) for dtype in DTYPES if dtype.kind not in ("quantized", "packed")]
LEGACY = {"_use_new_zipfile_serialization": False}


def random_view(rng):
    dtype = rng.choice(PLAIN_DTYPES)
    shape = [rng.choice((0, 1, 2, 3, 3, 4, 4, 5)) for _ in range(rng.randrange(5))]
    raw = bytearray(rng.randbytes(600 * dtype.itemsize))
    flat = torch.frombuffer(raw, dtype=torch.uint8)
    flat = flat > 127 if dtype == torch.bool else flat.view(dtype)
    return flat.as_strided(shape, [rng.randrange(30) for _ in shape], rng.randrange(100))


def random_tree(rng, depth=0):
    kind = rng.choice((dict, OrderedDict, list, tuple) + (torch.Tensor, torch.Tensor, None) * depth)
    if kind is None:
        return rng.choice((None, True, -7, 300, 1 << 70, 0.25, "é", b"\xff\x00", 2j, {1, 2}, frozenset("ab")))
    if kind is torch.Tensor:
        return random_view(rng)
    values = [random_tree(rng, depth + 1) for _ in range(rng.randrange(5))]
    keys = rng.sample(["a", "b.c", "ü", 0, 7, (1, "x"), None], len(values))
    return kind(zip(keys, values, strict=True)) if issubclass(kind, dict) else kind(values)


def assert_same_tree(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert_same_tensor(ours, theirs)
    elif isinstance(theirs, dict):
        assert_same_tree(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        assert type(ours) is type(theirs)
        for our_part, their_part in zip(ours, theirs, strict=True):
            assert_same_tree(our_part, their_part)
    else:
        assert (type(ours), ours) == (type(theirs), theirs)


@pytest.mark.parametrize("container", ["zip", "deflated", "legacy", "pickle"])
def test_random_dtypes_strides_and_nesting(container, tmp_path):
    path = tmp_path / "model"
    for seed in range(60):
        rng = random.Random(seed)
        tree, protocol = {"tree": random_tree(rng)}, rng.randrange(0 if container == "pickle" else 1, 6)
        if container == "pickle":
            path.write_bytes(pickle.dumps(tree, protocol))
        else:
            torch.save(tree, path, pickle_protocol=protocol, **(LEGACY if container == "legacy" else {}))
        if container == "deflated":
            write_zip(path, records_of(path), zipfile.ZIP_DEFLATED)
        assert_same_tree(read_contents(path).root, tree)


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_views_share_one_storage(options, tmp_path):
    weight = torch.randn(4, 4)
    found = saved({"a": weight, "b": weight.detach(), "row": weight[1]}, tmp_path / "m", **options).root
    assert found["a"].storage is found["row"].storage
    assert find_ties(found) == {"b": "a"}


def sparse_tensors():
    dense = torch.randn(4, 6) * (torch.rand(4, 6) < 0.4)
    batch = torch.stack([dense, 2 * dense])
    hybrid = dense[:, :, None] * torch.randn(3)
    return {
        "coo": dense.to_sparse(),
        "repeated": torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], [1.0, 2.0, 4.0], (2, 3)),
        "empty": torch.zeros(3, 2).to_sparse(),
        "scalar": torch.tensor(2.5).to_sparse(),
        "rows": dense.bfloat16().to_sparse(1),
        "several_chunks": torch.sparse_coo_tensor([[999, 0, 262], [5, 7, 144]], [1, 2, 3], (1000, 1000)),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 3)),
        "bsc": dense.to_sparse_bsc((2, 3)),
        "batched": batch.to_sparse_csr(),
        "batched_blocks": batch.to_sparse_bsc((2, 2)),
        "hybrid": hybrid.to_sparse_csr(dense_dim=1),
    }


def test_sparse_tensors_read_as_dense(tmp_path):
    torch.manual_seed(0)
    state = sparse_tensors()
    found = saved(state, tmp_path / "m").root
    for name, tensor in state.items():
        values = torch.frombuffer(found[name].read(), dtype=tensor.dtype).reshape(found[name].shape)
        assert torch.equal(values, tensor.to_dense()), name
        assert f"torch.{found[name].layout}" == str(tensor.layout)


def test_sparse_sizes_and_indices_are_checked(tmp_path):
    with pytest.raises(UnreadableError, match="limit"):
        saved(torch.sparse_coo_tensor([[0], [0]], [1.0], (1 << 20, 1 << 20)), tmp_path / "m").root.chunks()
    wide = torch.sparse_coo_tensor(torch.empty(1, 0), torch.empty(0, 1 << 30), (2, 1 << 30))
    assert len(next(saved(wide, tmp_path / "m").root.chunks())) == CHUNK_BYTES
    outside = torch.sparse_coo_tensor([[5]], [1.0], (3,), check_invariants=False)
    with pytest.raises(UnreadableError, match="indices do not fit"):
        saved(outside, tmp_path / "m").root.read()


def quantized_tensors():
    values = torch.randn(3, 4)
    scales, zero_points = torch.tensor([0.1, 0.02, 0.3, 0.05]), torch.tensor([0, 3, -2, 1])
    state = {str(t): torch.quantize_per_tensor(values, 0.03, 7, t) for t in (torch.qint8, torch.quint8, torch.qint32)}
    return state | {"channels": torch.quantize_per_channel(values, scales, zero_points, 1, torch.qint8)}


def test_quantized_tensors_keep_their_integers_and_scales(tmp_path):
    state = quantized_tensors()
    found = saved(state, tmp_path / "m").root
    assert_same_state(found, state)
    assert_same_state({n: dequantized(t) for n, t in found.items()}, {n: t.dequantize() for n, t in state.items()})


def test_lazy_negation_and_conjugation_are_applied(tmp_path):
    values = torch.randn(2, 3, dtype=torch.complex64)
    state = {"conj": values.conj(), "neg": values.clone().conj().imag}
    assert state["conj"].is_conj() and state["neg"].is_neg()
    assert_same_state(saved(state, tmp_path / "m").root, state)


def test_a_big_endian_zip_is_swapped_as_torch_swaps_it(tmp_path):
    path = tmp_path / "m.pt"
    torch.save({str(t): torch.arange(1, 7).to(t) for t in (torch.int8, torch.int16, torch.int64, torch.cfloat)}, path)
    write_zip(path, records_of(path) | {"m/byteorder": b"big"})
    theirs = torch.load(path)
    assert theirs["torch.int16"][0] == 256
    assert_same_state(read_contents(path).root, theirs)


class EarlyEmptyTensor:
    def __reduce__(self):
        return torch._utils._rebuild_tensor, (torch.empty(0).storage(), 0, (), ())


def test_before_scalars_a_tensor_without_axes_was_empty(tmp_path):
    assert saved(EarlyEmptyTensor(), tmp_path / "m", **LEGACY).root.shape == (0,)


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def test_parameters_subclasses_and_meta_tensors(tmp_path):
    frozen = torch.nn.Parameter(torch.randn(2), requires_grad=False)
    frozen.note = "an attribute"
    state = {
        "frozen": frozen,
        "trained": torch.nn.Parameter(torch.randn(2)),
        "tagged": torch.randn(2).as_subclass(Tagged),
    }
    found = saved(state | {"meta": torch.empty(2, 3, device="meta")}, tmp_path / "m").root
    meta = found.pop("meta")
    assert (meta.shape, meta.storage, meta.device) == ((2, 3), None, "meta")
    assert [tensor.requires_grad for tensor in found.values()] == [False, True, None]
    assert_same_state(found, state)


def test_a_tensor_that_only_its_class_can_compute_is_listed_and_refused(tmp_path):
    found = saved(torch.Tensor._make_wrapper_subclass(Wrapper, (2, 3)), tmp_path / "m").root
    assert found.shape == (2, 3)
    with pytest.raises(UnsupportedError, match="Wrapper"):
        found.read()


@pytest.mark.parametrize("protocol", range(6))
def test_numpy_arrays_become_tensors_and_scalars_numbers(protocol, tmp_path):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = [grid.astype(code) for code in ("?", "u1", "<i2", ">i4", "f2", ">f8", ">c8")]
    arrays += [np.asfortranarray(grid), grid.transpose(1, 0, 2), grid[:0], np.array(2.5), np.arange(5000.0)]
    scalars = [np.float32(0.5), np.int64(-3), np.bool_(True), np.complex128(1 + 2j), np.str_("é")]
    value = {"arrays": arrays, "again": arrays[1], "scalars": scalars, "text": np.array(["a"] * 5000)}
    (tmp_path / "m").write_bytes(pickle.dumps(value, protocol))
    found = read_contents(tmp_path / "m").root
    for ours, theirs in zip(found["arrays"], arrays, strict=True):
        assert (ours.dtype.name, ours.shape) == (theirs.dtype.name, theirs.shape)
        assert ours.read() == theirs.astype(theirs.dtype.newbyteorder("<")).tobytes()
    assert found["again"] is found["arrays"][1]
    assert found["scalars"] == scalars
    assert not isinstance(found["text"], Tensor)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_large_data_in_a_plain_pickle_stays_in_the_file(protocol, tmp_path):
    tensor = torch.randn(5000)
    (tmp_path / "m").write_bytes(pickle.dumps([tensor, tensor.numpy(), bytes(9000)], protocol))
    *tensors, plain = read_contents(tmp_path / "m").root
    assert plain == bytes(9000)
    for found in tensors:
        assert isinstance(found.storage, FileStorage)
        assert_same_tensor(found, tensor)


@pytest.mark.parametrize("protocol", [2, 5])
def test_damage_to_rare_tensors_gives_a_result_or_our_error(protocol, tmp_path):
    torch.manual_seed(0)
    state = sparse_tensors() | quantized_tensors() | {"array": np.eye(2).T, "neg": torch.tensor([1j]).conj().imag}
    torch.save(state, tmp_path / "m", pickle_protocol=protocol, **LEGACY)
    assert_survives_mutations(tmp_path / "m", tmp_path, rounds=100)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_listed_as_one_and_refused_when_read(tmp_path, layout):
    ragged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=layout)
    found = saved({"ragged": ragged}, tmp_path / "m").root["ragged"]
    assert found.numel == 18
    with pytest.raises(UnsupportedError, match="nested"):
        found.read()
