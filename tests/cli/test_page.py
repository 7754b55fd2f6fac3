import base64
import html
import io
import json
import math
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from nnconvert import inspect
from nnconvert._errors import OutputError
from tests.support.cases import cases

HOSTILE = [
    "<script>window['attacked']=1</script>",
    "\"><img src=x onerror=window['attacked']=1>",
    "</title></style><b id=attacked>{{ 7*7 }}\x1b\u202e",
]
# Runs `steps` on the page from a frame around it, so that the page is the very file that a user gets.
HARNESS = """<script>function report(view) {
  const page = view.document, all = (selector) => [...page.querySelectorAll(selector)];
  const visible = () => all('.tensor').filter((row) => row.checkVisibility()).map((row) => row.id.slice(2));
  const type = (text) => { all('#filter')[0].value = text; all('#filter')[0].dispatchEvent(new Event('input')); };
  document.querySelector('pre').textContent = JSON.stringify((() => { STEPS })());
}</script>
<pre></pre><iframe src="page.html" width="WIDTH" height="800" onload="report(this.contentWindow)"></iframe>"""


@pytest.fixture
def page(tmp_path):
    def write(saved):
        torch.save(saved, tmp_path / "model.pth")
        inspect(tmp_path / "model.pth", html=tmp_path / "page.html", force=True)
        return (tmp_path / "page.html").read_text("utf-8")

    torch.manual_seed(0)
    return write


@pytest.fixture
def browser(tmp_path):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []

    def run(steps, width=1000):
        harness = tmp_path / "harness.html"
        harness.write_text(HARNESS.replace("WIDTH", str(width)).replace("STEPS", steps))
        command = [program, *flags, "--allow-file-access-from-files", "--dump-dom", harness.as_uri()]
        dom = subprocess.run(command, capture_output=True, check=True, timeout=120, encoding="utf-8").stdout
        return json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom)[1]))

    return run


def blocks(count):
    return {f"blocks.{i}.attention.{part}.weight": torch.randn(8, 8) for i in range(count) for part in "qk"}


def curves(text):
    """Each curve's title, and its points in percent from the top left."""
    found = re.findall(r'class="loss">\s*<h2>(.*?)</h2>.*?points="(.*?)"', text, re.DOTALL)
    return {title: [tuple(map(float, point.split(","))) for point in points.split()] for title, points in found}


def test_the_filter_and_the_links_work_in_a_browser(page, browser):
    state = blocks(30) | {"head.0.weight": torch.full((2, 2), math.nan)}
    page(state)
    steps = """const seen = [visible()];
        type('BLOCKS.12 .k'); seen.push(visible());
        type('nothing'); seen.push(visible());
        all('.findings a')[0].click(); seen.push(visible());
        type(''); seen.push(visible());
        all('#expand')[0].click(); seen.push(visible());
        all('#collapse')[0].click(); seen.push(visible());
        return seen;"""
    flagged = ["head.0.weight"]
    assert browser(steps) == [flagged, ["blocks.12.attention.k.weight"], [], flagged, flagged, list(state), []]


def test_hostile_names_stay_text_and_fit_a_phone(page, browser):
    state = {f"{name}.{name}": torch.full((2, 3, 3, 3), math.inf) for name in [*HOSTILE, "x" * 5000]}
    page({"model": state, HOSTILE[0]: "<i id=attacked>", f"{HOSTILE[1]}loss": [3, 2, 1]})
    steps = """const script = page.createElement('script');
        script.textContent = 'window.attacked = 1';
        page.body.append(script);
        return [view.attacked ?? null, all('summary b').map((name) => name.textContent),
            all('img').map((image) => image.naturalWidth),
            page.documentElement.scrollWidth <= view.innerWidth, view.getComputedStyle(page.body).maxWidth];"""
    attacked, names, pictures, fits, styled_width = browser(steps, width=380)
    assert attacked is None
    assert names[:3] == [*HOSTILE[:2], HOSTILE[2].replace("\x1b\u202e", "\\x1b\\u202e")]
    assert (pictures, fits, styled_width) == ([3, 3], True, "1120px")


def test_the_page_refers_to_nothing_outside_and_names_no_folder(page, tmp_path):
    text = page({"model": nn.Conv2d(3, 2, 3).state_dict(), "data": str(tmp_path), "epoch": 17})
    assert {link[:5] for link in re.findall(r'(?:src|href)="(.*?)"', text)} == {"data:"}
    assert tmp_path.name not in text
    assert "<dt>epoch</dt> <dd>17</dd>" in text


def test_two_thousand_tensors_fit_and_more_are_cut_but_for_findings(page):
    text = page(blocks(1000))
    assert (text.count("<path "), "left out" in text) == (2000, False)
    assert len(text.encode()) < 5_000_000
    text = page(blocks(1300) | {"z.weight": torch.tensor([math.nan])})
    assert (text.count('<div class="tensor'), 'id="t-z.weight"' in text) == (2500, True)
    assert "101 tensors are left out" in text


def test_a_histogram_shows_where_the_values_lie(page):
    text = page({"a.bias": torch.tensor([0.0] * 8 + [0.5] * 4 + [1.0] * 2 + [math.nan])})
    heights = [24 - int(top) for top in re.findall(r"V(\d+)h1", text)]
    assert {bar: height for bar, height in enumerate(heights) if height} == {0: 24, 20: 12, 40: 6}


def test_filters_are_pictures_of_the_convolution_that_takes_the_image(page):
    first = torch.zeros(2, 3, 2, 4)
    first[1, 0, 0, 3], first[1, 2, 1, 0] = 0.5, -0.5
    text = page({"body.weight": torch.randn(4, 2, 3, 3), "stem.weight": first})
    pictures = [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,(.*?)"', text)]
    wanted = np.full((2, 4, 3), 128)
    wanted[0, 3, 0], wanted[1, 0, 2] = 255, 0
    assert len(pictures) == 2
    assert np.array_equal(pictures[1], wanted)


@pytest.mark.parametrize(
    ("saved", "title"),
    [
        ({"train_losses": [3, 1.0, 0.0]}, "train_losses"),
        ({"loss": [torch.tensor(x) for x in (3.0, 1.0, 0.0)]}, "loss"),
        ({"loss_history": torch.tensor([3.0, 1.0, 0.0])}, "loss_history"),
        ({"history": {"val_loss": np.array([3.0, 1.0, 0.0]), "accuracy": [1, 2, 3]}}, "history.val_loss"),
        ({"losses": {"train": [(10, 3), (20, 1), (30, 0), (40, math.nan)]}}, "losses.train"),
        ({"val_losses": {30: 0, 10: 3, 20: 1}}, "val_losses"),
        ({"log": [{"step": 1, "loss": 3}, {"step": 2, "loss": 1}, {"lr": 1}, {"step": 3, "loss": 0}]}, "log.loss"),
    ],
)
def test_loss_histories_become_curves(page, saved, title):
    others = {"best_loss": 0.5, "loss_weights": [1, 2], "loss_fn": {"weight": torch.ones(3)}}
    text = page({"model": blocks(1), **saved, **others})
    assert curves(text) == {title: [(0, 0), (50, 66.67), (100, 100)]}


def test_sorted_names_are_put_in_numeric_order(page):
    text = page(dict(sorted(blocks(12).items())))
    assert re.findall(r"<title>blocks\.(\d+)\.attention\.q", text) == [str(block) for block in range(12)]


@pytest.mark.parametrize(
    "values", [[1.7e308, -1.7e308], [5e-324, 1e-323], [0, 0], [math.nan, 1], [1, 1 + 2e-16], [1e299, 1e-299]]
)
def test_extreme_values_leave_the_geometry_finite(page, values):
    matrix = torch.tensor([values, values], dtype=torch.float64)
    text = page({"model": {"a.weight": matrix, "b.weight": matrix[None, None].clone()}, "loss": values})
    assert not re.search(r' (d|cy|y1|points)="[^"]*(nan|inf)', text)


@pytest.mark.parametrize("case", cases("*/*lenet*") + cases("bigdl/java-*", having="weights"))
def test_old_frameworks_get_a_row_for_each_tensor(case, tmp_path):
    inspect(case.file, html=tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text("utf-8").count("<path ") == len(case.facts["weights"])


def test_a_file_without_tensors_gets_a_page_and_nothing_is_overwritten(page, tmp_path):
    assert "<dt>Tensors</dt><dd>0</dd>" in page({"epoch": 1})
    with pytest.raises(OutputError, match="--force"):
        inspect(tmp_path / "model.pth", html=tmp_path / "page.html")
    with pytest.raises(OutputError, match="input"):
        inspect(tmp_path / "model.pth", html=tmp_path / "model.pth", force=True)
