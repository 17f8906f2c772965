"""The cache of whole programs: generated code on disk, keyed on a graph's structure.

The key leaves out the values of weights, so a retrained model finds the code of the old one. An
entry is a pickle in which each of the graph's arrays is replaced by its number. Loading it puts the
arrays of the graph at hand in those places.
"""

from __future__ import annotations

import hashlib
import io
import pickle
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from tinyconv.cache import keep, key_of, recall
from tinyconv.compiler.options import Options
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network
from tinyconv.ir.lazy_arrays import Placeholder, source_arrays
from tinyconv.ir.module import Module, ShapeConstraints
from tinyconv.ir.sizes import Size
from tinyconv.passes.choice import Setting


class GeneratedCode(NamedTuple):
    """All that a back end needs to run a program."""

    outline: Module  # the last stage without its kernels' bodies
    code: Any  # object files or CUDA C, or None for a CPU whose code cannot run on this one


class _Pickler(pickle.Pickler):
    """Writes a number in the place of each array that `numbers` has the id of."""

    def __init__(self, file: io.BytesIO, numbers: dict[int, int]) -> None:
        super().__init__(file)
        self.numbers = numbers

    def persistent_id(self, thing: object) -> int | None:
        return self.numbers.get(id(thing))


class _CanonicalPickler(_Pickler):
    """Gives equal bytes for equal things, whatever parts they share. Nothing loads those bytes."""

    def __init__(self, file: io.BytesIO, numbers: dict[int, int]) -> None:
        super().__init__(file, numbers)
        self.fast = True  # This turns off pickle's own record of what is shared.
        self.repeats: dict[object, int] = {}

    def persistent_id(self, thing: object) -> int | None:
        # Equal sizes are always shared, so each is written once, and later as a negative number.
        if type(thing) is Size:
            if thing in self.repeats:
                return self.repeats[thing]
            self.repeats[thing] = -1 - len(self.repeats)
        return self.numbers.get(id(thing))


class _Unpickler(pickle.Unpickler):
    """Reads each number that `_Pickler` wrote as an index into `arrays`."""

    def __init__(self, content: bytes, arrays: list[Array | Placeholder]) -> None:
        super().__init__(io.BytesIO(content))
        self.arrays = arrays

    def persistent_load(self, number: int) -> Array | Placeholder:
        return self.arrays[number]


class CacheEntry:
    """One program's place in the cache. If it is not cacheable, nothing is found or kept."""

    def __init__(
        self,
        network: Network,
        setting: Setting,
        options: Options,
        shape_constraints: ShapeConstraints,
        is_cacheable: bool,
    ) -> None:
        constants = (node.op for node in network.all_nodes() if isinstance(node.op, ops.Constant))
        by_id = {id(array): array for op in constants for array in source_arrays(op.data)}
        self.arrays = list(by_id.values())
        self.numbers = {array_id: number for number, array_id in enumerate(by_id)}
        self.key = None
        if is_cacheable:
            structure = self._pickled((network, shape_constraints), canonical=True)
            digest = hashlib.sha256(structure).hexdigest()
            self.key = key_of(
                digest, setting, options.checked, options.schedules, llvm.llvm_version_info
            )

    def _pickled(self, thing: object, canonical: bool = False) -> bytes:
        """Pickles without the arrays. A canonical pickle does not record what is shared."""
        file = io.BytesIO()
        pickler = (_CanonicalPickler if canonical else _Pickler)(file, self.numbers)
        pickler.dump(thing)
        return file.getvalue()

    def recall(self) -> GeneratedCode | None:
        """Returns the cached code, with this graph's weights in its outline, or None."""
        content = recall(self.key) if self.key else None
        if not content:
            return None
        generated: GeneratedCode = _Unpickler(content, self.arrays).load()
        return generated

    def keep(self, generated: GeneratedCode) -> None:
        # An entry without code would be of no use to a machine that can run the program.
        if self.key and generated.code:
            keep(self.key, self._pickled(generated))
