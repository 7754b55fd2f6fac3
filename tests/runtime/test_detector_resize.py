import random

import numpy as np
import onnx_ir
import pytest
import torch
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from nnconvert._runtime.session import Session
from nnconvert._runtime.torch_export import traced


class Resize(GeneralizedRCNNTransform):
    def forward(self, image):
        return self.resize(image)[0]


@pytest.mark.filterwarnings("ignore")
def test_a_trace_resizes_to_the_size_that_torchvision_does(tmp_path):
    model = Resize(320, 640, [0], [1]).eval()
    onnx_ir.save(traced(model, [torch.rand(1, 50, 70)], [(0, 1), (0, 2)], 18), tmp_path / "m.onnx")
    session, draw = Session(tmp_path / "m.onnx"), random.Random(0)
    for sides in [(800, 800), *((draw.randint(20, 900), draw.randint(20, 900)) for _ in range(40))]:
        image = torch.rand(1, *sides)
        np.testing.assert_allclose(session.run([image.numpy()])[0], model(image), atol=1e-3)
