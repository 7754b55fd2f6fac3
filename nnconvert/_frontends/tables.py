"""The branching containers that Torch7 and BigDL have in common."""

from nnconvert._frontends.walk import Walk
from nnconvert._layers import expect, layout
from nnconvert._layers.value import Data, Value
from nnconvert._model.module import Module


def concat_table(walk: Walk, module: Module, data: Data) -> Data:
    """Every child gets the whole input."""
    return tuple(walk.run(step, child, data) for step, child in module.children.items())


def parallel_table(walk: Walk, module: Module, data: Data) -> Data:
    """Each child gets its own item of the input."""
    items = expect.table(walk.b, data, len(module.children))
    return tuple(
        walk.run(step, child, item) for (step, child), item in zip(module.children.items(), items, strict=False)
    )


def concat(walk: Walk, module: Module, data: Data, axis: int) -> Value:
    """As `concat_table`, then joins the results as they are once every child has run. `axis` counts from 0."""
    if not module.children:
        raise walk.b.unsupported("it has no branches")
    results = walk.memory.current(concat_table(walk, module, data))
    joined = layout.concat(walk.b, expect.tensors(walk.b, results), axis)
    walk.record(results, joined)
    return joined
