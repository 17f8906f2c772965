"""The op that CONTRIBUTING.md adds must work as it is written there."""

import re
import textwrap
from pathlib import Path

import pytest
from torch.nn import functional

import tinyconv as tc
from tests.helpers import check_op
from tinyconv.frontends.builder import shapes
from tinyconv.ir import ops
from tinyconv.ir.expr import select
from tinyconv.ir.ops import movement

GUIDE = (Path(__file__).parent.parent / "CONTRIBUTING.md").read_text(encoding="utf-8")


@pytest.fixture
def shift(monkeypatch):
    """Runs the guide's two blocks as if they stood in modules of the package."""
    op, function = map(textwrap.dedent, re.findall(r"   ```python\n(.*?)   ```", GUIDE, re.DOTALL))
    exec(op, names := vars(movement) | {"select": select})
    for module in (movement, ops, tc.ops):
        monkeypatch.setattr(module, "Shift", names["Shift"], raising=False)
    exec(function, names := dict(vars(shapes)))
    return names["shift"]


def test_the_guides_op_matches_torch(shift, rng):
    assert tc.ops.Shift(2).is_built_in
    check_op(
        lambda x: shift(x, 2), lambda x: functional.pad(x, (2, -2)), rng.normal(size=(3, 4, 9))
    )
