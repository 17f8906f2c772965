"""Tells whether the weights that a plan took as constants still hold those values.

`WatchedWeights` hashes every byte on every call, since torch does not see a write through `.data`,
through NumPy or by another process. `FrozenWeights` is for the option "freezing", under which
the user has promised not to change them, and reads none.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tinyconv.runtime.cpu.hashing import SpanHasher
from tinyconv.torch_internals import version_of, watch_metadata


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
    """Returns all that decides which values a tensor makes of its bytes."""
    return x.shape, x.stride(), x.dtype, x.is_cpu, x.is_neg(), x.is_conj()


class WatchedWeights:
    """Holds a digest of some weights on the CPU. It copies none of them, and keeps none alive."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._originals = list(map(weakref.ref, weights))
        self._metadata = list(map(_metadata, weights))
        self._looks_the_same = watch_metadata(weights)
        self._hasher = SpanHasher(list(map(_span, weights)))
        self._digest = self._digest_of(weights)

    def _digest_of(self, weights: Sequence[torch.Tensor]) -> bytearray:
        addresses = list(map(torch.Tensor.data_ptr, weights))
        return self._hasher.digest(addresses, torch.get_num_threads())

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        """Tells whether these weights, which may be another model's, equal the first ones."""
        # Torch's quick test also fails on what does not matter here, such as `requires_grad`.
        if not self._looks_the_same(*weights) and list(map(_metadata, weights)) != self._metadata:
            return False
        return self._digest_of(weights) == self._digest

    def is_stale(self) -> bool:
        """Tells whether the weights that were hashed have changed since, or are gone."""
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
