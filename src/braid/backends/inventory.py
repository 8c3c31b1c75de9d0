"""`Ops` that only note which weights they are given."""

from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from typing import Any

from braid.checkpoint import Weight
from braid.core.batch import Batch
from braid.ops import Forward


def weights_used(passes: Iterable[Forward[Any]]) -> list[Weight]:
    inventory: Any = _Inventory()
    for forward in passes:
        forward(inventory, Batch.empty())
    return list(inventory.weights)


class _Inventory:
    def __init__(self) -> None:
        self.weights: dict[Weight, None] = {}

    def _note(self, arguments: Iterable[Any]) -> None:
        for each in filter(lambda each: each is not None, arguments):
            if isinstance(each, Weight):
                self.weights[each] = None
            elif isinstance(each, list):
                self._note(each)
            elif is_dataclass(each):
                self._note(vars(each).values())

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def op(*arguments: Any) -> Any:
            self._note(arguments)
            return [None] * {"linear": len(arguments) - 1, "dispatch": 2}.get(name, 0)

        return op
