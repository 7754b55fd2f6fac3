import pytest
import torch
from torch import nn

from nnconvert._errors import UsageError
from nnconvert._formats.open import open_checkpoint
from nnconvert._model.arrays import from_array
from nnconvert._runtime.load_weights import differences, load_weights
from nnconvert._runtime.spec import build_named
from tests.support.cases import Case


def net(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))


def tied():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    return model


def ours(state, prefix=""):
    return {prefix + name: from_array(tensor.numpy()) for name, tensor in state.items()}


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model.net."])
def test_wrapper_prefixes_and_a_missing_counter_do_not_matter(prefix):
    source, target = net(), net()
    state = {name: tensor for name, tensor in source.state_dict().items() if "num_batches" not in name}
    notes = load_weights(target, ours(state, prefix))
    assert torch.equal(target[0].weight, source[0].weight)
    assert len(notes) == bool(prefix)


def test_the_model_may_be_the_wrapped_one():
    source, target = net(), nn.DataParallel(net())
    load_weights(target, ours(source.state_dict()))
    assert torch.equal(target.module[0].weight, source[0].weight)


def test_a_tied_weight_needs_one_name_and_one_value():
    target = tied()
    load_weights(target, ours({"1.weight": torch.ones(3, 2)}))
    assert target[0].weight.tolist() == [[1, 1]] * 3
    with pytest.raises(UsageError, match=r"ties 1\.weight to 0\.weight"):
        load_weights(target, ours({"0.weight": torch.ones(3, 2), "1.weight": torch.zeros(3, 2)}))


def test_a_mismatch_lists_each_kind():
    state = net(4).state_dict() | {"extra": torch.ones(1)}
    del state["0.bias"]
    with pytest.raises(UsageError) as failure:
        load_weights(net(3), ours(state))
    assert str(failure.value).splitlines()[1:4] == [
        "the file lacks 1 tensor: 0.bias",
        "the model lacks 1 tensor: extra",
        "0.weight is [4, 2] in the file, [3, 2] in the model",
    ]


@pytest.mark.parametrize(
    ("given", "note"),
    [
        ([nn.Conv2d(1, 1, 3, (2, 2)), nn.ReLU(inplace=True)], None),
        ([nn.Conv2d(1, 1, 3), nn.ReLU()], "0: the file has stride=(2, 2), and your model stride=(1, 1)"),
        ([nn.Conv2d(1, 1, 3, 2), nn.Tanh()], "1: the file has a ReLU here, and your model a Tanh"),
    ],
)
def test_stored_layers_that_differ_from_the_models_are_noted(tmp_path, given, note):
    torch.save(nn.Sequential(nn.Conv2d(1, 1, 3, 2), nn.ReLU()), tmp_path / "m.pth")
    assert differences(nn.Sequential(*given), open_checkpoint(tmp_path / "m.pth").module) == [note] * bool(note)


@pytest.mark.parametrize(
    ("old", "new", "differs"), [("return", "# why\n        return ", False), ("x + ", "x - ", True)]
)
def test_changed_class_source_is_noted_but_not_a_comment(tmp_path, monkeypatch, old, new, differs):
    case = Case("pytorch/torch-1-4-code-custom")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited.py").write_text((case.folder / "model_def.py").read_text().replace(old, new))
    model = build_named(f"{tmp_path / 'edited.py'}:SkipNet", case.facts["args"], False)
    notes = differences(model, open_checkpoint(case.file).module)
    assert ["SkipNet differs from its source" in note for note in notes] == [True] * differs


def test_extra_state_that_is_no_tensor_gets_a_note():
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return {"gain": 1}

        def set_extra_state(self, state):
            pass

    (note,) = load_weights(Stateful(1, 1), ours(nn.Linear(1, 1).state_dict()))
    assert "_extra_state keeps what the class gave it" in note


def test_a_learnt_tensor_may_be_left_over_only_if_the_class_calls_it_obsolete():
    source, target = net(), net()
    state = ours({**source.state_dict(), "0.old_weight": torch.ones(1)})
    with pytest.raises(UsageError, match="the model lacks 1 tensor"):
        load_weights(target, state)
    target._keys_to_ignore_on_load_unexpected = [r"\.old_weight$"]
    load_weights(target, state)
    assert torch.equal(target[0].weight, source[0].weight)


@pytest.mark.parametrize("name", ["criterion.weight", "0.total_ops", "steps", "0.attn_mask", "ema.0.weight"])
def test_what_the_model_cannot_use_is_left_with_a_note(name):
    source, target = net(), net()
    (note,) = load_weights(target, ours({**source.state_dict(), name: torch.ones(2)}))
    assert name in note
    assert torch.equal(target[0].weight, source[0].weight)


@pytest.mark.parametrize(("name", "shape"), [("2.weight", (3,)), ("pos_embed", (3,)), ("0.table", (3, 3))])
def test_what_looks_learnt_needs_a_place(name, shape):
    with pytest.raises(UsageError, match=f"the model lacks 1 tensor: {name}"):
        load_weights(net(), ours({**net().state_dict(), name: torch.ones(shape)}))


def test_the_part_that_fits_is_taken_unless_two_do():
    source, other, target = net(), net(), net()
    load_weights(target, ours(other.state_dict(), "model_ema.") | ours(source.state_dict(), "model."))
    assert torch.equal(target[0].weight, source[0].weight)
    with pytest.raises(UsageError, match="Add --module a"):
        load_weights(target, ours(other.state_dict(), "a.") | ours(source.state_dict(), "b."))


def test_a_last_layer_of_another_width_suggests_the_argument():
    class Classifier(nn.Linear):
        def __init__(self, num_classes=10):
            super().__init__(2, num_classes)

    with pytest.raises(UsageError, match='"num_classes": 7'):
        load_weights(Classifier(), ours(Classifier(7).state_dict()))
