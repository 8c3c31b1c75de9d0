"""A backend that overrides one op with PyTorch's fused kernel, and inherits the rest."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from braid.plugins import ReferenceBackend, ReferenceOps


class ExampleOps(ReferenceOps):
    def norm(self, x: Tensor, norm: Any) -> Tensor:
        gains = self.floats(norm.weight)
        return functional.rms_norm(x.unflatten(1, (-1, len(gains))), gains.shape, gains, norm.eps).flatten(1)


class ExampleBackend(ReferenceBackend):
    ops_type = ExampleOps
    default_device = "cpu"  # or the PyTorch device of your hardware
