import errno
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nnconvert._errors import OutputError, OutputWarning
from nnconvert._formats.write.output import staged_file, staged_folder

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs file modes")
SHARDS = ("--safetensors", "-o", "out", "--max-shard-size", "16")


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("failure", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), OutputError)]
)
def test_a_failed_write_leaves_no_trace(tmp_path, failure, seen):
    with pytest.raises(seen), staged_file(tmp_path / "new" / "folder" / "out", force=False) as path:
        path.write_text("half")
        raise failure
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing_rename", range(7))
def test_an_interrupted_commit_puts_the_earlier_files_back(tmp_path, monkeypatch, failing_rename):
    earlier = {"a": "old a", "b": "old b", "stale": "old"}
    for name, text in earlier.items():
        (tmp_path / name).write_text(text)
    replace, calls = Path.replace, iter(range(100))

    def interrupted_once(source, target):
        if next(calls) == failing_rename:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted_once)
    with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path, force=True) as stage:
        stage.path("stale")
        for name in "abc":
            stage.path(name).write_text("new")
    assert contents(tmp_path) == earlier


def test_an_existing_file_needs_force_and_an_input_is_never_replaced(tmp_path):
    model, link = tmp_path / "model", tmp_path / "link"
    model.write_text("model")
    link.symlink_to(model)
    with pytest.raises(OutputError, match="--force"), staged_file(model, force=False):
        pass
    with pytest.raises(OutputError, match="never replaced"), staged_file(model, force=True, inputs=[link]):
        pass
    with staged_file(model, force=True) as path:
        path.write_text("new")
    assert contents(tmp_path) == {"model": "new", "link": "new"}


def save_weights(path, value, count=2):
    Path(path).parent.mkdir(exist_ok=True)
    save_file({f"fc{n}.weight": np.full((2, 2), value, "float32") for n in range(count)}, path)


def values_in(folder):
    return {path.name: {t.max() for t in load_file(path).values()} for path in Path(folder).glob("*.safetensors")}


def no_links(*_):
    raise OSError(errno.EPERM, "no links here")


@pytest.mark.parametrize("names", ["b", "abc"])
@pytest.mark.parametrize("moment", ["while writing", "at the last instant", "with no links"])
def test_a_file_that_appears_meanwhile_is_not_replaced_without_force(tmp_path, monkeypatch, names, moment):
    link = no_links if moment == "with no links" else Path.hardlink_to

    def overtaken(target, new):
        if target.name == "b":
            target.write_text("theirs")
        link(target, new)

    monkeypatch.setattr(Path, "hardlink_to", overtaken)
    with pytest.raises(OutputError, match="--force"), staged_folder(tmp_path, force=False) as stage:
        for name in names:
            stage.path(name).write_text("ours")
        if moment == "while writing":
            (tmp_path / "b").write_text("theirs")
    assert contents(tmp_path) == {"b": "theirs"}


def test_a_folder_that_appears_meanwhile_is_not_removed_even_with_force(tmp_path):
    with pytest.raises(OutputError, match="is a folder"), staged_folder(tmp_path, force=True) as stage:
        for name in "ab":
            stage.path(name).write_text("ours")
        (tmp_path / "b").mkdir()
    assert list(tmp_path.iterdir()) == [tmp_path / "b"]


def test_only_our_own_untouched_files_of_a_series_are_removed(tmp_path):
    def write(names):
        with staged_folder(tmp_path, force=True) as stage:
            for name in names:
                stage.path(name).write_text("ours")
            return stage.replace_series(re.compile(r"\d"))

    write("0123")
    (tmp_path / "2").write_text("mine")
    (tmp_path / "3").rename(tmp_path / "4")
    shutil.copy2(tmp_path / "1", tmp_path / "5")
    (tmp_path / "6").write_text("mine")
    assert write("0") == list("2456")
    assert sorted(contents(tmp_path)) == list("02456")


def test_run_keeps_a_file_that_is_only_named_like_its_results(cli):
    Path("spec.json").write_text('{"class": "torch.nn.Linear", "args": [2, 2]}')
    assert cli("build", "spec.json", "-o", "model.pth").code == 0
    np.save("rows.npy", np.ones((1, 2), "float32"))
    Path("out").mkdir()
    Path("out/000001-labels.npy").write_text("mine")
    code, _, err = cli("run", "model.pth", "rows.npy", "-o", "out/", "--force")
    assert (code, Path("out/000001-labels.npy").read_text()) == (0, "mine")
    assert "000001-labels.npy, not from this run" in err


def test_earlier_files_outlive_a_kill_between_two_renames_and_the_next_run_says_where(cli):
    save_weights("old.safetensors", 1)
    save_weights("new.safetensors", 2)
    assert cli("export", "old.safetensors", *SHARDS).code == 0
    earlier = values_in("out")
    kill_at("a.parent.name == 'new'", "'out', to='safetensors', max_shard_size=16")
    code, _, err = cli("export", "new.safetensors", *SHARDS, "--force")
    assert code == 0
    assert values_in(re.search(r"move all in (\S+) to out", err)[1]) == earlier


def kill_at(move, arguments):
    """Replaces the weights in `out`, and dies after the first rename for which the expression `move` holds."""
    script = (
        "import os, pathlib, nnconvert; move = pathlib.Path.replace\n"
        f"pathlib.Path.replace = lambda a, b: (move(a, b), {move} and os._exit(9))\n"
        f"nnconvert.export('new.safetensors', {arguments}, force=True)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9


@pytest.mark.parametrize(
    ("move", "arguments", "new"),
    [
        ("a.parent.name == 'new'", "'out/model.safetensors'", ["model.safetensors"]),
        ("a.parent.name == 'new'", "'out', to='safetensors', max_shard_size=16", ["model-00001-of-00003.safetensors"]),
        ("b.parent.name == 'old'", "'out', to='safetensors', max_shard_size=16", []),
    ],
)
def test_a_reader_gives_advice_that_brings_back_just_the_earlier_files(cli, move, arguments, new):
    for name, value in ("old", 1), ("new", 2):
        save_file({key: np.full(4, value, "float32") for key in "abc"}, f"{name}.safetensors")
    assert cli("export", "old.safetensors", *SHARDS).code == 0
    earlier = {path: path.read_bytes() for path in Path("out").iterdir()}
    kill_at(move, arguments)

    _, out, err = cli("inspect", "out")
    assert "Download" not in out + err
    to_delete, old = re.search(r"delete (.*)any later output there\. Then move all in (\S+) to out", out + err).groups()
    assert re.findall(r"model[^,]+", to_delete) == new
    for name in new:
        Path("out", name).unlink()
    for path in Path(old).iterdir():
        path.rename(Path("out", path.name))
    shutil.rmtree(Path(old).parent)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == earlier
    assert "stopped" not in "".join(cli("inspect", "out")[1:])


def test_earlier_files_outlive_a_failure_to_put_them_back(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("old")
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda a, b: no_links() if b.parent == tmp_path else replace(a, b))
    with pytest.raises(OutputError, match="earlier files back"), staged_folder(tmp_path, force=True) as stage:
        for name in "ab":
            stage.path(name).write_text("new")
    assert [contents(folder) for folder in tmp_path.glob("*/old")] == [{"a": "old"}]
    with pytest.warns(OutputWarning, match="earlier files back"), staged_folder(tmp_path, force=False):
        pass


@pytest.mark.parametrize("command", ["export", "copy"])
@pytest.mark.parametrize("was_sharded", [False, True])
def test_no_earlier_weights_stay_beside_new_ones(cli, command, was_sharded):
    save_weights("old.safetensors", 1)
    save_weights("new.safetensors", 2)
    single = ("-o", "out/model.safetensors")
    old, new = (SHARDS, single) if was_sharded else (single, SHARDS)
    assert cli("export", "old.safetensors", *new).code == 0
    Path("out").rename("target")
    assert cli("export", "old.safetensors", *old).code == 0
    line = [command, "new.safetensors", *(new if command == "export" else ("target", "-o", "out"))]
    assert "--force" in cli(*line).err
    assert cli(*line, "--force").code == 0
    assert values_in("out") == {name: {2} for name in values_in("target")}
    assert Path("out/model.safetensors.index.json").exists() != was_sharded


@pytest.mark.parametrize("flags", [SHARDS, ("-o", "out/model.safetensors")])
def test_shards_that_others_wrote_are_refused_not_removed(cli, flags):
    save_weights("new.safetensors", 2)
    save_weights("out/model-00001-of-00003.safetensors", 1)
    Path("out/model.safetensors.index.json").write_text("{}")
    code, _, err = cli("export", "new.safetensors", *flags, "--force")
    assert code == 2 and "move or delete" in err
    assert values_in("out") == {"model-00001-of-00003.safetensors": {1}}


def test_shards_can_be_joined_in_their_own_folder(cli):
    save_weights("old.safetensors", 1)
    assert cli("export", "old.safetensors", *SHARDS).code == 0
    assert cli("export", "out", "-o", "out/model.safetensors").code == 0
    assert len(values_in("out")) == 2 + 1


@posix_only
def test_a_new_output_follows_the_umask_and_a_replaced_one_keeps_its_permissions(cli):
    def modes():
        return {path.stat().st_mode & 0o777 for path in Path("out").iterdir()}

    save_weights("in.safetensors", 1)
    umask = os.umask(0o027)
    try:
        assert cli("export", "in.safetensors", "-o", "out/model.safetensors").code == 0
    finally:
        os.umask(umask)
    assert modes() == {0o640}
    Path("out/model.safetensors").chmod(0o600)
    for flags in (("-o", "out/model.safetensors"), SHARDS):
        assert cli("export", "in.safetensors", *flags, "--force").code == 0
        assert modes() == {0o600}


def test_the_saved_map_and_the_copy_cannot_be_one_file(cli):
    for name in ("a", "b", "out"):
        save_weights(f"{name}.safetensors", ord(name[0]))
    before = values_in(".")
    flags = ["--save-map", "out.safetensors", "-o", "./out.safetensors", "--force"]
    assert cli("copy", "a.safetensors", "b.safetensors", *flags).code == 2
    assert values_in(".") == before


@pytest.mark.parametrize(
    ("name", "is_safe"),
    [
        *((name, False) for name in ("../up", "a/../../up", "/root", "..\\up", "\\root", "C:/root", "//host/share/x")),
        *((name, True) for name in ("dense/kernel:0", "b:0", "a..b", "..")),
    ],
)
def test_npz_members_stay_inside_the_folder_that_they_are_unpacked_in(cli, name, is_safe):
    save_file({name: np.ones(2, "float32")}, "in.safetensors")
    assert cli("export", "in.safetensors", "-o", "out.npz").code == (0 if is_safe else 2)
    assert np.load("out.npz").files == [name] if is_safe else not Path("out.npz").exists()


def test_a_file_that_transformers_prefers_to_the_new_one_is_named(cli):
    save_weights("out/model.safetensors", 1)
    save_weights("new.safetensors", 2)
    code, _, err = cli("export", "new.safetensors", "-o", "out/pytorch_model.bin")
    assert code == 0 and "model.safetensors in place of the new" in err
