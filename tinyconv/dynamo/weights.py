"""Tells whether weights still hold the values that were packed from them.

A `WeightWatcher` hashes every byte that may have been written, since torch does not see a write
through `.data`, through NumPy or by another process. `FrozenWeights` is for the option "freezing",
under which the user has promised not to change them, and reads none.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tinyconv.errors import UnsupportedError
from tinyconv.runtime.cpu.hashing import SpanHasher
from tinyconv.runtime.cpu.written_pages import WatchingHasher
from tinyconv.torch_internals import version_of, watch_metadata

SAMPLED_BYTES = 1024  # at the start of each weight


def _span(tensor: torch.Tensor) -> int:
    """Returns the number of bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # as every empty one is
        return tensor.nbytes
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last_offset = sum((size - 1) * stride for size, stride in axes)
    return (last_offset + 1) * tensor.element_size()


def addresses_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


def _address_ranges(tensors: Sequence[torch.Tensor]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the addresses at which the tensors start, and those at which they end."""
    starts = np.array(addresses_of(tensors), np.int64)
    return starts, starts + np.array(list(map(_span, tensors)), np.int64)


def overlap(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    """Tells whether any tensor of the first list may share memory with any of the second."""
    first_starts, first_ends = _address_ranges(first)
    second_starts, second_ends = _address_ranges(second)
    pairs = (first_starts[:, None] < second_ends) & (second_starts < first_ends[:, None])
    return bool(pairs.any())


def _metadata(x: torch.Tensor) -> tuple[object, ...]:
    """Returns all that decides which values a tensor makes of its bytes."""
    return x.shape, x.stride(), x.dtype, x.device, x.is_neg(), x.is_conj()


class Fingerprint(NamedTuple):
    """Stands for the values of some weights. Two are equal only if those are, as `hashing` says."""

    digest: bytearray
    metadata: list[tuple[object, ...]]


class _Reader(NamedTuple):
    """Hashes any weights that have this metadata."""

    metadata: list[tuple[object, ...]]
    looks_the_same: Callable[..., bool]  # a quick test for that
    whole: WatchingHasher
    sample: SpanHasher


class WeightWatcher:
    """Hashes lists of weights on the CPU. It copies none of them, and keeps none alive.

    It is quick for as long as each list has the shapes, strides and dtypes of the last.
    """

    def __init__(self) -> None:
        self._reader: _Reader | None = None

    def fingerprint(self, weights: Sequence[torch.Tensor]) -> Fingerprint:
        if not weights:
            return Fingerprint(bytearray(), [])
        reader = self._reader_for(weights)
        digest = reader.whole.digest(addresses_of(weights), torch.get_num_threads())
        return Fingerprint(digest, reader.metadata)

    def sample(self, weights: Sequence[torch.Tensor]) -> int:
        """Hashes only the start of each weight. That shows most changes, such as a step's."""
        return hash(bytes(self._reader_for(weights).sample.digest(addresses_of(weights), 1)))

    def _reader_for(self, weights: Sequence[torch.Tensor]) -> _Reader:
        reader = self._reader
        if reader and reader.looks_the_same(*weights):
            return reader
        metadata, looks_the_same = list(map(_metadata, weights)), watch_metadata(weights)
        # The quick test also fails on what does not matter here, such as `requires_grad`.
        if reader and reader.metadata == metadata:
            reader = reader._replace(looks_the_same=looks_the_same)
        elif all(x.is_cpu for x in weights):
            spans = list(map(_span, weights))
            sample = SpanHasher([min(span, SAMPLED_BYTES) for span in spans])
            reader = _Reader(metadata, looks_the_same, WatchingHasher(spans), sample)
        else:
            raise UnsupportedError("a weight has left the CPU")
        self._reader = reader
        return reader


class FrozenWeights:
    """Notices the usual ways in which frozen weights change after all, at almost no cost.

    Loading a checkpoint or moving the model changes every weight, so a look at the address and
    version of the first and the last is enough. Any training through this backend counts as a
    change too, since a fused optimiser leaves versions as they were.
    """

    _training_calls = 0  # in the whole process

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._originals = list(map(weakref.ref, weights))
        self._first_stamp = self._stamp(weights)
        self._last_graph: object = None

    @classmethod
    def note_training(cls) -> None:
        """Makes all frozen weights stale."""
        cls._training_calls += 1

    def _stamp(self, weights: Sequence[torch.Tensor]) -> list[object]:
        if not weights:
            return []
        ends = weights[0], weights[-1]
        return [self._training_calls, *[(x.data_ptr(), version_of(x)) for x in ends]]

    def matches(self, weights: Sequence[torch.Tensor], graph: object) -> bool:
        """Tells whether these are the same weights, unchanged. One `graph` always has the same."""
        if graph is not self._last_graph:
            if not all(map(operator.is_, weights, map(operator.call, self._originals))):
                return False
            self._last_graph = graph
        return self._stamp(weights) == self._first_stamp

    def is_stale(self) -> bool:
        """Tells whether the weights have changed, or are gone."""
        alive = [x for x in map(operator.call, self._originals) if x is not None]
        return len(alive) < len(self._originals) or self._stamp(alive) != self._first_stamp
