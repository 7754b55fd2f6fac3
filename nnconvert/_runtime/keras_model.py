"""A Keras 3 file in the installed Keras, which gets nothing that could make it import, run or read anything else."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from importlib import metadata, util
from pathlib import Path
from typing import Any

import numpy as np

from nnconvert._errors import UnsupportedError
from nnconvert._model.arrays import Array
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.source import Source
from nnconvert._runtime.foreign_code import CodeError, guarded

_PLAIN_DATA = ("__keras_tensor__", "__tuple__", "__slice__", "__ellipsis__", "__tensor__", "__numpy__")
_OWN_MODULES = re.compile(
    r"keras(\.(layers|models|activations|ops(\.(nn|numpy|image))?))?"
    r"|keras\.src\.(models\.(functional|sequential)|ops\.(numpy|nn|core|math|image)|activations\.activations"
    r"|applications\.(convnext|inception_resnet_v2))"
)
_APPLICATIONS = {
    **dict.fromkeys(("LayerScale", "StochasticDepth"), "keras.src.applications.convnext"),
    "CustomScaleLayer": "keras.src.applications.inception_resnet_v2",
}
# Only training needs these, and they may name anything. Without its dtype policy, a layer computes in float32.
_LEFT_OUT = re.compile(r".*_(initializer|regularizer|constraint)|compile_config")


def load_in_keras(checkpoint: Checkpoint) -> tuple[Callable[[Sequence[Array]], list[Array]], dict[str, str]]:
    """The forward pass, and Keras's release and backend. The model has been lowered, so its layers are known ones.

    Raises UnsupportedError with the reason why Keras cannot be asked.
    """
    _check_is_loadable(checkpoint)
    document, weights, suffix = checkpoint.module.attributes["saved"]
    document = _cleaned(document, {"function", *(layer.type for _, layer in checkpoint.named_modules())})
    package = "keras" if document["class_name"] == "Sequential" else "keras.src.models.functional"
    try:
        with guarded("loading it in Keras"):
            keras = _import_keras()
            with keras.device("cpu"):
                model = keras.saving.deserialize_keras_object({"module": package} | document, safe_mode=True)
                _load_weights(model, weights, suffix)
            model.trainable = False  # so that torch keeps no gradients
    except CodeError as error:
        raise UnsupportedError(error.args[0]) from error

    def run(inputs: Sequence[Array]) -> list[Array]:
        with guarded("running it in Keras"), keras.device("cpu"):
            tensors = [keras.ops.convert_to_tensor(x.astype(np.float32) if x.dtype.kind == "f" else x) for x in inputs]
            is_graph = not isinstance(model, keras.Sequential)
            given = keras.tree.pack_sequence_as(model.input, tensors) if is_graph else tensors[0]
            return [keras.ops.convert_to_numpy(y) for y in keras.tree.flatten(model(given, training=False))]

    return run, {"keras_version": keras.__version__, "backend": keras.backend.backend()}


def _check_is_loadable(checkpoint: Checkpoint) -> None:
    settings = checkpoint.module.attributes
    if "saved" not in settings or checkpoint.is_changed:
        raise UnsupportedError("Keras loads only the whole model, with the file's own weights.")
    if not (settings["keras_version"] or "3").startswith("3"):
        raise UnsupportedError("Keras 2 wrote the file, and Keras 3 misreads some. --reference serves such files.")
    if any(layer.attributes.get("stateful") for _, layer in checkpoint.named_modules()):
        raise UnsupportedError("in Keras, a stateful layer carries its state from one run to the next.")
    if not util.find_spec("keras") or not _installed_release().startswith("3."):
        raise UnsupportedError("Keras 3 is not installed. With `pip install keras`, the export is compared with it.")


def _installed_release() -> str:
    try:
        return metadata.version("keras")
    except metadata.PackageNotFoundError:
        return ""


def _cleaned(value: Any, classes: Collection[str]) -> Any:
    """A copy of a config, in which every object is plain data or one of these `classes` from Keras's own modules."""
    if isinstance(value, list):
        return [_cleaned(item, classes) for item in value]
    if not isinstance(value, dict):
        return value
    if "class_name" in value and value["class_name"] not in _PLAIN_DATA:
        name, package = str(value["class_name"]), str(value.get("module", "keras"))
        if name not in classes or not _OWN_MODULES.fullmatch(package):
            raise UnsupportedError(f"its config names {package[:40]}.{name[:40]}, which Keras was not asked to load.")
    is_layer = "trainable" in value
    kept = (key for key in value if not _LEFT_OUT.fullmatch(key) and not (is_layer and key == "dtype"))
    return _lost_module(value) | {key: _cleaned(value[key], classes) for key in kept}


def _lost_module(entry: dict[str, Any]) -> dict[str, str]:
    """An .h5 names no modules, without which Keras finds neither its operators nor its applications' own layers."""
    name, config = entry.get("class_name"), entry.get("config")
    if "inbound_nodes" not in entry or not isinstance(config, dict) or name in ("InputLayer", "Pipeline"):
        return {}
    module = _APPLICATIONS.get(str(name)) if "trainable" in config else "keras.src.ops.numpy"
    return {"module": module} if module else {}


def _import_keras() -> Any:
    """On the backend that the user chose, or TensorFlow, which is Keras's own choice, or else torch."""
    chosen = os.environ.get("KERAS_BACKEND")
    is_installed = (chosen or "tensorflow") in ("tensorflow", "jax", "torch") and util.find_spec(chosen or "tensorflow")
    if "keras" not in sys.modules and not is_installed:
        os.environ["KERAS_BACKEND"] = "torch"
    try:
        import keras
    finally:
        os.environ.pop("KERAS_BACKEND", None)
        os.environ.update({} if chosen is None else {"KERAS_BACKEND": chosen})
    return keras


def _load_weights(model: Any, weights: Source, suffix: str) -> None:
    """Keras goes by a file's name. The reader has already refused any HDF5 file that leads to another."""
    path = weights.local_path()
    with tempfile.TemporaryDirectory(prefix="nnconvert-", ignore_cleanup_errors=True) as folder:
        if not path.name.endswith(suffix) or (suffix == ".h5" and path.name.endswith(".weights.h5")):
            path = Path(folder, f"model{suffix}")
            weights.copy_to(path)
        model.load_weights(str(path))
