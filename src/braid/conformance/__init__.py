"""Checks a backend's ops against the reference backend's. The names in `__all__` are public, and need PyTorch."""

from collections.abc import Iterable

import numpy as np

from braid.conformance.cases import CASES as _CASES
from braid.conformance.trial import Array, Trial

__all__ = ["CASES", "check"]

CASES: tuple[str, ...] = tuple(_CASES)


def check(backend: str, case: str, *, device: str = "auto") -> None:
    """Raises AssertionError unless the backend with this name passes one of `CASES`."""
    _compare(backend, case, _CASES[case][0](Trial(backend, device)))


def _compare(backend: str, case: str, got: Iterable[Array]) -> None:
    function, tolerance = _CASES[case]
    expected = function(Trial("reference", "cpu"))
    for number, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        where, is_finite = f"{backend}: result {number} of {case}", np.isfinite(theirs)
        if ours.shape != theirs.shape or not np.array_equal(ours[~is_finite], theirs[~is_finite]):
            raise AssertionError(f"{where} has the wrong shape, or the wrong infinities")
        ours, theirs = (np.where(is_finite, each, 0).astype(np.float64) for each in (ours, theirs))
        errors = np.linalg.norm(ours - theirs, axis=1) / np.maximum(np.linalg.norm(theirs, axis=1), 1e-30)
        if not (errors <= tolerance).all():
            row = int(np.argmax(~(errors <= tolerance)))
            raise AssertionError(f"{where} is off by {errors[row]:.3g} in row {row}; {tolerance:g} is allowed")
