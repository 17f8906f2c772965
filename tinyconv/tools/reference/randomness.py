"""Draws what `RandomBits` does, with NumPy's unsigned arithmetic, which torch lacks."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from tinyconv.ir import ops


def random_bits(op: ops.RandomBits, key: Tensor) -> Tensor:
    """Runs SplitMix64 as it is published, with its state advanced by additions."""
    steps = np.full(op.start + math.prod(op.to), 0x9E3779B97F4A7C15, np.uint64)
    z = (np.cumsum(steps, dtype=np.uint64) + key.numpy().astype(np.uint64))[op.start :]
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    top = z >> np.uint64(64 - op.bits)
    return torch.from_numpy(top.astype(op.result_dtype).reshape(op.to))
