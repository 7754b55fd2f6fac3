"""Writes fixtures/bigdl-layers/ with BigDL itself: protobufs from 2.4.0, and Java streams from 0.13.0.

    python -m tests.generators.bigdl_layers JAVA_8 CLASS_PATH_2_4 CLASS_PATH_0_13

Each class path holds the jars of pyspark 2.4.6, which bring Scala, and those of the wheels bigdl-dllib 2.4.0 and
bigdl-core, or of bigdl 0.13.0.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support.cases import FIXTURES

MODELS = Path(__file__).with_suffix(".scala")
NOT_EXPORTED = ("recurrent-java", "recurrent-v2-4", "two-items-v2-4")


def run_bigdl(java, class_path, program, scratch):
    (scratch / "Fixtures.scala").write_text(program)
    command = [java, "-Dbigdl.localMode=true", "-cp", f"{scratch}{os.pathsep}{class_path}"]
    subprocess.run(
        [*command, "scala.tools.nsc.Main", "-usejavacp", "-d", scratch, scratch / "Fixtures.scala"], check=True
    )
    subprocess.run([*command, "Fixtures", scratch], check=True)


def write_case(model, folder, release):
    record = json.loads(model.with_name("record.json").read_bytes())
    arrays = {side: [np.float32(values).reshape(shape) for shape, values in record[side]] for side in record}
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(model, folder / "model.bigdl")
    np.savez(folder / "io.npz", **{f"{side}{i}": x for side in ("input", "output") for i, x in enumerate(arrays[side])})
    weights = {
        str(index): {"dtype": "float32", "shape": x.shape, "sha256": hashlib.sha256(x).hexdigest()}
        for index, x in enumerate(arrays["weights"])
    }
    facts = {
        "file": "model.bigdl",
        "written_by": f"BigDL {release}",
        "named": False,
        "weights": weights,
        "io": "io.npz",
    }
    if folder.name in NOT_EXPORTED:
        facts["may_refuse"] = True
    (folder / "case.json").write_text(json.dumps(facts) + "\n")


def main(java, new_class_path, old_class_path):
    program = MODELS.read_text()
    for release, class_path, text, file, suffix in (
        ("2.4.0", new_class_path, program, "model.bigdl", "v2-4"),
        ("0.13.0", old_class_path, program.replace(".dllib", ""), "model.java", "java"),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            run_bigdl(java, class_path, text, Path(scratch))
            for model in Path(scratch).glob(f"*/{file}"):
                write_case(model, FIXTURES / "bigdl-layers" / f"{model.parent.name}-{suffix}", release)


if __name__ == "__main__":
    main(*sys.argv[1:])
