"""`--opset`: the same computation in the operators of another opset."""

import onnx
from onnx import NodeProto, TensorProto, helper, inliner, version_converter

from nnconvert._errors import UnsupportedError
from nnconvert._formats.onnx.proto import all_nodes
from nnconvert._formats.write.onnx import ir_version
from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._forward.passes.editor import STANDARD_DOMAINS, Editor, allowed_types, set_attributes, set_items
from nnconvert._forward.passes.older_forms import RULES, Downgrade, NoOlderFormError
from nnconvert._wording import listing

# Operators whose definition by others is to be used before this opset, though they exist there with another meaning.
_REDEFINED = {"GroupNormalization": 21}
_LIBRARY_ERRORS = (RuntimeError, onnx.checker.ValidationError, version_converter.ConvertError)


def to_opset(model: OnnxModel, opset: int) -> OnnxModel:
    """Raises UnsupportedError, which names the operators that `opset` cannot express."""
    editor = Editor(model)
    try:
        if opset > editor.opset:
            editor.adopt(version_converter.convert_version(editor.outline(), opset))
        elif opset < editor.opset and (problems := _downgrade(editor, opset)):
            enough = next((n for n in range(opset + 1, model.opset) if not _downgrade(Editor(model), n)), model.opset)
            raise UnsupportedError(f"opset {opset} cannot express {listing(problems)}. Try --opset {enough}.")
    except _LIBRARY_ERRORS as error:
        reason = str(error).rpartition("failed: ")[2].strip()
        raise UnsupportedError(f"cannot convert opset {model.opset} to {opset}: {reason}") from error
    used = {node.domain for node in all_nodes(editor.proto)}.difference(STANDARD_DOMAINS)
    others = [entry for entry in editor.proto.opset_import if entry.domain in used]
    set_items(editor.proto.opset_import, [helper.make_opsetid("", opset), *others])
    editor.proto.ir_version = max(ir_version(opset), helper.find_min_ir_version_for(others, ignore_unknown=True))
    return editor.finish()


def _expand_missing(editor: Editor, opset: int) -> None:
    """Replaces the operators that `opset` lacks by the standard's own definitions of them, where it has such."""
    tried: set[str] = set()
    while True:
        used = {node.op_type for node in all_nodes(editor.proto) if node.domain in STANDARD_DOMAINS}
        missing = {op for op in used - RULES.keys() if not onnx.defs.has(op, opset) or opset < _REDEFINED.get(op, 0)}
        if missing <= tried:
            return
        tried |= missing
        typed = onnx.shape_inference.infer_shapes(editor.outline())
        for tensor in typed.graph.initializer:  # a definition may depend on the types, which the inliner seeks here
            typed.graph.value_info.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        functions = [("", op) for op in sorted(missing)]
        editor.adopt(inliner.inline_selected_functions(typed, functions, inline_schema_functions=True))


def _downgrade(editor: Editor, opset: int) -> list[str]:
    """Gives what could not be converted."""
    _expand_missing(editor, opset)
    downgrade, problems = Downgrade(editor, opset), set()

    def rule(node: NodeProto) -> list[NodeProto]:
        if node.domain not in STANDARD_DOMAINS:
            return [node]
        try:
            for changed_in, older_form in RULES.get(node.op_type, {}).items():
                if opset < changed_in <= editor.opset and not older_form(downgrade, node):
                    return []
            _fit_to_schema(downgrade, node)
        except NoOlderFormError as error:
            problems.add(f"{node.op_type}{error}")
        return [node]

    editor.rewrite(rule, branches=True)
    return sorted(problems)


def _fit_to_schema(downgrade: Downgrade, node: NodeProto) -> None:
    """Drops the newer attributes that are at their defaults, and refuses all else that is newer."""
    if not onnx.defs.has(node.op_type, downgrade.opset):
        raise NoOlderFormError
    new, old = (onnx.defs.get_schema(node.op_type, opset) for opset in (downgrade.editor.opset, downgrade.opset))
    for found in [found for found in node.attribute if found.name not in old.attributes]:
        value = helper.get_attribute_value(found)
        default = new.attributes[found.name].default_value if found.name in new.attributes else None
        is_default = default is not None and default.name and value == helper.get_attribute_value(default)
        if not is_default and not (found.name == "dilations" and set(value) == {1}):
            raise NoOlderFormError(f" with {found.name}")
        set_attributes(node, **{found.name: None})
    while node.input and not node.input[-1]:
        node.input.pop()
    if len(node.input) > old.max_input:
        raise NoOlderFormError(f" with {new.inputs[old.max_input].name}")
    for side, names in ((old.inputs, node.input), (old.outputs, node.output)):
        for position, name in enumerate(names):
            if name in downgrade.types:
                kind = TensorProto.DataType.Name(downgrade.types[name].elem_type).lower()
                if f"tensor({kind})" not in allowed_types(old, side, position):
                    raise NoOlderFormError(f" of {kind}")
