"""Holds the converters from ATen, torch's set of ops, to the builder's functions.

Each module here adds one family of ops to `CONVERTERS`, and ../translation.py looks them up. An op
that has no converter but has a decomposition in torch is imported through that.
"""

from tinyconv.frontends.pytorch.aten import (  # noqa: F401 (they fill CONVERTERS)
    elementwise,
    layers,
    movement,
    randomness,
    reductions,
    sampling,
    scattering,
    selecting,
)
from tinyconv.frontends.pytorch.aten.registry import CONVERTERS as CONVERTERS
from tinyconv.frontends.pytorch.aten.registry import converts as converts

# These ops use their first argument for its shape and dtype alone.
SHAPE_READERS = frozenset([
    "new_zeros", "new_ones", "new_full", "new_empty",
    "zeros_like", "ones_like", "full_like", "empty_like",
    "sym_size", "sym_numel", "fill", "zero",
])  # fmt: skip

# These ops make a tensor from numbers. With fixed sizes it is folded to a constant. With dynamic
# ones it is filled with the value here, where None means that the op's arguments give the values.
FILLS: dict[str, int | None] = {
    **dict.fromkeys(["zeros", "new_zeros", "zeros_like", "zero"], 0),
    **dict.fromkeys(["empty", "new_empty", "empty_like", "empty_strided"], 0),
    **dict.fromkeys(["ones", "new_ones", "ones_like"], 1),
    **dict.fromkeys(["full", "new_full", "full_like", "fill", "scalar_tensor", "arange"], None),
}
