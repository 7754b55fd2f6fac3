"""Exports of Keras models, against Keras itself: the installed one, and what older ones recorded."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnconvert
from nnconvert._formats.open import open_checkpoint
from nnconvert._frontends.lower import lower
from tests.support.cases import Case, cases
from tests.support.keras_files import assert_gives, assert_survives_config_mutations, import_keras, predicted, saved
from tests.support.keras_models import MODELS, example, randomise
from tests.support.lowering import assert_close, runner

keras = import_keras()
layers = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore")
MORE_CASES = sorted(Path(os.environ.get("NNCONVERT_KERAS_CASES", "none")).absolute().glob("*/case.json"))


@pytest.mark.parametrize("case", [*cases("keras*/*"), *(Case(path.parent) for path in MORE_CASES)])
def test_a_recorded_model_gives_what_its_own_release_gave(case, tmp_path):
    assert_gives(tmp_path, case.file, case.arrays("input"), case.arrays("output"))


@pytest.mark.parametrize("name", MODELS)
def test_each_layer_computes_as_in_keras(name, tmp_path):
    model = randomise(MODELS[name](keras))
    inputs = example(model)
    suffix = "h5" if name in ("nested", "operators", "recurrent", "attention") else "keras"
    graph = assert_gives(tmp_path, saved(model, tmp_path / f"m.{suffix}"), inputs, predicted(model, inputs), opset=17)
    if any(None in port.shape[1:] for port in model.inputs):
        others = example(model, batch=2, free=10)
        assert_close(runner(tmp_path, graph)(*others), predicted(model, others))


def test_a_reversed_slice_is_numpys(tmp_path):
    x, values = keras.Input((5, 4)), np.arange(40, dtype="f").reshape(2, 5, 4)
    keys = [np.s_[:, ::-1], np.s_[..., 3:0:-2], np.s_[:, None, -2::-3, -1]]
    file = saved(keras.Model(x, [x[key] for key in keys]), tmp_path / "m.keras")
    assert_gives(tmp_path, file, [values], [values[key] for key in keys])


def residual_net():
    image = keras.Input((None, None, 3), name="image")
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, 2, "same")(layers.Rescaling([1.0, 2, 3])(image))))
    gains = layers.Conv2D(4, 1, activation="sigmoid")(layers.Reshape((1, 1, 4))(layers.GlobalAveragePooling2D()(x)))
    y = layers.Multiply()([layers.DepthwiseConv2D(3, padding="same")(x) * 0.5, gains])
    y = layers.MaxPooling2D(padding="same")(layers.Concatenate()([layers.Add()([x, layers.Dropout(0.1)(y)]), x]))
    return randomise(keras.Model(image, layers.Conv2D(2, 1, name="maps")(layers.UpSampling2D()(y))))


def test_a_run_of_channels_last_layers_has_one_transpose_at_each_end(tmp_path):
    result = nnconvert.export(
        saved(residual_net(), tmp_path / "m.keras"), tmp_path / "m.onnx", input_shapes=[(1, 9, 8, 3)]
    )
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert [node.op_type for node in graph.node].count("Transpose") == 2
    assert (result.proof.level, result.proof.wording) == ("keras", "matches Keras")
    assert [(x.name, x.shape) for x in result.inputs] == [("image", ["batch", "height", "width", 3])]
    assert [y.name for y in result.outputs] == ["maps"]


def test_declared_inputs_are_used_with_no_guess(tmp_path):
    inputs = {"words": keras.Input((6,), dtype="int32"), "age": keras.Input((2,))}
    y = layers.Concatenate()([layers.Flatten()(layers.Embedding(9, 2)(inputs["words"])), inputs["age"]])
    file = saved(keras.Model(inputs, {"score": layers.Dense(1)(y)}), tmp_path / "m.keras")
    result = nnconvert.export(file, tmp_path / "m.onnx")
    assert [(x.name, x.dtype, x.shape) for x in result.inputs] == [
        ("age", "float32", ["batch", 2]),
        ("words", "int32", ["batch", 6]),
    ]
    assert (result.outputs[0].name, result.notes, result.proof.level) == ("score", [], "keras")
    with pytest.raises(nnconvert.UsageError, match="needs size 6 on axis 1"):
        nnconvert.export(file, tmp_path / "other.onnx", input_shapes=[(1, 2), (1, 7)])


def as_pair(folder, model, change):
    """The model's weights beside its JSON, whose layers `change` may edit."""
    document = json.loads(model.to_json())
    change(document, document["config"]["layers"])
    (folder / "m.json").write_text(json.dumps(document))
    model.save_weights(folder / "m.weights.h5")
    return folder / "m.json"


def small(*own):
    return randomise(keras.Sequential([keras.Input((4, 4, 2)), *own]))


@pytest.mark.parametrize(
    ("release", "backend", "wanted"),
    [
        ("2.2.4", "tensorflow", [0, 2, 4, 4]),
        ("2.15.0", "tensorflow", [0, 1, 3, 4]),
        ("2.2.4-tf", "tensorflow", "TensorFlow 1 and 2"),
        ("1.2.2", "theano", "Keras 1"),
    ],
)
def test_bilinear_upsampling_goes_by_the_release(release, backend, wanted, tmp_path):
    model = keras.Sequential([keras.Input((1, 2, 1)), layers.UpSampling2D((1, 2), interpolation="bilinear")])
    file = as_pair(tmp_path, model, lambda document, _: document.update(keras_version=release, backend=backend))
    if isinstance(wanted, str):
        with pytest.raises(nnconvert.UnsupportedError, match=wanted):
            lower(open_checkpoint(file), [(1, 1, 2, 1)])
    else:
        assert_gives(tmp_path, file, [np.float32([0, 4]).reshape(1, 1, 2, 1)], [np.reshape(wanted, (1, 1, 4, 1))])


@pytest.mark.parametrize(
    ("entry", "config", "words"),
    [
        ({"module": "mine"}, {}, "author's own"),
        ({"class_name": "Lambda"}, {}, "never runs"),
        ({}, {"activation": "my_function"}, "custom activation my_function"),
        ({}, {"activation": {"module": "builtins", "class_name": "function", "config": "relu"}}, "custom activation"),
        ({}, {"added_in_a_later_release": 2}, "added_in_a_later_release"),
        ({}, {"units": 4}, r"4 outputs, and a kernel of \[2, 3\]"),
    ],
)
def test_what_is_not_known_is_refused_by_name(entry, config, words, tmp_path):
    def change(_, entries):
        entries[1] |= entry
        entries[1]["config"] |= config

    with pytest.raises(nnconvert.NnconvertError, match=words):
        own = layers.Identity() if "class_name" in entry else layers.Dense(3)
        nnconvert.export(as_pair(tmp_path, small(own), change), tmp_path / "m.onnx")


def test_an_h5_is_compared_although_it_names_no_modules(tmp_path):
    model = randomise(MODELS["application_layers"](keras))
    file = saved(keras.Model(model.input, model.outputs[0] * 3.0), tmp_path / "m.h5")
    assert nnconvert.export(file, tmp_path / "m.onnx").proof.level == "keras"


def test_dropout_that_stays_on_is_refused(tmp_path):
    x = keras.Input((3,))
    file = saved(keras.Model(x, layers.Dropout(0.5)(x, training=True)), tmp_path / "m.keras")
    with pytest.raises(nnconvert.UnsupportedError, match="training=True"):
        nnconvert.export(file, tmp_path / "m.onnx")


def test_a_wrong_export_is_caught_by_keras(tmp_path, monkeypatch):
    from nnconvert._frontends.keras import activations

    monkeypatch.setitem(activations.ELEMENTWISE, "tanh", activations.operator("Softsign"))
    with pytest.raises(nnconvert.MismatchError, match="differs from Keras"):
        nnconvert.export(saved(small(layers.Dense(3, "tanh")), tmp_path / "m.h5"), tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()


def unproved_because(file, tmp_path):
    result = nnconvert.export(file, tmp_path / "m.onnx", force=True)
    assert result.proof.level == "shapes"
    assert "matches" not in result.proof.wording
    return " ".join(result.notes)


def test_keras_is_not_asked_where_it_could_not_tell(tmp_path, monkeypatch):
    assert "Keras 2 wrote" in unproved_because(Case("keras/k2-h5-operators").file, tmp_path)
    older = as_pair(
        tmp_path, MODELS["stacked_masks"](keras), lambda document, _: document.update(keras_version="3.15.0")
    )
    assert "otherwise than its writer" in unproved_because(older, tmp_path)
    stateful = keras.Sequential([keras.Input(batch_shape=(1, 3, 2)), layers.GRU(2, stateful=True)])
    assert "state of zeros" in unproved_because(saved(stateful, tmp_path / "m.keras"), tmp_path)
    monkeypatch.setattr("nnconvert._runtime.keras_model._installed_release", lambda: "")
    assert "not installed" in unproved_because(saved(small(layers.Dense(3)), tmp_path / "m.keras"), tmp_path)


def test_keras_is_given_nothing_that_it_could_import(tmp_path):
    foreign = {"module": "keras_hub.anything", "class_name": "Dense", "config": {}}
    file = as_pair(tmp_path, small(layers.Dense(3)), lambda _, own: own[1]["config"].update(kernel_initializer=foreign))
    assert nnconvert.export(file, tmp_path / "m.onnx").proof.level == "keras"
    file = as_pair(tmp_path, small(layers.Dense(3)), lambda _, own: own[1]["config"].update(seed=foreign))
    assert "keras_hub.anything" in unproved_because(file, tmp_path)


@pytest.mark.parametrize("case", cases("keras/*-h5-*"))
def test_a_mutated_config_gives_a_graph_or_one_of_our_errors(case):
    assert_survives_config_mutations(case.file, rounds=30)
