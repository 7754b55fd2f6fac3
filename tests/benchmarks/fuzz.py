"""Coverage-guided fuzzing of the readers. Any exception but ours, a hang or 2 GB of memory stops it with a finding.

    pip install atheris
    python -m tests.benchmarks.fuzz SECONDS SEED_FILE...

A finding is saved in the current folder as crash-*, timeout-* or oom-*.
"""

import re
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages

import atheris

LONGEST_INPUT = 1 << 16


def without_crcs(data):
    """A zip's CRCs would turn most changes away before they reach a parser, and a CRC of 0 is not checked."""
    return re.sub(rb"(PK\x01\x02.{12}).{4}", lambda found: found[1] + bytes(4), data, flags=re.DOTALL)


def main(seconds, *seeds):
    with atheris.instrument_imports(include=["nnconvert"], enable_loader_override=False):
        formats = import_module("nnconvert._formats")
        for module in walk_packages(formats.__path__, f"{formats.__name__}."):
            import_module(module.name)
        from tests.support.mutations import open_and_read

    with tempfile.TemporaryDirectory() as scratch:
        inputs, file = Path(scratch, "inputs"), Path(scratch, "model")
        inputs.mkdir()
        for number, seed in enumerate(seeds):
            (inputs / str(number)).write_bytes(without_crcs(Path(seed).read_bytes()))

        def attempt(data):
            file.write_bytes(data)
            open_and_read(file)

        limits = [f"-max_total_time={seconds}", f"-max_len={LONGEST_INPUT}", "-timeout=10", "-rss_limit_mb=2048"]
        atheris.Setup([sys.argv[0], str(inputs), *limits], attempt)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
