"""What a project says of its input, and what the refusal without --code says of the project."""

import subprocess
import sys
from pathlib import Path

import pytest

from nnconvert import UsageError
from nnconvert._runtime.examples import find_examples
from tests.support.projects import NET, found, saved, write


@pytest.mark.parametrize(
    ("script", "hint"),
    [
        ("other(torch.ones(9))\nx = torch.randn(batch, 3, 8, 6).cuda()\nnet(x)", [(1, 3, 8, 6)]),
        ("torch.onnx.export(net, (torch.zeros(1, 4), torch.zeros(1, 2, 5)), 'o')", [(1, 4), (1, 2, 5)]),
        ("summary(net, input_size=(3, 20, 30))", [(1, 3, 20, 30)]),
        ("SIDE = 32\nT.Compose([T.Resize(36), T.RandomCrop(SIDE, 4)])", (32, 32)),
        ("cv2.resize(image, (94, 24))", (24, 94)),
        ("p.add_argument('--img-size', default=[40, 50])", (40, 50)),
        ("IMG_H = 12\nIMG_W = 18", (12, 18)),
        ("class Config:\n    IMAGE_SIZE = (12, 18)", (12, 18)),
        ("def predict(x):\n    return net(x.view(-1, 7, 4))", [(1, 7, 4)]),
        ("def predict(data):\n    x = prepare(data)  # (batch, 1, 140)\n    return net(x)", [(1, 1, 140)]),
        ("data = datasets.FashionMNIST('.')", (28, 28)),
    ],
)
def test_the_best_hint(script, hint):
    write({"net.py": NET, "a.py": f"from net import Net\nnet = Net()\n{script}"})
    saved(NET, "Net()")
    best = found().hints[0]
    assert ([spec.shape for spec in best.inputs] or best.size) == hint


JOINED = """
class Net(nn.Module):
    def __init__(self, latent_dim, num_classes):
        super().__init__()
        self.fc = nn.Linear(latent_dim + num_classes, 2)

    def forward(self, z, labels):
        return self.fc(torch.cat([z, labels], 1))
"""


def test_stated_sizes_share_out_the_features_of_joined_inputs_and_solved_ones_do_not():
    write({"net.py": JOINED, "a.py": "from net import Net\nnet = Net(7, 3)"})
    saved(JOINED, "Net(7, 3)")
    given = found()
    assert [port.shape for port in find_examples(given.module, None, given.hints).ports] == [(1, 7), (1, 3)]
    Path("a.py").unlink()
    with pytest.raises(UsageError, match="10 features together"):
        find_examples((given := found()).module, None, given.hints)


def test_the_refusal_names_the_project_without_running_it_or_torch():
    write({"p/README.md": "", "p/nets/net.py": "open('ran', 'w')\n" + NET})
    saved(NET, "Net()", "p/runs/a/m.pth")
    program = (
        "import sys, nnconvert\ntry: nnconvert.export('p/runs/a/m.pth', 'm.onnx')\n"
        "except Exception as e: print(e, 'torch' in sys.modules)"
    )
    text = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "Its names fit nets/net.py:Net" in text
    assert "nnconvert export p/runs/a/m.pth --onnx --code p\n" in text
    assert (text.split()[-1], Path("ran").exists()) == ("False", False)
