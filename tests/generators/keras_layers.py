"""Saves the models of keras_models.py with a Keras that the tests cannot import, and records their outputs.

python -m tests.generators.keras_layers keras|tf_keras FOLDER [NAME...]
NNCONVERT_KERAS_CASES=FOLDER pytest tests/frontends/test_keras.py -k recorded
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

from tests.support import keras_models


def tensorflow_operators(keras):
    import tensorflow as tf

    x = keras.Input((4, 6, 4))
    y = keras.layers.Conv2D(4, 1, activation=tf.nn.leaky_relu)(x)
    outputs = [
        keras.applications.densenet.preprocess_input(x[..., :3]),
        -(y**2) / tf.sqrt(tf.abs(x) + 1) - tf.maximum(y, 0.5),
        tf.where(y > x, tf.exp(y), tf.clip_by_value(x, -0.5, 0.5)),
        tf.concat(tf.split(y, [1, 3], -1)[::-1], -1),
        tf.stack(tf.unstack(y, axis=1), 2),
        y[:, None, ::-2, 1:-1, -1],
        tf.squeeze(tf.expand_dims(tf.reduce_sum(y, (1, 3)), 1), 1),
        tf.matmul(y, x, transpose_b=True),
        tf.pad(tf.reverse(y, [1]), [[0, 0], [1, 2], [0, 1], [0, 0]], "REFLECT"),
        tf.tile(y, [1, 2, 1, 1]),
        tf.argmax(y, -1),
        tf.cast(tf.not_equal(tf.sign(y), 1.0), tf.float32),
        tf.nn.softmax(y, 1) + tf.nn.gelu(y) + tf.nn.leaky_relu(y) + tf.math.l2_normalize(y, -1) + tf.nn.relu6(y),
        tf.image.resize(y, (5, 4)),
        tf.nn.depth_to_space(y, 2),
        keras.layers.RandomCrop(3, 3)(y),
    ]
    return keras.Model(x, outputs)


def record(keras, model, folder):
    inputs = keras_models.example(keras_models.randomise(model))
    outputs = model.predict_on_batch(inputs if len(inputs) > 1 else inputs[0])
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    arrays = {f"{side}{i}": x for side, xs in (("input", inputs), ("output", outputs)) for i, x in enumerate(xs)}
    for suffix in ("h5", "keras"):  # Keras 2 cannot write every operator to a .keras
        case = folder.with_name(f"{folder.name}-{suffix}")
        case.mkdir(parents=True, exist_ok=True)
        model.save(case / f"model.{suffix}")
        np.savez_compressed(case / "io.npz", **arrays)
        facts = {"file": f"model.{suffix}", "io": "io.npz", "written_by": f"Keras {keras.__version__}"}
        (case / "case.json").write_text(json.dumps(facts))


def main(package, folder, *names):
    keras = importlib.import_module(package)
    release = keras_models.release(keras)
    builders = {name: build for name, build in keras_models.MODELS.items() if release >= build.since}
    if release < (3,):
        builders["tensorflow_operators"] = tensorflow_operators
    for name in names or builders:
        try:
            record(keras, builders[name](keras), Path(folder, f"k{release[0]}.{release[1]}-{name}"))
        except Exception as error:
            print(f"{name}: this Keras fails: {str(error).strip()[:300]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
