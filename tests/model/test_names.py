from nnconvert._model.names import in_model_order, without_wrappers, wrapper_prefix


def test_a_wrapper_prefix_is_one_that_every_name_has():
    assert wrapper_prefix(["_orig_mod.module.fc.weight", "_orig_mod.module.fc.bias"]) == "_orig_mod.module."
    assert wrapper_prefix(["module.module.weight", "module.modules.0"]) == "module."
    assert wrapper_prefix(["module.weight", "head.weight"]) == wrapper_prefix([]) == ""


def test_only_whole_steps_are_wrappers():
    assert without_wrappers("module._orig_mod.a.module.submodule.modules.module") == "a.submodule.modules.module"


def test_numbers_order_only_names_that_their_writer_sorted():
    assert in_model_order(["h.1.b", "h.10.a", "h.2.a"]) == ["h.1.b", "h.2.a", "h.10.a"]
    assert in_model_order(["stem", "h.10", "h.2"]) == ["stem", "h.10", "h.2"]
