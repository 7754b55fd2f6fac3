"""Where --code takes arguments from, and in what order."""

import argparse
import json
import random

import pytest

from tests.support.projects import NET, assert_computes, found, saved, write

CONFIGURED = """
class Net(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.slope = cfg.model.slope
        self.first = nn.Linear(4, cfg.model.width)
        self.last = nn.Linear(cfg["model"]["width"], 2)

    def forward(self, x):
        return self.last(F.leaky_relu(self.first(x), self.slope))
"""
PARSER = "import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\n"


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": "from net import Net as N\nS = 0.25\nS *= 2\nmodel = N(6, S)\nS = 9"},
        {"a.py": "import net\ndef main():\n    kw = dict(slope=0.5)\n    kw['width'] = 6\n    m = net.Net(**kw)"},
        {"a.py": "from net import *\ndef go(s):\n    Net(slope=s).fit()\nif __name__ == '__main__':\n    go(0.5)"},
        {
            "a.py": f"from net import Net\n{PARSER}p.add_argument('-s', default='0.5', type=float)\n"
            "Net(6, p.parse_args().s)"
        },
        {
            "a.py": "from net import Net\nclass T:\n    def __init__(self):\n        self.s = 0.5\n"
            "        Net(6, self.s)"
        },
        {"a.py": "from net import Net\nM = {'a': Net}\nimport sys\nmodel = M[sys.argv[1]](slope=0.5)"},
        {"a.py": "from net import Net\ndef small(**kw):\n    return Net(6, **kw)\nmodel = small(slope=0.5)"},
        {"a.py": "from net import Net\nfrom functools import partial\nmake = partial(Net, slope=0.5)"},
        {"a.py": "from net import Net\nNet(6, 0.3)", "b.py": "from net import Net\nNet(6, 0.5).load('m.pth')"},
        {
            "x/a.py": "import sys\nsys.path.append('../y')\nfrom k import S\nfrom net import Net\nNet(6, S)",
            "y/k.py": "S=.5",
        },
        {"a.py": "from net import Net\nprint 'old'\ntry:\n    pass\nexcept IOError, e:\n    pass\nNet(13 / 2, 0.5)"},
        {"a.py": "from net import Net\ndef f(c):\n    Net(c.w, c.leak).go()", "c.yaml": "m:\n  w: 6\n  leak: 5e-1"},
        {"c/a.json": '{"width": 6, "slope": 0.5}', "c/b.json": '{"width": 9, "slope": 0.7}'},
        {"c.toml": "[model]\nwidth = 6\nslope = 0.5"},
        {"c.py": "model = dict(type='Wrap', net=dict(type='Net', width=6, slope=0.5))"},
        {
            "a.py": f"from net import Net\n{PARSER}p.add_argument('--slope', default=0.2)\n"
            "Net(6, p.parse_args().slope)",
            "README.md": "    python a.py --slope 0.5 --weights m.pth",
        },
    ],
    ids=lambda files: list(files.values())[-1][-24:],
)
def test_a_value_that_no_shape_shows_comes_from_the_project(files):
    write({"net.py": NET, **files})
    model = saved(NET, "Net(6, 0.5)")
    assert_computes(found(), model)


@pytest.mark.parametrize(
    "beside",
    [
        {"hparams": {"slope": 0.5}},
        {"args": argparse.Namespace(leak=0.5, slope=0.9)},
        {"config": json.dumps({"model": {"slope": 0.5, "width": 6}})},
    ],
)
def test_stored_values_beat_the_parsers_defaults(beside):
    script = f"from net import Net\n{PARSER}p.add_argument('--leak', default=0.2)\nNet(6, p.parse_args().leak)"
    write({"net.py": NET, "a.py": script})
    model = saved(NET, "Net(6, 0.5)", **beside)
    given = found()
    assert_computes(given, model)
    assert (given.origin.args, given.origin.sources["slope"]) == ({"width": 6, "slope": 0.5}, "the checkpoint")


def test_a_stored_option_that_the_training_script_never_passes_is_not_taken():
    write({"net.py": NET, "train.py": "from net import Net\ntorch.save(Net(6).state_dict(), 'last.pth')"})
    model = saved(NET, "Net(6)", args=argparse.Namespace(slope=0.9, epochs=3))
    assert_computes(found(), model)


@pytest.mark.parametrize(
    ("files", "beside"),
    [
        ({}, {"cfg": {"model": {"width": 6, "slope": 0.5}, "seed": 1}}),
        ({"a.yaml": "w: 6\nmodel:\n  width: ${w}\n  slope: 0.5", "b.yaml": "model:\n  width: 7\n  slope: 0.2"}, {}),
        (
            {
                "config.py": "from yacs.config import CfgNode as CN\n_C = CN()\ncfg = _C\n_C.model = CN()\n"
                "_C.model.width = 9\n_C.model.slope = 0.5",
                "a.py": "from config import cfg\nfrom net import Net\nNet(cfg)",
            },
            {},
        ),
    ],
    ids=["stored", "yaml", "yacs"],
)
def test_an_object_of_settings_is_supplied(files, beside):
    write({"net.py": CONFIGURED, **files})
    model = saved(NET, "Net(6, 0.5)", **beside)
    assert_computes(found(), model)


def test_a_dataclass_keeps_its_defaults_and_gets_the_stored_values():
    config = (
        "from dataclasses import dataclass\n@dataclass\nclass Config:\n    width: int = 9\n    slope: float = 0.5\n"
    )
    net = NET.replace("width=8, slope=0.1):", "config: Config):\n        width, slope = config.width, config.slope")
    write({"net.py": config + net})
    model = saved(NET, "Net(6, 0.5)", model_args={"width": 6})
    assert_computes(found(), model)


def test_typed_arguments_override_their_part():
    write({"net.py": NET, "a.py": "from net import Net\nNet(9, 0.3)"})
    model = saved(NET, "Net(6, 0.5)")
    given = found(args='{"slope": 0.5}')
    assert_computes(given, model)
    assert given.origin.sources == {"width": "the tensors", "slope": "--args"}


def test_the_notes_name_only_the_defaults_that_the_weights_cannot_confirm():
    write({"net.py": NET})
    saved(NET, "Net()")
    assert "cannot confirm these defaults: slope=0.1. " in "\n".join(found().notes)


SIZED = """
class Net(nn.Module):
    def __init__(self, channels, classes, widths=(8, 8), blocks=[1, 1], grow=1.0, side=8, bias=True, norm="none"):
        super().__init__()
        stages = []
        for width, count in zip(widths, blocks):
            for _ in range(count):
                stages.append(nn.Conv2d(channels, int(width * grow), 3, padding=1, bias=bias))
                channels = int(width * grow)
        self.stages = nn.Sequential(*stages)
        self.norm = {"none": nn.Identity, "batch": nn.BatchNorm2d}[norm](channels)
        self.last = nn.Linear(channels * (side // 2) ** 2, classes)

    def forward(self, x):
        return self.last(F.max_pool2d(self.norm(self.stages(x)), 2).flatten(1))
"""


@pytest.mark.parametrize("seed", range(6))
def test_sizes_counts_and_switches_are_solved_from_the_tensors(seed):
    draw = random.Random(seed)
    channels, side = draw.randint(1, 5), draw.choice([4, 8, 12])
    args = f"({draw.randint(3, 20)}, {draw.randint(3, 20)}), [{draw.randint(1, 3)}, {draw.randint(1, 3)}], 1.0, {side}"
    write({"net.py": SIZED})
    model = saved(
        SIZED, f"Net({channels}, {draw.randint(2, 40)}, {args}, {seed % 2 == 0}, {draw.choice(['none', 'batch'])!r})"
    )
    assert_computes(found(), model, (2, channels, side, side))


@pytest.mark.parametrize("text", ['{"width": 8, "slope": 0.3,}', '{"width": "8", "slope": "0.3"}'])
def test_a_config_that_could_not_be_used_is_named_beside_the_defaults(text):
    write({"net.py": NET, "config.json": text})
    saved(NET, "Net(8, 0.3)")
    assert "config.json may set them" in " ".join(found().notes)
