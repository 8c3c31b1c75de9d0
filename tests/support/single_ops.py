"""Runs single ops on a backend."""

import numpy as np

from braid.conformance.trial import Trial


def run(backend, function, *inputs, num_threads=2):
    """function(ops, batch, *tensors), for arrays of [rows, width]."""
    return Trial(backend, "cpu", num_threads).run(function, *inputs)


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)
