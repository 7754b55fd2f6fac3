"""An input axis is declared dynamic only if no number was made of it."""

import numpy as np
import pytest

from nnconvert._layers import arithmetic, layout
from tests.support.lowering import assert_close, built, runner


def test_a_free_size_cannot_be_used_as_a_number():
    with pytest.raises(TypeError):
        built(lambda b, x: range(x.shape[0]), (2, 3))


def test_pinning_fixes_just_the_axes_that_a_size_follows_from():
    graph = built(lambda b, x: arithmetic.multiply(b, x, *b.pin(x.shape[1] * 2 + x.shape[2])), (2, 3, 4, 5))
    assert graph.inputs[0].axes == ("batch", 3, 4, "input0_axis3")
    assert graph.notes == ["the model fixes axis 1 of input0 at 3 and axis 2 of input0 at 4."]


def test_a_reshape_fixes_the_axes_that_its_target_leaves_out():
    assert built(lambda b, x: layout.reshape(b, x, (x.shape[0], 12)), (2, 3, 4)).inputs[0].axes == ("batch", 3, 4)


def exchanged(b, x):
    return layout.reshape(b, x, (x.shape[1], x.shape[0]))


def test_free_sizes_are_measured_when_the_model_runs(tmp_path):
    x = np.arange(20).reshape(4, 5)
    assert_close(runner(tmp_path, built(exchanged, (2, 3)))(x), [x.reshape(5, 4)])


def test_sizes_that_a_later_layer_fixes_are_not_measured():
    def layers(b, x):
        y = exchanged(b, x)
        b.pin(*y.shape)
        return y

    assert [node.op for node in built(layers, (2, 3)).nodes] == ["Reshape"]


def test_an_input_or_a_repeated_value_can_be_an_output(tmp_path):
    x = np.array([-1.0, 2.0])
    graph = built(lambda b, x: (x, y := b.emit("Neg", x), y), (2,))
    assert_close(runner(tmp_path, graph)(x), [x, -x, -x])
