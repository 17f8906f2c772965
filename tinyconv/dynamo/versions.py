"""Keeps a plan's programs loaded for each set of weights that it has met.

A program is fastest when its weights are folded and prepacked once. But Dynamo passes them as
inputs, and they differ between instances of a model and over time. So each call looks for the
version that was packed from weights equal to its own, and packs a new one if there is none.

A version is large, and so goes as soon as it is of no more use: when its weights have changed, are
gone, or begin to be trained. Weights that change before every call are *restless*. They are packed
only for a call that repays that by itself.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import ClassVar

import torch

from tinyconv.dynamo.explaining import GraphRecord
from tinyconv.dynamo.plans import CallPlan, LoadedPrograms
from tinyconv.dynamo.weights import Fingerprint, FrozenWeights, WeightWatcher, addresses_of, overlap
from tinyconv.torch_internals import has_storage

MOST_INSTANCES = 256  # A further version takes the place of the oldest.
MOST_WASTED = 3  # After so many versions in a row have served one call each, weights are restless.

Tensors = Sequence[torch.Tensor]


def _selector(numbers: Sequence[int]) -> Callable[[Tensors], Tensors]:
    """Returns a function that picks the tensors with these numbers."""
    if len(numbers) > 1:
        return operator.itemgetter(*numbers)
    return lambda tensors: [tensors[number] for number in numbers]


class _Version:
    """Holds loaded programs, and knows the weights that they were packed from."""

    def __init__(
        self, programs: LoadedPrograms, frozen: Tensors, watched: Tensors, fingerprint: Fingerprint
    ) -> None:
        self.programs, self.fingerprint = programs, fingerprint
        self.frozen = FrozenWeights(frozen)
        self.addresses = addresses_of(watched)
        # `torch.utils.swap_tensors` would refuse a tensor that had a weak reference itself.
        on_death = partial(_free_if_abandoned, weakref.ref(self))
        self.storages = [weakref.ref(x.untyped_storage(), on_death) for x in watched]
        self.calls = 1
        self.outlasts_training = False

    def is_orphan(self) -> bool:
        """Tells whether its weights are gone, or were frozen and have changed."""
        return None in map(operator.call, self.storages) or self.frozen.is_stale()


def _free_if_abandoned(reference: weakref.ref[_Version], _: object) -> None:
    """Frees a version's programs as the last of its weights dies, since no call may ever follow."""
    if (version := reference()) and all(storage() is None for storage in version.storages):
        version.programs = {}


class Versions:
    """Holds the versions of one plan. The user has promised not to change the `frozen` inputs."""

    def __init__(self, plan: CallPlan, frozen: Collection[int]) -> None:
        self.plan = plan
        self._writes_frozen = any(number in frozen for number in plan.written)
        self._frozen = _selector([number for number in plan.weights if number in frozen])
        self._watched = _selector([number for number in plan.weights if number not in frozen])
        self._watcher = WeightWatcher()
        self._lock = threading.Lock()
        self._versions: list[_Version] = []  # Calls read it without the lock, so it is replaced.
        self._wasted = 0  # how many versions in a row have served one call each
        self._samples: dict[int, None] = {}  # of the weights of recent calls, while restless
        self._trained: list[Fingerprint] = []  # of the versions that training has last dropped

    def writes_a_weight(self, tensors: Tensors) -> bool:
        """Tells whether a call would change a packed weight, by another name for its memory."""
        written, weights = self.plan.written, self.plan.weights
        return bool(written and weights) and overlap(
            [tensors[number] for number in written], [tensors[number] for number in weights]
        )

    def is_restless(self, tensors: Tensors) -> bool:
        """Tells whether the weights keep changing, and have done so again for this call."""
        if self._wasted < MOST_WASTED or not (watched := self._watched(tensors)):
            return False
        sample = self._watcher.sample(watched)
        with self._lock:
            is_new = sample not in self._samples
            self._samples.pop(sample, None)
            self._samples[sample] = None
            if len(self._samples) > MOST_INSTANCES:
                del self._samples[next(iter(self._samples))]
        return is_new

    def programs(self, tensors: Tensors, record: GraphRecord) -> LoadedPrograms:
        """Returns programs that are right for a call with these inputs, from `record`'s graph."""
        if self._writes_frozen:  # as batch norm does in training mode
            FrozenWeights.note_training()
        frozen, watched = self._frozen(tensors), self._watched(tensors)
        fingerprint = self._watcher.fingerprint(watched)
        if programs := self._find(frozen, fingerprint, record):
            return programs
        with self._lock, torch.no_grad(), record.packing():
            # Another thread may have packed it while this one waited.
            if programs := self._find(frozen, fingerprint, record):
                return programs
            self._drop_superseded(watched)  # first, so that the new one can take their memory
            version = _Version(self.plan.load(tensors), frozen, watched, fingerprint)
            version.outlasts_training = fingerprint in self._trained
            if self._watcher.fingerprint(watched) == fingerprint:  # Nobody wrote in the meantime.
                self._versions = [*self._versions[1 - MOST_INSTANCES :], version]
        if self.plan.weights:
            Trainee.note_packing(self)
        return version.programs

    def _find(
        self, frozen: Tensors, fingerprint: Fingerprint, record: GraphRecord
    ) -> LoadedPrograms | None:
        for version in self._versions:
            is_equal = version.programs and version.fingerprint == fingerprint
            if is_equal and version.frozen.matches(frozen, record):
                version.calls += 1
                if version.calls == 2:
                    self._wasted = 0
                return version.programs
        return None

    def _drop_superseded(self, watched: Tensors) -> None:
        """Drops the orphans, and the version for what these weights were before they changed."""
        addresses, kept = addresses_of(watched), []
        for version in self._versions:
            if version.is_orphan() or (addresses and version.addresses == addresses):
                self._wasted += version.calls == 1
            else:
                kept.append(version)
        self._versions = kept

    def drop_trained(self, addresses: set[int]) -> None:
        """Drops the orphans, and the versions that have a weight at one of these addresses.

        Weights that came through that unchanged, as when no optimiser follows, keep their version.
        """
        with self._lock:
            kept: list[_Version] = []
            dropped: list[_Version] = []
            for version in self._versions:
                is_spared = version.outlasts_training or addresses.isdisjoint(version.addresses)
                (kept if is_spared and not version.is_orphan() else dropped).append(version)
            if dropped:
                self._versions, self._trained = kept, [version.fingerprint for version in dropped]
                self._wasted += sum(version.calls == 1 for version in dropped)


class Trainee:
    """Frees the packed copies of the weights that a graph trains, before a step needs the room."""

    _holders: ClassVar = weakref.WeakKeyDictionary[Versions, None]()
    _packings = 0  # in the whole process

    def __init__(self) -> None:
        self._packings_seen = 0

    @classmethod
    def note_packing(cls, holder: Versions) -> None:
        cls._holders[holder] = None
        cls._packings += 1

    def note_call(self, arguments: Sequence[object]) -> None:
        """Takes note that the graph is about to run on these arguments, and record gradients."""
        FrozenWeights.note_training()
        if self._packings_seen != self._packings:
            self._packings_seen = self._packings
            trained = [x for x in arguments if type(x) is torch.nn.Parameter and x.requires_grad]
            addresses = {x.data_ptr() for x in trained if has_storage(x)}
            for reference in self._holders.keyrefs():
                if holder := reference():
                    holder.drop_trained(addresses)
