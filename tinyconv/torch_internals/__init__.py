"""Every use that tinyconv makes of torch's private parts, each behind a small function.

A private part is a module or attribute whose name starts with an underscore, anything in
`torch.fx.experimental`, a note that Dynamo leaves on a graph, or an attribute that `from_torch`
replaces while it exports (`PatchPoint`). Any release of torch may change these, so no module
outside this package touches one. To support a new release, make tests/test_torch_internals.py pass
on it, and then raise `NEWEST_TORCH` and the bound in pyproject.toml.

Callers import every name from here, whichever module defines it. That imports torch, so code that
must load without torch does it inside a function. Dynamo and sympy take a second more to load, and
only the functions that need them do so.
"""

from tinyconv.torch_internals.autograd import *
from tinyconv.torch_internals.cuda import *
from tinyconv.torch_internals.dispatch import *
from tinyconv.torch_internals.dynamo_frames import *
from tinyconv.torch_internals.dynamo_graphs import *
from tinyconv.torch_internals.dynamo_guards import *
from tinyconv.torch_internals.dynamo_shortcuts import *
from tinyconv.torch_internals.export import *
from tinyconv.torch_internals.fakes import *
from tinyconv.torch_internals.modules import *
from tinyconv.torch_internals.pytrees import *
from tinyconv.torch_internals.symbolic_sizes import *
from tinyconv.torch_internals.tensors import *

# The releases, as (major, minor), at the two ends of the tested range.
OLDEST_TORCH = (2, 11)
NEWEST_TORCH = (2, 14)
