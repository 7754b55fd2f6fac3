"""The field numbers of onnx.proto, a class to a message, for the reader and the writer alike."""


class Model:
    IR_VERSION, PRODUCER, PRODUCER_VERSION, MODEL_VERSION, GRAPH, OPSETS, PROPERTIES = 1, 2, 3, 5, 7, 8, 14
    FUNCTIONS = 25


class Function:
    NODES, DOMAIN = 7, 10


class Opset:
    DOMAIN, VERSION = 1, 2


class Graph:
    NODES, NAME, INITIALIZERS, INPUTS, OUTPUTS, SPARSE_INITIALIZERS = 1, 2, 5, 11, 12, 15


class Node:
    INPUTS, OUTPUTS, NAME, OPERATOR, ATTRIBUTES, DOMAIN = 1, 2, 3, 4, 5, 7


class Attribute:
    NAME, INTEGER, TENSOR, GRAPH, GRAPHS, TYPE = 1, 3, 5, 6, 11, 20


class Tensor:
    DIMS, DATA_TYPE, NAME, RAW_DATA, EXTERNAL_DATA, IS_EXTERNAL = 1, 2, 8, 9, 13, 14
    FLOAT_DATA, INT32_DATA, INT64_DATA, DOUBLE_DATA, UINT64_DATA = 4, 5, 7, 10, 11


class SparseTensor:
    VALUES, INDICES, DIMS = 1, 2, 3


class Entry:
    KEY, VALUE = 1, 2


class ValueInfo:
    NAME, TYPE = 1, 2


class Type:
    TENSOR = 1


class TensorType:
    ELEMENT_TYPE, SHAPE = 1, 2


class Shape:
    AXES = 1


class Axis:
    SIZE, SYMBOL = 1, 2
