"""Tells whether the weights that a plan took as constants still hold those values.

`WatchedWeights` is exact, and reads every weight on every call. `FrozenWeights` is for the option
"freezing", under which the user has promised not to change them, and reads none.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tinyconv.torch_internals import version_of

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def _span(tensor: torch.Tensor) -> int:
    """Returns the number of bytes from a tensor's first element to the end of its last."""
    if not tensor.numel():
        return 0
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last_offset = sum((size - 1) * stride for size, stride in axes)
    return (last_offset + 1) * tensor.element_size()


def _address_ranges(tensors: Sequence[torch.Tensor]) -> NDArray[np.int64]:
    """Returns two rows: the address at which each tensor starts, and that at which it ends."""
    return np.array([(x.data_ptr(), x.data_ptr() + _span(x)) for x in tensors]).reshape(-1, 2).T


def overlap(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    """Tells whether any tensor of the first list may share memory with any of the second."""
    first_starts, first_ends = _address_ranges(first)
    second_starts, second_ends = _address_ranges(second)
    pairs = (first_starts[:, None] < second_ends) & (second_starts < first_ends[:, None])
    return bool(pairs.any())


def _metadata(x: torch.Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.dtype, x.is_cpu


class WatchedWeights:
    """Holds a copy of every byte of some weights on the CPU. It keeps none of them alive."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._originals = list(map(weakref.ref, weights))
        self._copies = [ctypes.string_at(x.data_ptr(), _span(x)) for x in weights]
        self._metadata = list(map(_metadata, weights))

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        """Tells whether these weights, which may be another model's, equal the copies."""
        return all(
            _metadata(x) == metadata and _memcmp(x.data_ptr(), copy, len(copy)) == 0
            for x, metadata, copy in zip(weights, self._metadata, self._copies, strict=True)
        )

    def is_stale(self) -> bool:
        """Tells whether the weights that were copied have changed since, or are gone."""
        originals = [reference() for reference in self._originals]
        alive = [x for x in originals if x is not None]
        return len(alive) < len(originals) or not self.matches(alive)


class FrozenWeights:
    """Notices the usual ways in which frozen weights change after all, at almost no cost.

    Loading a checkpoint or moving the model changes every weight, so a look at the address and
    version of the first and the last is enough. Any training through this backend counts as a
    change too, since a fused optimiser leaves versions as they were.
    """

    _training_calls = 0  # in the whole process

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._sample = [*weights[:1], *weights[-1:]]
        self._first_stamp = self._stamp()

    @classmethod
    def note_training(cls) -> None:
        """Makes all frozen weights stale."""
        cls._training_calls += 1

    def _stamp(self) -> list[object]:
        if not self._sample:
            return []
        return [self._training_calls, *[(x.data_ptr(), version_of(x)) for x in self._sample]]

    def is_stale(self) -> bool:
        return self._stamp() != self._first_stamp
