"""Times a torch model, whole and layer by layer.

Backward hooks on modules raise on in-place operations, so the backward pass is timed at autograd's own nodes:
each belongs to the module that was running when it was made.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nnconvert._errors import UsageError
from nnconvert._runtime.call import Call, flatten
from nnconvert._runtime.foreign_code import CodeError, guarded

_Shares = defaultdict[str, float]


class Pass(NamedTuple):
    """Seconds by module name, without the time of its children; the whole model's is under ''."""

    forward: dict[str, float]
    backward: dict[str, float]


class Timer:
    def __init__(self, call: Call, inputs: Sequence[torch.Tensor], device: torch.device, backward: bool) -> None:
        model = call.module.to(device)
        self._call, self._device, self._backward = call, device, backward
        self._inputs = [tensor.to(device) for tensor in inputs]
        trained: list[torch.Tensor] = [p for p in model.parameters() if p.is_floating_point()]
        for tensor in trained or [x for x in self._inputs if x.is_floating_point()]:
            tensor.requires_grad_(backward)
        for _, module in model.named_modules():
            plain = {name: x.to(device) for name, x in vars(module).items() if isinstance(x, torch.Tensor)}
            vars(module).update(plain)  # `Module.to` moves only parameters and buffers
            if isinstance(module, nn.RNNBase):
                module.train(backward)  # cuDNN has no backward pass in evaluation mode

    def whole(self) -> Pass:
        """One pass with no hooks."""
        inputs = self._fresh_inputs()
        start = self._now()
        with torch.set_grad_enabled(self._backward):
            outputs = self._call.result(*inputs)
        forward = self._now() - start
        return Pass({"": forward}, {"": self._run_backward(outputs)} if self._backward else {})

    def by_layer(self) -> Pass:
        forward, backward = _Shares(float), _Shares(float)
        owners: dict[Any, str] = {}
        inputs = self._fresh_inputs()
        with torch.set_grad_enabled(self._backward), self._sharing_out(self._now, forward, owners):
            outputs = self._call.result(*inputs)
        if self._backward:
            with ExitStack() as hooks:
                for node, name in owners.items():
                    hooks.enter_context(node.register_prehook(partial(self._add_time, backward, name, -1)))
                    hooks.enter_context(node.register_hook(partial(self._add_time, backward, name, 1)))
                self._run_backward(outputs)
        return Pass(dict(forward), dict(backward))

    def multiply_adds(self) -> dict[str, int]:
        operations = _Shares(float)
        with FlopCounterMode(display=False) as counter, self._sharing_out(counter.get_total_flops, operations, {}):
            self._call.result(*self._fresh_inputs())
        return {name: int(count) // 2 for name, count in operations.items()}

    @contextmanager
    def _sharing_out(self, meter: Callable[[], float], shares: _Shares, owners: dict[Any, str]) -> Iterator[None]:
        """Gives each rise of `meter`, and each new autograd node, to the innermost module that is running."""
        running: list[str] = []
        last = 0.0

        def switch(entering: str | None, module: nn.Module, *values: Any) -> None:
            nonlocal last
            if running:
                shares[running[-1]] += meter() - last
                _claim(flatten(values), running[-1], owners)
            if entering is None:
                running.pop()
            else:
                running.append(entering)
            last = meter()

        with ExitStack() as hooks:
            for name, module in self._call.module.named_modules():
                enter = partial(switch, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(switch, None)))
            yield

    def _run_backward(self, outputs: Any) -> float:
        trained = [output for output in flatten(outputs) if output.requires_grad]
        if not trained:
            raise UsageError(
                "no output of this model has a gradient, so it has no backward pass. Leave out --backward."
            )
        gradients = [torch.ones_like(output) for output in trained]
        self._call.module.zero_grad()
        start = self._now()
        torch.autograd.backward(trained, gradients)
        return self._now() - start

    def _add_time(self, times: _Shares, name: str, sign: int, *_: Any) -> None:
        times[name] += sign * self._now()

    def _fresh_inputs(self) -> list[torch.Tensor]:
        return [tensor.clone() for tensor in self._inputs]  # the first layer may work in place

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def asks_for_gpu(call: Call, inputs: Sequence[torch.Tensor]) -> bool:
    """Whether its code has to be given the CPU. That slows every operation, so no other model is timed with it."""
    try:
        with guarded("running the model", on_cpu=False), torch.no_grad():
            return not all(output.is_cpu for output in flatten(call.fresh().result(*(x.clone() for x in inputs))))
    except CodeError:
        return True


def _claim(tensors: Sequence[torch.Tensor], name: str, owners: dict[Any, str]) -> None:
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    while pending:
        if (node := pending.pop()) is not None and node not in owners:
            owners[node] = name
            pending += [earlier for earlier, _ in node.next_functions]
