"""In-place layers on views, against numpy's own aliasing."""

import random

import numpy as np
import pytest

from nnconvert._errors import UnsupportedError
from nnconvert._layers import arithmetic, layout
from nnconvert._layers.memory import Memory
from tests.support.lowering import assert_close, built, runner


@pytest.mark.parametrize("seed", range(30))
def test_every_holder_reads_what_numpy_would(tmp_path, seed):
    rng = random.Random(seed)
    first = np.random.default_rng(seed).standard_normal((2, 3, 4), np.float32)
    arrays = [first.copy()]

    def program(b, x):
        memory, values = Memory(b), [x]
        for number in range(1, 10):
            index = rng.randrange(len(values))
            x, array = memory.current(values[index]), arrays[index]
            action = rng.choice(["in place", "in place", "copy", "select", "reshape"])
            if action == "in place":
                x, array = memory.overwrite(x, arithmetic.add(b, x, number)), np.add(array, number, out=array)
            elif action == "select" and array.ndim > 1:
                axis = rng.randrange(array.ndim)
                cell = rng.randrange(array.shape[axis])
                x, array = memory.selected(x, axis, cell), np.moveaxis(array, axis, 0)[cell]
            elif action == "reshape" and array.flags.c_contiguous:
                x, array = memory.reshaped(x, layout.reshape(b, x, (1, -1))), array.reshape(1, -1)
            else:
                x, array = arithmetic.multiply(b, x, 2), array * 2
            values.append(x)
            arrays.append(array)
        return memory.current(tuple(values))

    assert_close(runner(tmp_path, built(program, first.shape))(first), arrays)


def test_writing_through_a_view_that_repeats_its_elements_is_refused():
    def program(b, x):
        memory = Memory(b)
        copies = memory.view(x, lambda whole: layout.repeat(b, whole, 0, 3))
        return memory.overwrite(copies, b.emit("Relu", copies))

    with pytest.raises(UnsupportedError, match="share memory"):
        built(program, (2,))
