import pytest

from nnconvert._forward.architectures import match_architecture
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.tensor import Tensor
from tests.generate.architecture_table import weightless


def tensors(name, prefix="", **args):
    state = weightless(name if ":" in name else f"torchvision.models:{name}", **args).state_dict()
    return {prefix + key: Tensor(FLOAT32, tuple(value.shape), None) for key, value in state.items()}


@pytest.mark.parametrize(
    ("name", "prefix", "args"),
    [
        ("resnet50", "", {"num_classes": 64}),
        ("resnext50_32x4d", "model.module.", {"num_classes": 1000}),
        ("squeezenet1_1", "", {"num_classes": 2}),
        ("googlenet", "module.", {"num_classes": 5, "aux_logits": True, "init_weights": False}),
        ("googlenet", "", {"num_classes": 5, "aux_logits": False, "init_weights": False}),
    ],
)
def test_the_name_and_the_arguments_that_built_it_are_found(name, prefix, args):
    found = match_architecture(tensors(name, prefix, **args))
    assert (found.model, found.args) == (f"torchvision.models:{name}", args)


def test_counters_may_be_absent_but_no_shape_may_differ():
    state = {name: tensor for name, tensor in tensors("resnet18").items() if "num_batches" not in name}
    assert match_architecture(state).model == "torchvision.models:resnet18"
    assert match_architecture(state | {"conv1.weight": Tensor(FLOAT32, (64, 1, 7, 7), None)}) is None
    assert match_architecture({}) is None
