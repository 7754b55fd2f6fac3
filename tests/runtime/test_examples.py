"""What is worked out about a model's inputs by running it. Nothing is exported here, so these are quick."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from nnconvert import UnsupportedError, UsageError
from nnconvert._model.inputs import InputHint, InputSpec, parse_inputs
from nnconvert._runtime.dynamic_axes import SizeProbe
from nnconvert._runtime.examples import find_examples


def model(forward, **layers):
    """A module with these layers, whose forward is this function of the module and its inputs."""
    built = type("Net", (nn.Module,), {"forward": forward})()
    for name, layer in layers.items():
        built.add_module(name, layer)
    return built.eval()


def described(examples):
    return [(port.shape, port.dtype.name) for port in examples.ports]


def flattening(size):
    return nn.Sequential(nn.Conv2d(2, 1, 1), nn.Flatten(), nn.Linear(size * size, 3))


def taking_apart(m, x):
    first, second = x
    return m.a(first) + m.b(second)


def frame_by_frame(m, x):
    batch, frames, channels, height, width = x.shape
    return m.conv(x.view(batch * frames, channels, height, width))


GUESSES = {
    "a usual size": (flattening(28), [((1, 2, 28, 28), "float32")]),
    "a size that only the last layer shows": (flattening(37), [((1, 2, 37, 37), "float32")]),
    "a picture for a picture": (nn.Conv2d(3, 3, 1), [((1, 3, 64, 64), "float32")]),
    "a latent": (nn.ConvTranspose2d(6, 3, 4), [((1, 6, 1, 1), "float32")]),
    "a picture that is unshuffled first": (
        nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, 1, 1)),
        [((1, 3, 224, 224), "float32")],
    ),
    "tokens": (nn.Embedding(9, 4), [((1, 16), "int64")]),
    "as many tokens as positions": (
        model(lambda m, x: m.words(x) + m.positions.weight, words=nn.Embedding(9, 4), positions=nn.Embedding(50, 4)),
        [((1, 50), "int64")],
    ),
    "channels last": (
        model(lambda m, x: m.conv(x.permute(0, 3, 1, 2)), conv=nn.Conv2d(3, 1, 1)),
        [((1, 224, 224, 3), "float32")],
    ),
    "a view that would cut a large picture into a batch": (
        model(lambda m, x: m.conv(x.view(-1, 1, 28, 28)), conv=nn.Conv2d(1, 1, 1)),
        [((1, 1, 28, 28), "float32")],
    ),
    "the first layer is defined last": (
        model(lambda m, x: m.head(m.conv(x).mean((2, 3))), head=nn.Linear(5, 2), conv=nn.Conv2d(3, 5, 1)),
        [((1, 3, 224, 224), "float32")],
    ),
    "a sequence, where one step would be broadcast": (
        model(lambda m, x: (m.fc(x) + m.pos.weight[None])[:, -1], fc=nn.Linear(3, 4), pos=nn.Embedding(12, 4)),
        [((1, 12, 3), "float32")],
    ),
    "a sequence, where one step would pass for one without a batch": (
        model(lambda m, x: m.rnn(m.fc(x))[0], fc=nn.Linear(3, 4), rnn=nn.GRU(4, 2, batch_first=True)),
        [((1, 16, 3), "float32")],
    ),
    "a series that gets its one feature in forward": (
        model(lambda m, x: m.rnn(x[..., None])[0][:, -1, :], rnn=nn.GRU(1, 2, batch_first=True)),
        [((1, 16), "float32")],
    ),
    "lengths that are not used": (
        model(lambda m, x, lengths: m.rnn(x)[0], rnn=nn.GRU(3, 2, batch_first=True)),
        [((1, 16, 3), "float32"), ((1,), "int64")],
    ),
    "a tuple that forward takes apart": (
        model(taking_apart, a=nn.Linear(3, 2), b=nn.Linear(5, 2)),
        [((1, 3), "float32"), ((1, 5), "float32")],
    ),
    "frames": (model(frame_by_frame, conv=nn.Conv2d(3, 1, 1)), [((1, 4, 3, 224, 224), "float32")]),
    "a picture and a vector": (
        model(
            lambda m, picture, speeds, scale=1: m.head(torch.cat([m.conv(picture).mean((2, 3)), speeds], 1)),
            conv=nn.Conv2d(3, 5, 1),
            head=nn.Linear(12, 2),
        ),
        [((1, 3, 224, 224), "float32"), ((1, 7), "float32")],
    ),
}


@pytest.mark.parametrize("case", GUESSES)
def test_the_input_is_guessed(case):
    net, wanted = GUESSES[case]
    assert described(find_examples(net, None)) == wanted


def stepping(m, x, hidden):
    return m.rnn(m.words(x), hidden)


RECURRENT = {
    "a pair": (
        stepping,
        nn.LSTM(3, 5, 2, batch_first=True),
        {"x": (1, 16), "hidden0": (2, 1, 5), "hidden1": (2, 1, 5)},
    ),
    "time first": (stepping, nn.GRU(3, 5), {"x": (16, 1), "hidden": (1, 1, 5)}),
    "a cell": (stepping, nn.LSTMCell(3, 5), {"x": (1,), "hidden0": (1, 5), "hidden1": (1, 5)}),
    "apart, one step a call": (
        lambda m, x, h, c: m.rnn(m.words(x).view(1, len(x), 3), (h, c)),
        nn.LSTM(3, 5, bidirectional=True),
        {"x": (1,), "h": (2, 1, 5), "c": (2, 1, 5)},
    ),
}


@pytest.mark.parametrize("case", RECURRENT)
@pytest.mark.parametrize("is_typed", [False, True])
def test_a_recurrent_state_is_an_input_with_the_same_batch(case, is_typed):
    forward, rnn, wanted = RECURRENT[case]
    net = model(forward, words=nn.Embedding(9, 3), rnn=rnn)
    examples = find_examples(net, parse_inputs(list(wanted.values())) if is_typed else None)
    assert {port.name: port.shape for port in examples.ports} == wanted
    batch = SizeProbe(examples).free_axes("auto")[0]
    assert (batch.name, len(batch.places), batch.places[-1][1]) == ("batch", len(wanted), int(case != "a cell"))


def test_a_latent_beside_a_label_is_float():
    layers = {"classes": nn.Embedding(10, 3), "body": nn.Linear(9, 4)}
    net = model(lambda m, z, label: m.body(torch.cat([m.classes(label), z], -1)), **layers)
    assert described(find_examples(net, None)) == [((1, 6), "float32"), ((1,), "int64")]


def test_a_hint_comes_first_in_either_order_and_one_that_does_not_run_is_passed_over():
    net = model(lambda m, x: m.head(m.conv(x).mean((1, 2))), conv=nn.Conv2d(3, 1, 1), head=nn.Linear(94, 2))
    hints = [InputHint("a smoke test", (InputSpec(None, (4, 7)),)), InputHint("--size", size=(94, 24))]
    examples = find_examples(net, None, hints)
    assert (described(examples), examples.evidence) == ([((1, 3, 24, 94), "float32")], "--size")


def test_an_input_that_cannot_be_worked_out_is_asked_for():
    net = model(lambda m, x: m.conv(x).view(1, 13, 37) * x[0, 0], conv=nn.Conv2d(1, 1, 1))
    with pytest.raises(UsageError, match="--input-shape"):
        find_examples(net, None)


def test_how_features_are_shared_out_among_joined_inputs_is_not_guessed():
    net = model(lambda m, x, hidden: m.fc(torch.cat([x, hidden], 1)), fc=nn.Linear(210, 2))
    with pytest.raises(UsageError, match="210 features together"):
        find_examples(net, None)


def test_a_stated_length_counts_where_the_first_step_has_no_weights():
    net = model(lambda m, x: m.conv(x.unfold(1, 10, 10)[:, None]), conv=nn.Conv2d(1, 1, 3))
    assert described(find_examples(net, None, [InputHint("nb_samp", size=(640,))])) == [((1, 640), "float32")]


def test_the_size_of_a_generators_pictures_is_not_that_of_its_input():
    examples = find_examples(nn.ConvTranspose2d(6, 3, 4), None, [InputHint("a resize", size=(64, 64))])
    assert described(examples) == [((1, 6, 1, 1), "float32")]


def test_numbers_that_are_cast_to_indices_are_indices_within_the_table():
    net = model(lambda m, x: m.words(x.long()), words=nn.Embedding(9, 4))
    examples = find_examples(net, parse_inputs([[2, 5]]))
    assert (described(examples), examples.ports[0].index_range, examples.doubts) == ([((2, 5), "int64")], (0, 8), ())


def test_a_mask_that_could_be_of_two_dtypes_is_in_doubt_until_it_is_typed():
    net = model(lambda m, x, mask: x.masked_fill(mask == 0, 0))
    assert "dtype of mask" in find_examples(net, parse_inputs(["2,5", "2,5"])).doubts[0]
    typed = find_examples(net, parse_inputs(["2,5", "2,5:bool"]))
    assert (described(typed)[1], typed.doubts) == (((2, 5), "bool"), ())


def test_lengths_reach_from_one_to_the_sequence_length():
    net = model(lambda m, x, n: m.rnn(pack_padded_sequence(x, n, batch_first=True))[1], rnn=nn.GRU(3, 2))
    examples = find_examples(net, parse_inputs(["4,6,3", "4"]))
    assert (examples.ports[1].dtype.name, examples.ports[1].index_range) == ("int64", (1, 6))


@pytest.mark.parametrize(
    ("forward", "typed", "packing"),
    [
        (lambda m, pair: pair[0] @ pair[1], ["2,3", "3,4"], "tuple"),
        (lambda m, batch: batch["a"] @ batch["b"], ["a=2,3", "b=3,4"], "dict"),
        (lambda m, a, skipped=None, b=None: a @ b, ["a=2,3", "b=3,4"], "keywords"),
        (lambda m, a, b: a @ b, ["b=3,4", "a=2,3"], "keywords"),
    ],
)
def test_inputs_are_handed_over_as_forward_takes_them(forward, typed, packing):
    assert find_examples(model(forward), parse_inputs(typed)).call.packing == packing


def test_the_model_itself_never_runs():
    def forward(self, x):
        self.has_run = True
        return x + 1

    net = model(forward)
    net.module = torch  # which cannot be copied
    find_examples(net, parse_inputs(["1,2"]))
    assert not hasattr(net, "has_run")


def skip_connection(m, x):
    return x + nn.functional.interpolate(nn.functional.max_pool2d(x, 8), scale_factor=8)


AXES = {
    "convolutional": (nn.Conv2d(3, 1, 3), ["1,3,16,16"], ["batch", "height", "width"]),
    "a few neighbours fit": (nn.Sequential(nn.MaxPool2d(8), nn.Flatten(), nn.Linear(16, 1)), ["1,1,32,32"], ["batch"]),
    "multiples only": (
        model(lambda m, x: m.conv(skip_connection(m, x)), conv=nn.Conv2d(3, 1, 1)),
        ["1,3,32,32"],
        ["batch", "height", "width"],
    ),
    "one channel broadcasts": (model(lambda m, x: x - torch.ones(3, 4)), ["1,1,4"], ["batch"]),
    "tokens up to a limit": (
        model(lambda m, x: m.words(x) + m.words.weight[: x.shape[1]], words=nn.Embedding(16, 2)),
        ["1,16"],
        ["batch", "sequence_length"],
    ),
    "one length for two inputs": (
        model(lambda m, x, w: m.fc(x * w[..., None]).sum(1) + w @ x[0, :, :1], fc=nn.Linear(3, 1)),
        ["2,8,3", "2,8"],
        ["batch", "length"],
    ),
    "an output for each sample": (model(lambda m, x: [row @ torch.ones(4) for row in x]), ["1,4"], []),
    "parts picked by index": (model(lambda m, x: x[..., 0] * x[..., 1]), ["1,9,2"], ["batch", "length"]),
    "a fixed batch": (model(lambda m, x: x.view(1, 4)), ["1,4"], []),
}


@pytest.mark.parametrize("case", AXES)
def test_the_axes_that_a_model_lets_vary(case):
    net, typed, names = AXES[case]
    probe = SizeProbe(find_examples(net, parse_inputs(typed)))
    axes = probe.free_axes("auto")
    assert [axis.name for axis in axes] == names
    trials = probe.trials(axes)
    for position, axis in (place for found in axes for place in found.places):
        assert len({shapes[position][axis] for shapes in trials}) > 1


def test_a_listed_axis_that_the_model_fixes_is_refused():
    probe = SizeProbe(find_examples(nn.Conv2d(3, 1, 3), parse_inputs(["1,3,16,16"])))
    assert [axis.name for axis in probe.free_axes((-1,))] == ["width"]
    with pytest.raises(UnsupportedError, match="axis 1 of input cannot be dynamic"):
        probe.free_axes((0, 1))


@pytest.mark.parametrize(
    ("text", "name", "shape", "dtype"),
    [
        ("1x3", None, (1, 3), None),
        (" ids = (1, 8) : Long", "ids", (1, 8), "int64"),
        ("rate=[]:int32", "rate", (), "int32"),
    ],
)
def test_an_input_is_typed_with_its_name_and_dtype(text, name, shape, dtype):
    (spec,) = parse_inputs([text])
    assert (spec.name, spec.shape, spec.dtype and spec.dtype.name) == (name, shape, dtype)
