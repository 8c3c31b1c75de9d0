"""The `eplb_config` option. Its keys and defaults are vLLM's."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from braid.core import validation as check


@dataclass(frozen=True)
class EplbConfig:
    num_redundant_experts: int = 0  # in each layer
    window_size: int = 1000  # steps whose load counts
    step_interval: int = 3000  # between two rebalancings

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "EplbConfig":
        values = {}
        for key, value in given.items():
            check.choice("the eplb_config key", key, tuple(each.name for each in fields(cls)))
            if value is not None:
                bounds = (0, 4096) if key == "num_redundant_experts" else (1, 2**31)
                values[key] = check.integer(f"eplb_config's {key}", value, *bounds)
        return cls(**values)
