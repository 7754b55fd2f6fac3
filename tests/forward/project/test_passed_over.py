from pathlib import Path

import pytest
import torch

from nnconvert._errors import UsageError
from tests.support.projects import found


def test_a_class_for_training_is_not_taken_where_inference_builds_one_for_a_part():
    Path("nets.py").write_text(
        "from torch import nn\n"
        "class Trained(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.body, self.critic = nn.Linear(4, 2), nn.Linear(2, 1)\n"
        "    def forward(self, x):\n"
        "        return self.critic(self.body(x))\n"
        "class Deployed(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.body = nn.Linear(4, 2)\n"
    )
    Path("train.py").write_text("from nets import Trained\nmodel = Trained()\nmodel(x).backward()\n")
    Path("demo.py").write_text("from nets import Deployed\nmodel = Deployed()\nfill(model, 'm.pth')\n")
    layers = torch.nn.ModuleDict({"body": torch.nn.Linear(4, 2), "critic": torch.nn.Linear(2, 1)})
    torch.save(layers.state_dict(), "m.pth")
    with pytest.raises(UsageError, match=r"(?s)demo.py loads only body.*--module body.*nets.py:Trained"):
        found()
    assert type(found(model="nets.py:Trained").module).__name__ == "Trained"
