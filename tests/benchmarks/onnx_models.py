"""Puts every model that the onnx package ships or generates through `shapes` and `run`, and counts what came of it.

python -m tests.benchmarks.onnx_models FOLDER [TEXT]

The models are written to FOLDER once. With TEXT, only those whose name holds it are tried, and refusals are listed.
"""

import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests

import nnconvert


def save_case(folder, name, model, inputs, outputs):
    """Only arrays of numpy's own number types are recorded."""
    onnx.save(model, folder / f"{name}.onnx")
    for side, values in (("input", inputs), ("output", outputs)):
        arrays = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]
        if all(isinstance(x, np.ndarray | np.generic) and x.dtype.isbuiltin == 1 and x.dtype != object for x in arrays):
            np.savez(folder / f"{name}.{side}.npz", **{f"{side}{n}": x for n, x in enumerate(arrays)})


def write_models(folder):
    folder.mkdir(parents=True)
    for case in load_model_tests(kind="node"):
        save_case(folder, case.name, case.model, *case.data_sets[0])
    for path in Path(DATA_DIR).glob("*/*/model.onnx"):
        sides = (sorted(path.parent.glob(f"test_data_set_0/{side}_*.pb")) for side in ("input", "output"))
        save_case(folder, path.parent.name, onnx.load(path), *([onnx.load_tensor(f) for f in side] for side in sides))
    for path in Path(DATA_DIR).glob("light/*.onnx"):
        output = onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb"))
        save_case(folder, path.stem, onnx.load(path), [np.ones((1, 3, 224, 224), "float32")], [output])


def recorded(path, side):
    file = path.with_suffix(f".{side}.npz")
    return list(np.load(file).values()) if file.exists() else None


def check_shapes(path):
    inputs, outputs = recorded(path, "input"), recorded(path, "output")
    typed = [x.shape for x in inputs] if inputs and all(x.size for x in inputs) else None
    found = [tuple(shape) for shape in nnconvert.shapes(path, input_shapes=typed).outputs]
    if outputs is None or len(found) < len(outputs):
        return "answered in part, or with no record to compare"
    return "right" if found == [y.shape for y in outputs] else f"WRONG SHAPE: {found}, not {[y.shape for y in outputs]}"


def check_run(path):
    inputs = recorded(path, "input")
    found = nnconvert.run(path, inputs or [np.zeros(1, "float32")], keep=True, device="cpu").arrays()
    if inputs is None or any(y.dtype.isbuiltin != 1 for y in found):
        return "answered in part, or with no record to compare"
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    wanted = session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})
    if [y.shape for y in found] != [y.shape for y in wanted]:
        return f"WRONG SHAPE: {[y.shape for y in found]}, not {[y.shape for y in wanted]}"
    is_random = any(word in path.name for word in ("bernoulli", "random", "training_dropout"))
    are_equal = all(np.allclose(a, b, 1e-4, 1e-6, equal_nan=True) for a, b in zip(found, wanted, strict=True))
    return "right" if are_equal or is_random else "WRONG VALUES"


def outcome(check, path):
    try:
        return check(path)
    except nnconvert.NnconvertError as error:
        return f"{'CALLED DAMAGED' if 'damaged' in str(error) else 'refused'}: {error.args[0][:200]!r}"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"TRACEBACK: {error!r:.200} at {Path(place.filename).name}:{place.lineno}"


def main(folder, text=None):
    if not folder.exists():
        write_models(folder)
    paths = [path for path in sorted(folder.glob("*.onnx")) if (text or "") in path.name]
    for check in (check_shapes, check_run):
        counts = Counter()
        for path in paths:
            result = outcome(check, path)
            counts[result.partition(":")[0]] += 1
            if result[0].isupper() or (text and result != "right"):
                print(check.__name__, path.stem, result)
        print(f"{check.__name__}, {len(paths)} models:", dict(counts))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]), *sys.argv[2:])
