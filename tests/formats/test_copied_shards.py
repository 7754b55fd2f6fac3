import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def test_shards_that_were_copied_without_their_times_are_named_and_kept(cli):
    save_file({name: np.ones(4, "float32") for name in "ab"}, "in.safetensors")
    assert cli("export", "in.safetensors", "--safetensors", "-o", "ours/", "--max-shard-size", "16").code == 0
    shutil.copytree("ours", "copy", copy_function=shutil.copy)
    before = sorted(Path("copy").iterdir())
    code, _, err = cli("export", "in.safetensors", "-o", "copy/model.safetensors", "--force")
    assert (code, "model-00001-of-00002.safetensors" in err) == (2, True)
    assert sorted(Path("copy").iterdir()) == before
