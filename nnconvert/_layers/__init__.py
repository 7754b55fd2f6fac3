"""One function a layer kind: it checks shapes, emits ONNX nodes and counts the work."""
