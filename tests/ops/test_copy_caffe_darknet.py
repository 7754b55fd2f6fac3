"""Caffe and Darknet weights, copied into the same layers of torch.nn, give the outputs that were recorded."""

import numpy as np
import pytest
import torch
from torch import nn

import nnconvert
from tests.generators.caffe_layers import layer
from tests.support.caffe_files import write_net
from tests.support.cases import Case
from tests.support.lowering import assert_close


def copied(source, model, folder):
    torch.save(model.state_dict(), folder / "fresh.pth")
    nnconvert.copy(source, folder / "fresh.pth", folder / "filled.pth")
    model.load_state_dict(torch.load(folder / "filled.pth"))
    return lambda x: [model.eval()(torch.from_numpy(x)).detach().numpy()]


def snapshot():
    convolution = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(120, 8), nn.Linear(8, 3))


def legacy_blobs():
    convolutions = nn.Conv2d(3, 4, 1), nn.PReLU(4), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 1)
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(35, 6), nn.Linear(6, 1))


def connected():
    dense = nn.Linear(48, 9, bias=False), nn.BatchNorm1d(9), nn.LeakyReLU(0.1), nn.Linear(9, 5), nn.Softmax(1)
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Flatten(), *dense)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("caffe/snapshot-alone", snapshot),
        ("caffe/legacy-blob-shapes", legacy_blobs),
        ("darknet/connected-batchnorm-old-header", connected),
    ],
)
def test_the_copy_computes_what_the_source_did(tmp_path, name, model):
    case = Case(name)
    assert_close(copied(case.file, model(), tmp_path)(*case.arrays("input")), case.arrays("output"), 2e-5)


def test_a_square_transposed_matrix_is_turned(tmp_path):
    matrix, x = np.float32([[1, 2], [3, 4]]), np.float32([[1, 10]])
    layers = [layer("InnerProduct", "fc", "data", "inner_product", "num_output: 2 transpose: true bias_term: false")]
    file = write_net(tmp_path, x.shape, layers, fc=[matrix])
    assert_close(copied(file, nn.Sequential(nn.Linear(2, 2, bias=False)), tmp_path)(x), [x @ matrix])


@pytest.mark.parametrize("name", ["caffe/legacy-blob-shapes", "caffe/snapshot-alone", "darknet/yolov2-reorg-region"])
def test_a_model_equals_itself_and_its_own_export(cli, name):
    file = Case(name).file
    assert cli("export", file, "-o", "own.safetensors").code == 0
    assert [
        cli("diff", *pair).code for pair in ((file, file), (file, "own.safetensors"), ("own.safetensors", file))
    ] == [0] * 3
