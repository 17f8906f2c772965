"""Whole programs in the disk cache, under their structure and without their weights.

An entry holds the code and the module's outline. Where that has a weight, or makes one from others,
the entry has only its number among the graph's arrays.
"""

from __future__ import annotations

import hashlib
import io
import pickle
from typing import Any

import llvmlite.binding as llvm

from tinyconv.cache import keep, key_of, recall
from tinyconv.compiler.options import Options
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network
from tinyconv.ir.lazy_arrays import source_arrays
from tinyconv.ir.loops import Module, ShapeConstraints
from tinyconv.passes.choice import Setting

Built = tuple[Module, Any]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, numbers: dict[int, int]) -> None:
        super().__init__(file)
        self.numbers = numbers

    def persistent_id(self, thing: object) -> int | None:
        return self.numbers.get(id(thing))


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, arrays: list[Array]) -> None:
        super().__init__(io.BytesIO(content))
        self.arrays = arrays

    def persistent_load(self, number: int) -> Array:
        return self.arrays[number]


class Entry:
    def __init__(
        self,
        network: Network,
        setting: Setting,
        options: Options,
        shape_constraints: ShapeConstraints,
    ) -> None:
        constants = (node.op for node in network.nodes if isinstance(node.op, ops.Constant))
        arrays = {id(array): array for op in constants for array in source_arrays(op.data)}
        self.arrays, self.numbers = [*arrays.values()], {key: n for n, key in enumerate(arrays)}
        self.key = None
        # Nothing here could tell when the user's own op has changed its formula.
        if all(node.op.is_built_in for node in network.nodes):
            structure = hashlib.sha256(
                self._pickled((network, shape_constraints), canonical=True)
            ).hexdigest()
            self.key = key_of(
                structure, setting, options.checked, options.decisions, llvm.llvm_version_info
            )

    def _pickled(self, thing: object, canonical: bool = False) -> bytes:
        pickler = _Pickler(file := io.BytesIO(), self.numbers)
        pickler.fast = canonical  # or it would record which equal things are also identical
        pickler.dump(thing)
        return file.getvalue()

    def recall(self) -> Built | None:
        if not (content := self.key and recall(self.key)):
            return None
        built: Built = _Unpickler(content, self.arrays).load()
        return built

    def keep(self, built: Built) -> None:
        if self.key:
            keep(self.key, self._pickled(built))
