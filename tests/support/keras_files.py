"""The installed Keras on torch, and exports of what it saves."""

import copy
import os
import random
import warnings
from contextlib import suppress

import numpy as np

from nnconvert._errors import NnconvertError
from nnconvert._formats.detect import _parsing
from nnconvert._formats.keras.saved import build_model, read_saved
from nnconvert._formats.open import open_checkpoint
from nnconvert._frontends.facts import stored_layouts, torch_forms
from nnconvert._frontends.input_shape import lower_with_guess
from nnconvert._frontends.lower import lower
from nnconvert._model.checkpoint import Contents
from nnconvert._model.selection import select
from nnconvert._model.source import Source
from tests.support.lowering import assert_close, runner

ODD_VALUES = (None, 0, -1, 2, 1 << 70, 0.5, float("nan"), True, "", "same", [], [0], [[]], [-1, -1], {}, {"a": 1})


def import_keras():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    os.environ.setdefault("KERAS_TORCH_DEVICE", "cpu")
    import keras

    return keras


def saved(model, path):
    model.save(path)
    return path


def predicted(model, inputs):
    keras = import_keras()
    with warnings.catch_warnings(action="ignore"):
        outputs = model(inputs if len(inputs) > 1 else inputs[0], training=False)
    return [np.asarray(keras.ops.convert_to_numpy(y)) for y in keras.tree.flatten(outputs)]


def assert_gives(folder, file, inputs, outputs, **options):
    """Returns the graph."""
    graph = lower(open_checkpoint(file), [x.shape for x in inputs], **options)
    assert [port.shape for port in graph.outputs] == [y.shape for y in outputs]
    assert_close(runner(folder, graph)(*inputs), outputs)
    return graph


def assert_survives_config_mutations(file, rounds, seed=0):
    """Replaces one value of a model's description at a time. Only a graph or one of our errors may come of it."""
    stored, rng = read_saved(Source(file)), random.Random(seed)
    places = list(_places(stored.document))
    for _ in range(rounds):
        holder, key = rng.choice(places)
        other, other_key = rng.choice(places)
        sound, holder[key] = holder[key], copy.deepcopy(rng.choice([*ODD_VALUES, *[other[other_key]] * 4]))
        try:
            with suppress(NnconvertError):
                with _parsing():
                    model = build_model(stored, stored)
                checkpoint = select(file, Contents("keras", model, [file]), None, False)
                stored_layouts(model), torch_forms(model), lower_with_guess(checkpoint, None)
        except Exception as error:
            error.add_note(f"{key!r} became {str(holder[key])[:200]} in place of {str(sound)[:200]}")
            raise
        holder[key] = sound


def _places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if not str(key).endswith(("initializer", "regularizer", "constraint", "shape")) or key == "batch_shape":
            yield value, key
            yield from _places(item)
