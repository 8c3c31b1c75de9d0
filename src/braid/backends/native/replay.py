"""A recorded forward pass: its buffers, and its ops as programs that run in C++."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from braid.core.batch import Batch


@dataclass(eq=False)
class Value:
    """A tensor of the recorded pass. Its row count is known only at replay."""

    width: int


class Call(NamedTuple):
    """Among the arguments, several values are a tuple, and parameters a list. The outputs come last."""

    kernel: str | Callable[..., None]  # one of csrc/kernels/ops.h, or Python's, which also gets the batch
    arguments: tuple[Any, ...]
    key: object = None  # for `replace_parameters`


def _values(argument: Any) -> tuple[Value, ...]:
    return (argument,) if isinstance(argument, Value) else argument if isinstance(argument, tuple) else ()


def _plan_buffers(kernels: Any, calls: list[Call], result: Value) -> dict[Value, Any]:
    """A buffer passes to a later value of its width once it is dead."""
    uses = [dict.fromkeys(each for argument in call.arguments for each in _values(argument)) for call in calls]
    last_use = {value: index for index, values in enumerate(uses) for value in values} | {result: len(uses)}
    buffers: dict[Value, Any] = {}
    spare: dict[int, list[Any]] = defaultdict(list)
    for index, values in enumerate(uses):
        for value in values:
            if value not in buffers:
                buffers[value] = spare[value.width].pop() if spare[value.width] else kernels.Tensor(value.width)
        for value in values:
            if last_use[value] == index:
                spare[value.width].append(buffers[value])
    return buffers


def _replay(program: Any, workspace: Any, batch: Batch) -> None:
    program.replay(workspace, batch, threading.current_thread() is threading.main_thread())


class Pass:
    """On one rank it is one program. Collectives part it into several."""

    def __init__(self, kernels: Any, workspace: Any, calls: list[Call], result: Value) -> None:
        buffers = _plan_buffers(kernels, calls, result)

        def bind(argument: Any) -> Any:
            if isinstance(argument, Value):
                return buffers[argument]
            return [buffers[value] for value in _values(argument)] or argument

        self.names = [call.kernel for call in calls if isinstance(call.kernel, str)]
        self._result, self._programs = buffers[result], list[Any]()
        self._steps: list[Callable[[Batch], None]] = []
        self._replaceable: dict[object, tuple[int, int, Any, list[Any]]] = {}
        for in_python, run in groupby(calls, lambda call: callable(call.kernel)):
            ops: list[Any] = []
            for kernel, arguments, key in run:
                bound = list(map(bind, arguments))
                if callable(kernel):
                    self._steps.append(partial(kernel, *bound))
                    continue
                if key:
                    others = [None if isinstance(each, list) else each for each in bound]
                    self._replaceable[key] = len(self._programs), len(ops), getattr(kernels, kernel), others
                ops.append(getattr(kernels, kernel)(*bound))
            if not in_python:
                self._programs.append(kernels.Program(ops))
                self._steps.append(partial(_replay, self._programs[-1], workspace))

    def __call__(self, batch: Batch) -> Any:
        for step in self._steps:
            step(batch)
        return self._result

    def replace_parameters(self, key: object, parameters: list[Any]) -> None:
        if key not in self._replaceable:
            return
        program, index, kernel, arguments = self._replaceable[key]
        self._programs[program].replace(index, kernel(*(parameters if each is None else each for each in arguments)))

    def take_profile(self) -> list[list[float]]:
        return [figures for program in self._programs for figures in program.take_profile()]
