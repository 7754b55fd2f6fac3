"""The words that a public function takes for a choice."""

from typing import Literal

Device = Literal["auto", "cpu", "cuda"]
WeightFormat = Literal["safetensors", "pth", "npz"]
FloatName = Literal["f32", "f16", "bf16", "f8_e4m3", "f8_e5m2", "float32", "float16", "bfloat16"]
OutputFormat = Literal["onnx", WeightFormat]
