"""`--simplify`: onnxslim folds constants and norms, and drops dead and repeated nodes."""

from dataclasses import replace

from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._forward.passes.editor import Editor, set_items
from nnconvert._runtime.optimizers import slim


def simplified(model: OnnxModel, flag: str = "--simplify") -> OnnxModel:
    editor = Editor(replace(model, layers={}))  # a fused node gives another value under a layer's name
    slimmed = slim(editor.whole(flag))
    set_items(slimmed.graph.output, editor.graph.output)
    set_items(slimmed.metadata_props, editor.proto.metadata_props)
    slimmed.ir_version = editor.proto.ir_version
    del slimmed.graph.value_info[:]  # its inference merges sizes that need not be equal, and runtimes trust these
    editor.take_whole(slimmed)
    editor.name_nodes()  # it names new nodes after old ones
    return editor.finish()
