"""The `eplb_config` option, for expert-parallel load balancing. Its keys and defaults are vLLM's."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from braid.core import validation as check

_MAX_REDUNDANT_EXPERTS = 4096
_MAX_STEPS = 2**31


@dataclass(frozen=True)
class EplbConfig:
    """How experts are copied and moved among ranks."""

    num_redundant_experts: int = 0  # extra copies in each layer
    window_size: int = 1000  # the latest steps, whose load counts
    step_interval: int = 3000  # steps between two rebalancings

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "EplbConfig":
        """Returns the checked config. A key whose value is None keeps its default."""
        keys = tuple(field.name for field in fields(cls))
        values = {}
        for key, value in given.items():
            check.choice("the eplb_config key", key, keys)
            if value is None:
                continue
            name = f"eplb_config's {key}"
            if key == "num_redundant_experts":
                values[key] = check.integer(name, value, low=0, high=_MAX_REDUNDANT_EXPERTS)
            else:
                values[key] = check.integer(name, value, low=1, high=_MAX_STEPS)
        return cls(**values)
