"""Says what each ATen op becomes. Each module here adds one family of ops to `CONVERTERS`.

An op that has no converter but has a decomposition in torch is imported through that.
"""

from tinyconv.frontends.pytorch.aten import (  # noqa: F401 (they fill CONVERTERS)
    elementwise,
    layers,
    movement,
    reductions,
)
from tinyconv.frontends.pytorch.aten.registry import CONVERTERS as CONVERTERS
from tinyconv.frontends.pytorch.aten.registry import converts as converts

# These use their first argument for its shape and dtype alone.
SHAPE_READERS = frozenset(
    f"{prefix}{fill}{suffix}"
    for fill in ("zeros", "ones", "full", "empty")
    for prefix, suffix in (("new_", ""), ("", "_like"))
) | {"sym_size", "sym_numel", "fill", "zero"}
# These make a tensor from numbers. With dynamic sizes that is no constant: it is filled with this,
# or else with the op's last argument.
FILLS = {
    f"{prefix}{name}{suffix}": fill
    for name, fill in {"zeros": 0, "ones": 1, "full": None, "empty": 0}.items()
    for prefix, suffix in (("", ""), ("new_", ""), ("", "_like"))
} | {"fill": None, "zero": 0, "arange": None, "scalar_tensor": None}
