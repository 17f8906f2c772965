"""Keeps a plan's programs loaded for each set of weights that it has met.

A program is fastest when its weights are folded and prepacked once. But Dynamo passes them as
inputs, and they differ between instances of a model and over time. So each call looks for the
version that was packed from weights equal to its own, and packs a new one if there is none.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from tinyconv.dynamo.explaining import GraphRecord
from tinyconv.dynamo.plans import LoadedPrograms, Plan
from tinyconv.dynamo.weights import FrozenWeights, WatchedWeights, overlap

MOST_INSTANCES = 256  # A further version takes the place of the oldest.


class _Version(NamedTuple):
    """Holds loaded programs, and the weights that they were packed from."""

    frozen: FrozenWeights
    watched: WatchedWeights
    programs: LoadedPrograms

    def is_stale(self) -> bool:
        return self.frozen.is_stale() or self.watched.is_stale()


def _select(tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> list[torch.Tensor]:
    return [tensors[number] for number in numbers]


class Versions:
    """Holds the versions of one plan. The user has promised not to change the `frozen` inputs."""

    def __init__(self, plan: Plan, frozen: Collection[int]) -> None:
        self.plan = plan
        self.writes_frozen = any(number in frozen for number in plan.written)
        self.frozen = [number for number in plan.weights if number in frozen]
        self.watched = [number for number in plan.weights if number not in frozen]
        self.lock = threading.Lock()
        self.versions: list[_Version] = []  # Calls read it without the lock, so it is replaced.

    def writes_a_weight(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Tells whether a call would change a packed weight, by another name for its memory."""
        written, weights = self.plan.written, self.frozen + self.watched
        return bool(written and weights) and overlap(
            _select(tensors, written), _select(tensors, weights)
        )

    def programs(self, tensors: Sequence[torch.Tensor], record: GraphRecord) -> LoadedPrograms:
        """Returns programs that are right for a call with these inputs."""
        if self.writes_frozen:  # as batch norm does in training mode
            FrozenWeights.note_training()
        watched = _select(tensors, self.watched)
        if version := self._find(watched):
            return version.programs
        with self.lock, torch.no_grad(), record.packing():
            # The stale versions go first, so that the new one can take their memory.
            self.versions = [version for version in self.versions if not version.is_stale()]
            # Another thread may have packed it while this one waited.
            return (self._find(watched) or self._add_version(tensors)).programs

    def _find(self, watched: Sequence[torch.Tensor]) -> _Version | None:
        for version in self.versions:
            if not version.frozen.is_stale() and version.watched.matches(watched):
                return version
        return None

    def _add_version(self, tensors: Sequence[torch.Tensor]) -> _Version:
        frozen = FrozenWeights(_select(tensors, self.frozen))
        watched = WatchedWeights(_select(tensors, self.watched))
        version = _Version(frozen, watched, self.plan.load(tensors))
        self.versions = [*self.versions[1 - MOST_INSTANCES :], version]
        return version
