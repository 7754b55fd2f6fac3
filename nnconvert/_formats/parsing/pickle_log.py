"""What the pickles of one file name and call, noted while they are read, and the risks that follow from it."""

from collections.abc import Iterator
from typing import Any

from nnconvert import _limits
from nnconvert._formats.parsing.budget import Budget
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.risks import Risk, unknown_classes

# It unpickles its argument, so it is as harmless as that pickle, provided that we see each of its calls.
LOAD_FROM_BYTES = GlobalName("torch.storage", "_load_from_bytes")
GETATTR = GlobalName("builtins", "getattr")
_ENCODE = GlobalName("_codecs", "encode")
_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "dill.dill": "dill._dill"}
_FUNCTION_MAKERS = ("_create_function", "_make_function", "_make_skel_func", "FunctionType", "LambdaType")
_DEEPEST_HOOK = 3  # as in arguments, a pair of states, a dict of attributes


class PickleLog:
    def __init__(self, budget: Budget) -> None:
        self.names: dict[GlobalName, None] = {}
        self.has_loader = False  # true once LOAD_FROM_BYTES is named; `handed_on` need not be called before
        self.budget = budget
        self._called: set[GlobalName] = set()
        self._risks: dict[Risk, None] = {}

    def name(self, module: str, name: str) -> GlobalName:
        _limits.IDENTIFIER.check(len(module) + len(name))
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError("a name is text")
        reference = GlobalName(_PYTHON2_MODULES.get(module, module), name)
        self.names[reference] = None
        self.has_loader |= reference == LOAD_FROM_BYTES
        return reference

    def called(self, maker: GlobalName | Record, args: tuple[Any, ...]) -> None:
        """Notes a call whose result we do not make ourselves."""
        if isinstance(maker, GlobalName):
            self._called.add(maker)
            if maker == _ENCODE:
                self.encoded(args[1] if len(args) == 2 else None)
        elif method := attribute_name(maker):
            self._called.add(method)
        elif maker.class_name.endswith(_FUNCTION_MAKERS):
            self._risks[Risk("dangerous", "calls a function whose code it holds itself")] = None
        else:
            self.doubt("calls an object that it has made")

    def encoded(self, encoding: object) -> None:
        """Python writes bytes as Latin-1. Any other codec would give bytes that we have not seen."""
        if encoding not in ("latin1", "latin-1"):
            self.doubt("decodes text in a way that nnconvert does not follow")

    def given_state(self, target: object) -> None:
        if type(target) is GlobalName:
            self.doubt(f"changes the attributes of {target}")

    def handed_on(self, value: object, depth: int = _DEEPEST_HOOK) -> None:
        """Notes arguments or state. Stored as a hook such as __setstate__, the loader would be called unseen."""
        if type(value) is GlobalName:
            if value == LOAD_FROM_BYTES:
                self._called.add(value)
        elif depth and isinstance(value, dict | list | tuple):
            self.budget.spend(len(value) // 10)
            for member in value.values() if isinstance(value, dict) else value:
                self.handed_on(member, depth - 1)

    def doubt(self, reason: str) -> None:
        self._risks[Risk("unknown", reason)] = None

    def forget(self, package: str) -> None:
        """For names that stand for no Python code."""
        self.names = {name: None for name in self.names if name.module.partition(".")[0] != package}
        self._called = {name for name in self._called if name.module.partition(".")[0] != package}

    def risks(self) -> Iterator[Risk]:
        from nnconvert._formats.parsing.pickle_names import HARMLESS, effect_of

        for reference in sorted({*self.names, *self._called}):
            name, is_called = str(reference), reference in self._called
            if reference == LOAD_FROM_BYTES:
                yield from [Risk("unknown", f"hands {name} a pickle that was not read")] if is_called else []
            elif name in HARMLESS:
                continue
            elif effect := effect_of(name):
                yield Risk("dangerous", f"{'calls' if is_called else 'names'} {name}, which {effect}")
            else:
                yield from unknown_classes([name])
        yield from self._risks


def attribute_name(record: Record) -> GlobalName | None:
    """What a call of getattr on a class, or on one of its objects, stands for."""
    if record.maker != GETATTR or len(record.args) != 2 or not isinstance(record.args[1], str):
        return None
    owner, attribute = record.args
    owner = owner.maker if isinstance(owner, Record) else owner
    if not isinstance(owner, GlobalName):
        return None
    _limits.IDENTIFIER.check(len(owner.name) + len(attribute))
    return GlobalName(owner.module, f"{owner.name}.{attribute}")
