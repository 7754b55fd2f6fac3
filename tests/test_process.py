"""Promises that only a whole process can show: what is imported, peak memory, signals, a full disk, pipes."""

import gzip
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.support.cases import Case

HEAVY = {"torch", "numpy", "onnx", "onnxruntime", "rich", "pydantic"}
WEIGHT_BYTES = 256 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, signals and resource limits")


def run(folder, *arguments, before="", after=""):
    """Runs the program between two scripts."""
    script = f"import sys\n{before}\nfrom nnconvert.__main__ import main\ntry:\n main()\nfinally:\n {after or 'pass'}"
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], cwd=folder, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "large.pth"
    torch.save(nn.Sequential(nn.Linear(8192, WEIGHT_BYTES // 4 // 8192, device="meta")).to_empty(device="cpu"), path)
    yield path
    path.unlink()


@pytest.fixture
def small(tmp_path):
    torch.save(nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)), tmp_path / "model.pth")
    return tmp_path


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "model.pth"],
        ["inspect", "model.pth", "--hash", "--json"],
        ["inspect", Case("torch7/nngraph-unet").file],
        ["shapes", "--kernel", "3", "--stride", "2"],
        ["shapes", "model.pth"],
    ],
)
def test_light_commands_import_nothing_heavy(small, arguments):
    done = run(small, *arguments, after="print(*sys.modules, file=sys.stderr)")
    assert done.returncode == 0
    assert "nnconvert" in done.stderr.split()
    assert not HEAVY & set(done.stderr.split())


@on_linux
@pytest.mark.parametrize(
    "flags", ["--safetensors", "--safetensors --dtype bf16", "--pth", "--npz", "--onnx --no-verify"]
)
def test_conversion_memory_is_far_below_the_size_of_one_tensor(large, tmp_path, flags):
    done = run(tmp_path, "export", large, *flags.split(), "-o", "out", after="print(open('/proc/self/status').read())")
    assert done.returncode == 0, done.stderr
    (tmp_path / "out").unlink()
    assert int(done.stdout.partition("VmHWM:")[2].split()[0]) * 1024 < WEIGHT_BYTES / 3


FULL_DISK = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
SIGNAL_AT_SECOND_SHARD = """import os
sys.addaudithook(lambda event, args: event == 'open' and 'model-00002' in str(args[0]) and os.kill(os.getpid(), {}))"""


@on_linux
@pytest.mark.parametrize(
    ("trouble", "code"),
    [(FULL_DISK, 2), *((SIGNAL_AT_SECOND_SHARD.format(int(s)), 130) for s in (signal.SIGINT, signal.SIGTERM))],
    ids=["full disk", "Ctrl-C", "kill"],
)
def test_trouble_while_writing_shards_leaves_the_earlier_output(small, trouble, code):
    export = ["export", "model.pth", "--safetensors", "-o", "out", "--max-shard-size", "10kB", "--force"]
    assert run(small, *export, "--dtype", "f16").returncode == 0
    earlier = {path: path.read_bytes() for path in (small / "out").iterdir()}
    done = run(small, *export, before=trouble)
    assert done.returncode == code
    assert "Traceback" not in done.stderr
    assert {path: path.read_bytes() for path in (small / "out").iterdir()} == earlier


@on_linux
@pytest.mark.parametrize(("inherited", "code"), [("SIG_DFL", 130), ("SIG_IGN", 0)], ids=["closed terminal", "nohup"])
def test_a_hang_up_leaves_nothing_half_written(small, inherited, code):
    trouble = f"import signal; signal.signal(signal.SIGHUP, signal.{inherited})\n"
    trouble += SIGNAL_AT_SECOND_SHARD.format(int(signal.SIGHUP))
    done = run(small, "export", "model.pth", "--safetensors", "-o", "out", "--max-shard-size", "10kB", before=trouble)
    assert (done.returncode, (small / "out").exists()) == (code, code == 0)


def test_a_reader_that_leaves_early_is_no_error(tmp_path):
    torch.save({f"layer{n}.weight": torch.ones(1) for n in range(4000)}, tmp_path / "model.pth")
    command = [sys.executable, "-m", "nnconvert", "inspect", "model.pth", "--params"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@on_linux
def test_a_result_that_cannot_be_printed_is_an_error(small):
    done = run(small, "inspect", "model.pth", before="sys.stdout = open('/dev/full', 'w')")
    assert (done.returncode, done.stderr) == (2, "error: cannot print the result: No space left on device.\n")


@on_linux
@pytest.mark.parametrize("descriptor", [1, 2])
def test_a_closed_stream_is_no_error(small, descriptor):
    command = [sys.executable, "-m", "nnconvert", "export", "model.pth", "--safetensors", "--force"]
    assert subprocess.run(command, cwd=small, preexec_fn=lambda: os.close(descriptor)).returncode == 0


@on_linux
def test_a_piped_input_is_called_a_pipe(small):
    command = [sys.executable, "-m", "nnconvert", "run", "model.pth", "/dev/stdin"]
    done = subprocess.run(command, cwd=small, input="1 2", capture_output=True, text=True)
    assert (done.returncode, "is a pipe" in done.stderr) == (2, True)


def test_an_unpacked_copy_is_removed_at_the_exit(small, monkeypatch):
    (small / "model.pth.gz").write_bytes(gzip.compress((small / "model.pth").read_bytes()))
    (small / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(small / "temporary"))
    done = run(small, "inspect", "model.pth.gz", after="import os; print(len(os.listdir('temporary')), end=' there')")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "1 there")
    assert not list((small / "temporary").iterdir())


def test_a_file_that_the_users_code_left_open_is_flushed(small):
    (small / "net.py").write_text(
        "import sys, torch\n"
        "def make():\n"
        "    sys.log = open('log.txt', 'w')\n"
        "    sys.log.write('built')\n"
        "    return torch.load('model.pth', weights_only=False)\n"
    )
    done = run(small, "shapes", "model.pth", "--model", "net.py:make", "--input-shape", "1,3,8,8")
    assert done.returncode == 0, done.stderr
    assert (small / "log.txt").read_text() == "built"


def test_a_program_that_runs_the_module_keeps_its_own_exit_code():
    script = "import runpy, sys\ntry: runpy.run_module('nnconvert', run_name='__main__')\nfinally: sys.exit(7)"
    assert subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True).returncode == 7
