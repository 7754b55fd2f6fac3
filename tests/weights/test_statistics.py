import math
import tracemalloc
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from nnconvert._errors import UnreadableError
from nnconvert._model.arrays import computed_tensor, from_array, numpy_dtype
from nnconvert._model.dtype import BY_NAME, DTYPES, FLOAT32
from nnconvert._model.tensor import Quantization, Tensor
from nnconvert._weights.statistics import measure


def measured(array):
    return measure({"t": from_array(np.asarray(array))})["t"]


def in_pieces(array, cuts):
    return computed_tensor(BY_NAME[array.dtype.name], array.shape, lambda: np.split(array.ravel(), cuts))


def assert_describes(found, values):
    values = values.astype(np.float64)
    assert (found.min, found.max, found.zeros) == (values.min(), values.max(), (values == 0).sum())
    assert found.std == pytest.approx(values.std(), rel=1e-6, abs=0)
    assert found.mean == pytest.approx(values.mean(), rel=1e-6, abs=values.std() * 1e-8)
    assert found.rms == pytest.approx(np.sqrt(np.mean(values**2)), rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d.kind not in ("packed", "quantized", "complex")], ids=str)
def test_every_real_type(dtype):
    values = np.random.default_rng(0).uniform(0.1, 100, (8, 512)).astype(numpy_dtype(dtype))
    assert_describes(measured(values), values)


def test_a_complex_value_counts_as_its_size():
    assert_describes(measured(np.array([3 + 4j, 0, -1j], np.complex64)), np.array([5, 0, 1]))


def test_quantized_values_are_decoded():
    stored = from_array(np.array([0, 10, 30], np.uint8))
    tensor = replace(stored, dtype=BY_NAME["quint8"], quantization=Quantization(0.5, 10))
    assert_describes(measure({"t": tensor})["t"], np.array([-5, 0, 10]))


@pytest.mark.parametrize("seed", range(40))
def test_any_scale_offset_and_cut_into_pieces(seed):
    random = np.random.default_rng(seed)
    shape = (int(random.integers(2, 40)), int(random.choice([3, 700, 1024])))
    offset = random.choice([0, 0.5, 1e5])
    values = ((random.normal(size=shape) + offset) * 10.0 ** random.integers(-36, 32)).astype(np.float32)
    cuts = np.unique(random.integers(1, values.size, 3) // 1024 * 1024 + seed % 2)
    assert_describes(measure({"t": in_pieces(values, cuts)})["t"], values)


def test_float16_sums_do_not_overflow():
    values = np.tile(np.array([60000, -50000, 1], np.float16), 400_000)
    assert_describes(measured(values), values)


@pytest.mark.parametrize("unit", [1.7e308, 1e-300])
def test_the_ends_of_float64(unit):
    found = measure({"t": in_pieces(np.array([1, 1, -1, 0.5]) * unit, [2, 3])})["t"]
    mean, square = Fraction(3, 8), Fraction(13, 16)
    assert found.mean / unit == pytest.approx(mean)
    assert found.std / unit == pytest.approx(math.sqrt(square - mean**2))


def test_nan_and_infinity_are_counted_and_left_out_of_the_rest():
    found = measured(np.array([np.nan, 1, np.inf, -np.inf, 0, 3], np.float32))
    assert (found.nan, found.inf, found.count) == (1, 2, 6)
    assert_describes(found, np.array([1, 0, 3]))
    assert math.isnan(measured([np.nan, np.inf]).mean)


def test_underflows_are_the_values_that_float16_loses():
    values = np.array([0, 2.0**-25, -1e-30, 2.0**-24, 1.01 * 2.0**-25, 1], np.float32)
    assert measured(values).underflows == np.count_nonzero(values) - np.count_nonzero(values.astype(np.float16))


@pytest.mark.parametrize("seed", range(10))
def test_dead_rows_are_found_across_pieces(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(30, 5, 7)).astype(np.float32)
    dead = random.random(30) < 0.4
    values[dead] *= 1e-5
    assert measure({"t": in_pieces(values, np.sort(random.integers(1, values.size, 20)))})["t"].dead_rows == dead.sum()


def test_tensors_without_readable_values_are_left_out():
    packed = replace(from_array(np.zeros(4, np.uint8)), dtype=BY_NAME["float4_e2m1fn_x2"])
    assert measure({"meta": Tensor(FLOAT32, (2,), None), "empty": from_array(np.zeros(0)), "packed": packed}) == {}


def test_a_huge_tensor_is_streamed_once_though_it_is_tied():
    piece = np.tile(np.array([0.1, -0.3], np.float32), 1 << 17)
    tensor = computed_tensor(FLOAT32, (100, len(piece)), lambda: [piece] * 100)
    steps = []
    tracemalloc.start()
    found = measure({"a": tensor, "b": tensor}, lambda done, total: steps.append((done, total)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensor.nbytes / 10
    assert steps[-1] == (tensor.numel, tensor.numel)
    assert_describes(found["b"], piece)


def test_an_error_in_a_thread_reaches_the_caller():
    def produce():
        raise UnreadableError("a failed CRC")

    with pytest.raises(UnreadableError, match="CRC"):
        measure({"t": computed_tensor(FLOAT32, (1 << 20,), produce)})
