"""Tells whether the weights that a plan took as constants still hold those values."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np
import torch

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def _span(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    steps = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.element_size() if tensor.numel() else 0


def overlap(some: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    first, second = (
        np.array([(x.data_ptr(), x.data_ptr() + _span(x)) for x in tensors]).reshape(-1, 2)
        for tensors in (some, others)
    )
    return bool(((first[:, :1] < second[:, 1]) & (second[:, 0] < first[:, 1:])).any())


class Contents:
    """Compares every byte of weights on the CPU, and so misses nothing. It keeps none alive."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._originals = list(map(weakref.ref, weights))
        self._copies = [ctypes.string_at(x.data_ptr(), _span(x)) for x in weights]
        self._forms = list(map(self._form, weights))

    @staticmethod
    def _form(x: torch.Tensor) -> tuple[object, ...]:
        return x.shape, x.stride(), x.dtype, x.is_cpu

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        return all(
            self._form(x) == form and not _memcmp(x.data_ptr(), copy, len(copy))
            for x, form, copy in zip(weights, self._forms, self._copies, strict=True)
        )

    def is_stale(self) -> bool:
        """Whether the weights that it was taken of have changed, or are gone."""
        alive = [x for original in self._originals if (x := original()) is not None]
        return len(alive) < len(self._originals) or not self.matches(alive)


class Promised:
    """Frozen weights. It notices only the usual ways to break the promise, which costs nothing:
    loading a checkpoint, moving the model, and training it through the same backend.
    """

    _trainings = 0

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._watched = [*weights[:1], *weights[-1:]]
        self._stamp = self._now()

    @classmethod
    def note_training(cls) -> None:
        cls._trainings += 1

    def _now(self) -> list[object]:
        stamps = ((x.data_ptr(), x.is_inference() or x._version) for x in self._watched)
        return [self._trainings, *stamps] if self._watched else []

    def is_stale(self) -> bool:
        return self._now() != self._stamp
