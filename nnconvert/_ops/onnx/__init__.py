"""The steps of an ONNX export: three routes to a draft, its proof, and the refusal that says what to type."""
