"""Layers as ONNX nodes, for all frameworks. Start with size.py, then builder.py.

- The machinery: `size` and `value` are what flows, `builder` collects nodes, `expect` checks inputs and raises
  `errors`, `memory` follows work in place, and `assemble` makes the Graph.
- The size rules, in plain integers: `window` for each framework, `onnx_window` for ONNX's attributes, `window_advice`
  and `receptive_field` for `shapes`. `sliding` restates a window for sizes that vary.
- The layer kinds, in all other files: one function each, which checks shapes, emits nodes and counts the work.
"""
