"""Element types, with each format's name for them."""

from typing import Literal, NamedTuple

Kind = Literal["float", "complex", "int", "uint", "bool", "quantized", "packed"]


class DType(NamedTuple):
    """`name` is torch's spelling. A packed type (GGUF's blocks) holds `block` elements in `itemsize` bytes."""

    name: str
    kind: Kind
    itemsize: int
    safetensors: str | None = None
    onnx: int | None = None
    torch_storage: str | None = None
    block: int = 1

    def __str__(self) -> str:
        return self.name


FLOAT64 = DType("float64", "float", 8, "F64", 11, "Double")
FLOAT32 = DType("float32", "float", 4, "F32", 1, "Float")
FLOAT16 = DType("float16", "float", 2, "F16", 10, "Half")
BFLOAT16 = DType("bfloat16", "float", 2, "BF16", 16, "BFloat16")
FLOAT8_E4M3 = DType("float8_e4m3fn", "float", 1, "F8_E4M3", 17)
FLOAT8_E5M2 = DType("float8_e5m2", "float", 1, "F8_E5M2", 19)
INT64 = DType("int64", "int", 8, "I64", 7, "Long")
INT32 = DType("int32", "int", 4, "I32", 6, "Int")
INT16 = DType("int16", "int", 2, "I16", 5, "Short")
INT8 = DType("int8", "int", 1, "I8", 3, "Char")
UINT8 = DType("uint8", "uint", 1, "U8", 2, "Byte")
BOOL = DType("bool", "bool", 1, "BOOL", 9, "Bool")

DTYPES = (
    FLOAT64,
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    FLOAT8_E4M3,
    FLOAT8_E5M2,
    DType("float8_e4m3fnuz", "float", 1, "F8_E4M3FNUZ", 18),
    DType("float8_e5m2fnuz", "float", 1, "F8_E5M2FNUZ", 20),
    DType("float8_e8m0fnu", "float", 1, "F8_E8M0", 24),
    DType("complex128", "complex", 16, None, 15, "ComplexDouble"),
    DType("complex64", "complex", 8, "C64", 14, "ComplexFloat"),
    INT64,
    INT32,
    INT16,
    INT8,
    DType("uint64", "uint", 8, "U64", 13),
    DType("uint32", "uint", 4, "U32", 12),
    DType("uint16", "uint", 2, "U16", 4),
    UINT8,
    BOOL,
    DType("qint32", "quantized", 4, torch_storage="QInt32"),
    DType("qint8", "quantized", 1, torch_storage="QInt8"),
    DType("quint8", "quantized", 1, torch_storage="QUInt8"),
    DType("complex32", "packed", 4),
    DType("float4_e2m1fn_x2", "packed", 1),
)
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in DTYPES if dtype.safetensors}
BY_ONNX = {dtype.onnx: dtype for dtype in DTYPES if dtype.onnx}
BY_TORCH_STORAGE = {dtype.torch_storage: dtype for dtype in DTYPES if dtype.torch_storage}
# By name, for reading a few values without numpy.
STRUCT_CODES = {
    "bool": "?", "float16": "e", "float32": "f", "float64": "d", "complex64": "ff", "complex128": "dd",
    "int8": "b", "int16": "h", "int32": "i", "int64": "q", "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q",
}  # fmt: skip
