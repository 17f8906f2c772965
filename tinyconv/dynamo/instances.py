"""Keeps a network with graph breaks compiled, within Dynamo's own limit on recompiling.

After a graph break, Dynamo compiles a block's `forward` again for each width that it has in the
network, and gives up at `recompile_limit`. But it keeps a separate count for the graphs that are
guarded on one module's identity. So once a function has used half of the limit, its further graphs
get that guard.
"""

from __future__ import annotations

from tinyconv import torch_internals


def count_recompiles_by_instance() -> None:
    """Guards the graph that is being compiled on its frame's modules, if the limit draws near."""
    count = torch_internals.recompile_count()
    if count == 0 or 2 * count < torch_internals.recompile_limit():
        return
    sources = map(torch_internals.source_of_guard, torch_internals.current_guards())
    for module in {torch_internals.outermost_module(source) for source in sources}:
        if torch_internals.is_local_variable(module):
            torch_internals.guard_identity(module)
