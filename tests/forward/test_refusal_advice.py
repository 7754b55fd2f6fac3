"""What is advised for a model of another framework than PyTorch, when one of its layers needs code."""

import shlex

import numpy as np
import pytest

from tests.generators.caffe_layers import layer
from tests.support import caffe_files, darknet_files


def caffe_net(folder):
    dense = layer("InnerProduct", "y", "data", "inner_product", "num_output: 2 bias_term: false")
    mystery = layer("Mystery", "z", "y")
    return caffe_files.write_net(folder, (1, 3), [dense, mystery], y=[np.ones((2, 3), "f")])


def darknet_net(folder):
    return darknet_files.write_net(folder, ["convolutional filters=6 activation=linear", "contrastive"], 24)


@pytest.mark.parametrize("write", [caffe_net, darknet_net])
def test_each_advised_command_works_as_printed(cli, tmp_path, write):
    code, _, err = cli("shapes", write(tmp_path).name)
    assert code == 2
    commands = [shlex.split(line)[1:] for line in err.splitlines() if line.lstrip().startswith("nnconvert ")]
    assert [command[2] for command in commands] == ["--module", "--safetensors"], err
    for command in commands:
        done = cli(*command)
        assert done.code == 0, done.err
