import numpy as np
import pytest
import torch

from nnconvert._model.arrays import from_array, to_array
from nnconvert._model.cast import cast
from nnconvert._model.dtype import BY_NAME

TARGETS = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def hard_values(dtype):
    """Every exponent and rounding boundary: each upper half of a float32, with telling lower halves."""
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    values = (upper | np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001], np.uint32)).view(np.float32)
    values = values[~np.isnan(values)].astype(dtype)
    return values if dtype == "float32" else values * (1 + 2.0**-40)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("target", TARGETS)
def test_casts_give_the_bits_that_torch_gives(source, target):
    values = hard_values(source)
    expected = torch.from_numpy(values).to(getattr(torch, target)).view(torch.uint8).numpy()
    assert np.array_equal(np.frombuffer(cast(from_array(values), BY_NAME[target]).read(), np.uint8), expected)


@pytest.mark.parametrize(
    ("target", "count"), [("bfloat16", 0), ("float16", 1), ("float8_e5m2", 1), ("float8_e4m3fn", 2)]
)
def test_overflows_are_counted_and_nan_stays(target, count):
    values = np.array([1, np.nan, np.inf, 460, 500, -1e6], np.float32)
    counts = []
    result = to_array(cast(from_array(values), BY_NAME[target], counts.append))
    assert sum(counts) == count
    assert np.isnan(result[1])
