"""Seeded damage for the parsers' tests: whatever a file holds, the answer is a result or one of our errors."""

import random
import shutil
from itertools import islice

from nnconvert._errors import NnconvertError
from nnconvert._formats.open import open_checkpoint

# A changed stride or sparse size can declare gigabytes, quite legally.
CHUNKS_READ = 4
BOUNDARY_BYTES = (0x00, 0x01, 0x7F, 0x80, 0xFF)


def open_and_read(path, **options):
    """Raises only if something other than one of our errors comes out."""
    try:
        checkpoint = open_checkpoint(path, all_tensors=True, **options)
        checkpoint.named_modules()
    except NnconvertError:
        return
    for tensor in checkpoint.tensors.values():
        try:
            list(islice(tensor.chunks(), CHUNKS_READ))
        except NnconvertError:
            continue


def mutate(data, rng):
    """`data` cut short, or with a few bytes changed, inserted or removed."""
    kind = rng.choice(("cut", "change", "change", "change", "boundary", "boundary", "insert", "remove"))
    if kind == "cut":
        return data[: rng.randrange(len(data))]
    changed = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(changed))
        if kind == "change":
            changed[at] = rng.randrange(256)
        elif kind == "boundary":
            width = min(rng.choice((1, 4, 8)), len(changed) - at)
            changed[at : at + width] = [rng.choice(BOUNDARY_BYTES)] * width
        elif kind == "insert":
            changed.insert(at, rng.randrange(256))
        elif len(changed) > 1:
            del changed[at]
    return bytes(changed)


def assert_survives_mutations(path, tmp_path, seed=0, rounds=100, **options):
    """Damages a copy of a file, or one file at a time of a folder. `options` go to `open_checkpoint`."""
    copy = tmp_path / "mutated" / path.name
    copy.parent.mkdir(exist_ok=True)
    if path.is_dir():
        shutil.copytree(path, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
    else:
        shutil.copyfile(path, copy)
    open_checkpoint(copy, all_tensors=True, **options)  # damage to a file that never opened would prove nothing
    files = sorted(file for file in copy.rglob("*") if file.is_file() and file.stat().st_size) or [copy]
    rng = random.Random(seed)
    for number in range(rounds):
        file = rng.choice(files)
        sound = file.read_bytes()
        file.write_bytes(mutate(sound, rng))
        try:
            open_and_read(copy, **options)
        except Exception as error:
            error.add_note(f"round {number} of seed {seed}; the damaged file is {file}")
            raise
        file.write_bytes(sound)
