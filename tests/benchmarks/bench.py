"""Times nnconvert beside what a user would run instead: whole processes, in turns, on a warm page cache.

    python -m tests.benchmarks.bench [JOB ...] [--runs 5]

Needs Linux, an idle machine and 10 GB under --data. Exits 1 if a job misses its target.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks import bench_scripts as scripts

NNCONVERT = str(Path(sys.executable).with_name("nnconvert"))


class Race(NamedTuple):
    arguments: str
    peers: list[str]  # Python scripts; the fastest counts
    speedup: float
    megabytes: float = float("inf")


ONNX = "export vgg16.pth --onnx -o out/m.onnx --input-shape 1,3,224,224"
SAFETENSORS = "export big.pth --safetensors -o out/m.safetensors"
RACES = {
    "inspect": Race("inspect big.pth", [scripts.LIST.format("big.pth")], 15, 60),
    "inspect-many": Race("inspect many.pth --params", [scripts.LIST.format("many.pth")], 8, 150),
    "shapes": Race("shapes --kernel 3 --stride 2 --input 224,224", [scripts.SHAPES], 15, 40),
    "safetensors": Race(SAFETENSORS, [scripts.CONVERT.format("")], 4.5, 100),
    "bf16": Race(f"{SAFETENSORS} --dtype bf16", [scripts.CONVERT.format(".bfloat16()")], 4, 150),
    "onnx": Race(f"{ONNX} --no-verify", [scripts.EXPORT.format(True), scripts.EXPORT.format(False)], 15, 200),
    "onnx-verified": Race(ONNX, [scripts.EXPORT.format(True)], 1.7, 2000),
    "scaling": Race("scaling big.pth", [scripts.STATISTICS], 5, 150),
    "diff": Race("diff big.pth tuned.pth", [scripts.DIFF], 4.5, 150),
    "merge": Race("merge base adapter -o out/", [scripts.MERGE], 5, 200),
    "average": Race("merge big.pth tuned.pth -o out/m.pth", [scripts.AVERAGE], 3, 150),
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    cpu_seconds: float

    def __str__(self):
        return f"{self.seconds:.3f} s, {self.megabytes:.0f} MB"


def ours(arguments):
    return [NNCONVERT, *arguments.split()]


def python(script):
    return [sys.executable, "-c", script]


def once(command):
    for stale in Path("out").iterdir():
        stale.unlink()
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if os.waitstatus_to_exitcode(status) != (1 if command[1] == "diff" else 0):
        sys.exit(f"failed: {command}")
    return Cost(seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def costs(commands, runs):
    """The median time and the highest peak of each command, after one run to warm up."""
    turns = [[once(command) for command in commands] for _ in range(runs + 1)][1:]
    return [
        Cost(
            statistics.median(c.seconds for c in own),
            max(c.megabytes for c in own),
            statistics.median(c.cpu_seconds for c in own),
        )
        for own in zip(*turns, strict=True)
    ]


def race(job, runs):
    own, *peers = costs([ours(job.arguments), *map(python, job.peers)], runs)
    speedup = min(peers).seconds / own.seconds
    met = speedup >= job.speedup and own.megabytes <= job.megabytes
    return met, f"{own}; torch {min(peers)}; {speedup:.1f}x (target {job.speedup}x, {job.megabytes} MB)"


def start_up(runs):
    own, empty = costs([ours("inspect big.pth"), python(scripts.EMPTY_TYPER)], runs * 30)
    return (
        own.seconds <= 1.5 * empty.seconds,
        f"{own}; empty typer {empty}; {own.seconds / empty.seconds:.2f}x (most 1.5x)",
    )


def against_cp(runs):
    own, copy, start = costs(
        [ours(SAFETENSORS), ["cp", "--reflink=never", "big.pth", "out/m"], ours("inspect big.pth")], runs * 2
    )
    ratio = own.seconds / (copy.seconds + start.seconds)
    return ratio <= 1.25, f"{own}; cp {copy}; start-up {start}; {ratio:.2f}x (most 1.25x)"


def growth(runs):
    """Ten times the tensors, the layers and the bytes. Start-up is left in, so linear growth stays below 10."""
    pairs = {
        "tensors": ("export {}.pth -o out/m.safetensors", "10000-tensors", "100000-tensors"),
        "layers": ("export {}.pth -o out/m.onnx --no-verify", "300-layers", "3000-layers"),
        "bytes": ("export {}.pth -o out/m.safetensors", "512-mib", "5120-mib"),
    }
    found = {
        what: costs([ours(line.format(name)) for name in names], min(runs, 3)) for what, (line, *names) in pairs.items()
    }
    is_linear = all(large.seconds <= 11 * small.seconds for small, large in found.values())
    is_flat = found["bytes"][1].megabytes <= 1.1 * found["bytes"][0].megabytes
    return is_linear and is_flat, "".join(
        f"\n    {what}: {small}, then {large}" for what, (small, large) in found.items()
    )


def exported_speed(runs):
    subprocess.run(python(scripts.EXPORT.format(True).replace("out/m", "out/theirs")), check=True, capture_output=True)
    subprocess.run(ours(f"{ONNX} --no-verify --force"), check=True, capture_output=True)
    own, theirs = json.loads(
        subprocess.check_output(python(scripts.INFERENCE.format(shape=(1, 3, 224, 224), runs=runs * 6)))
    )
    return (
        own <= 1.05 * theirs,
        f"{own * 1000:.0f} ms; torch's export {theirs * 1000:.0f} ms; {own / theirs:.3f}x (most 1.05x)",
    )


def keras_export(runs):
    """Against Keras's own exporter on torch, and on TensorFlow if TENSORFLOW_PYTHON names a Python that has it."""
    if not Path("resnet50.keras").exists():
        subprocess.run(python(scripts.MAKE_KERAS_INPUT), check=True)
    pythons = {"torch": sys.executable, "tensorflow": os.environ.get("TENSORFLOW_PYTHON")}
    peers = {name: [path, "-c", scripts.KERAS_EXPORT.format(name)] for name, path in pythons.items() if path}
    line = ours("export resnet50.keras --onnx -o out/m.onnx --no-verify")
    own, *others = costs([line, *peers.values()], runs)
    met, figures = own.megabytes <= 200, f"{own}, {own.cpu_seconds:.2f} CPU s (most 200 MB)"
    for (name, command), cost in zip(peers.items(), others, strict=True):
        once(command)
        subprocess.run(line, check=True, capture_output=True)
        inference = python(scripts.INFERENCE.format(shape=(1, 224, 224, 3), runs=max(runs * 6, 20)))
        run, their_run = json.loads(subprocess.check_output(inference))
        met &= cost.seconds >= 15 * own.seconds and run <= 1.1 * their_run
        figures += (
            f"\n    Keras on {name}: {cost}, {cost.cpu_seconds:.1f} CPU s; {cost.seconds / own.seconds:.1f}x, "
            f"by CPU time {cost.cpu_seconds / own.cpu_seconds:.1f}x (target 15x); ours runs in {run * 1000:.0f} ms, "
            f"{run / their_run:.2f}x of its time (most 1.1x)"
        )
    return met, figures


def profile_sum(runs):
    line = "profile resnet18.pth --model torchvision.models:resnet18 --backward --device cpu --json"
    report = json.loads(subprocess.check_output(ours(line), stderr=subprocess.DEVNULL))
    shares = [sum(layer[side] for layer in report["layers"]) / report[side] for side in ("forward_ms", "backward_ms")]
    return all(0.75 <= share <= 1.25 for share in shares), "layers add up to {:.0%} forward, {:.0%} backward".format(
        *shares
    )


JOBS = {name: lambda runs, job=job: race(job, runs) for name, job in RACES.items()} | {
    "start-up": start_up,
    "against-cp": against_cp,
    "growth": growth,
    "exported-speed": exported_speed,
    "keras": keras_export,
    "profile-sum": profile_sum,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "nnconvert-benchmark"))
    options = parser.parse_args()
    (options.data / "out").mkdir(parents=True, exist_ok=True)
    os.chdir(options.data)
    if options.jobs != ["keras"] and not Path("complete").exists():
        subprocess.run(python(scripts.MAKE_INPUTS), check=True)
        os.sync()
        Path("complete").touch()
    missed = []
    for name in options.jobs or JOBS:
        met, figures = JOBS[name](options.runs)
        print(f"{name}{'' if met else ' MISSED'}: {figures}", flush=True)
        missed += [] if met else [name]
    print(f"missed: {', '.join(missed) or 'none'}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
