"""Exports each recorded case with some flags, and compares the file with the case's own io.npz.

python -m tests.benchmarks.old_opsets FOLDER [REGEX] [VARIANT...]

FOLDER holds cases in the layout of fixtures/; REGEX picks among their paths. Only those that export with no flag count.
"""

import json
import re
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import nnconvert

VARIANTS = {
    "11": {"opset": 11},
    "13": {"opset": 13},
    "simplify": {"simplify": True},
    "f16": {"dtype": "f16", "keep_io_types": True},
    "int8": {"dtype": "int8"},
    "none": {"dynamic": "none"},
}
TOLERANCES = {"f16": 2e-2, "int8": 0.3}


def is_right(path, recorded, tolerance):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in onnx.load(path).graph.input]
    feed = {x.name: recorded[f"input{n}"].astype(dtypes[n]) for n, x in enumerate(session.get_inputs())}
    for number, found in enumerate(session.run(None, feed)):
        wanted = recorded[f"output{number}"].astype(float)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if found.shape != wanted.shape or not np.allclose(found, wanted, 0, tolerance * scale + 1e-6, equal_nan=True):
            return False
    return True


def outcome(source, recorded, out, tolerance, **flags):
    shapes = [recorded[f"input{n}"].shape for n in range(sum(name.startswith("input") for name in recorded))]
    try:
        result = nnconvert.export(source, out, input_shapes=shapes, force=True, **flags)
        assert result.opset == flags.get("opset", result.opset)
        return "right" if is_right(out, recorded, tolerance) else "WRONG"
    except nnconvert.NnconvertError as error:
        return f"refused: {error.args[0][:250]!r}"
    except Exception as error:
        return f"TRACEBACK: {error!r:.250}"


def code_flags(case, folder):
    if "model" in case:
        module, name = case["model"].split(":")
        return {"model": f"{folder / module}.py:{name}", "args": case.get("args", {})}
    return {"code": folder / case["code"]} if "code" in case else {"trust_code": case.get("trust_code", False)}


def main(folder, text="", *variants):
    counts = {variant: Counter() for variant in variants or ("11", "13")}
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "model.onnx")
        for record in sorted(path for path in Path(folder).glob("*/*/io.npz") if re.search(text, str(path))):
            case, recorded = json.loads(record.with_name("case.json").read_text()), dict(np.load(record))
            export = partial(outcome, record.parent / case["file"], recorded, out, **code_flags(case, record.parent))
            results = {name: export(TOLERANCES.get(name, 1e-3), **VARIANTS[name]) for name in counts}
            if "right" not in results.values() and export(1e-3) != "right":
                continue
            for variant, result in results.items():
                counts[variant][result.partition(":")[0]] += 1
                if result != "right":
                    print(variant, f"{record.parent.parent.name}/{record.parent.name}", result, flush=True)
    for variant, count in counts.items():
        print(variant, dict(count))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
