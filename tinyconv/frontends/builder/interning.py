"""Lets equal constants share one array, so that a weight that many layers read is held once.

Tied embeddings and an unrolled recurrent cell pass the same weight to the builder again and again.
"""

from __future__ import annotations

from weakref import WeakValueDictionary

import numpy as np

from tinyconv.ir.evaluate import Array

# Smaller arrays are often equal by chance, and the cache of programs tells graphs apart by what
# they share.
FEWEST_BYTES = 1 << 15
SAMPLED_ELEMENTS = 16

_by_sample: WeakValueDictionary[object, Array] = WeakValueDictionary()


def interned(array: Array) -> Array:
    """Returns a dense, read-only array, or else a live one that has the same bits."""
    if array.nbytes < FEWEST_BYTES:
        return array
    bits = f"u{array.itemsize}"
    key = array.shape, array.dtype, array.flat[:: array.size // SAMPLED_ELEMENTS].tobytes()
    earlier = _by_sample.get(key)
    if earlier is not None and np.array_equal(earlier.view(bits), array.view(bits)):
        return earlier
    _by_sample[key] = array
    return array
