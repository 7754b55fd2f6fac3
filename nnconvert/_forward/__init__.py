"""How a model computes: choosing the route, its inputs, the ONNX model, and verification."""
