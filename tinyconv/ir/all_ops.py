"""`tc.ops`: the ops of `ir/ops`, and those of control flow, which that package cannot import."""

# ruff: noqa: F403

from tinyconv.ir.graph import Control as Control
from tinyconv.ir.graph import Region as Region
from tinyconv.ir.ops import *
from tinyconv.ir.regions import *
