"""Meets the parts into which Dynamo cuts a graph under `DistributedDataParallel`.

Dynamo cuts wherever a bucket of gradients is full, and hands the backend each part with fake
arguments. It keeps the call of that part, so the part must keep its inputs. It then runs the part
in torch, to get the next one's arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinyconv import torch_internals


def is_bucket(arguments: Sequence[Any]) -> bool:
    """Tells from a graph's example arguments whether it is such a part."""
    has_fakes = any(map(torch_internals.is_fake, arguments))
    return has_fakes and torch_internals.is_tracing_a_frame()


def allow_dynamic_sizes() -> None:
    """Keeps Dynamo's own run of the part from failing in an op such as `interpolate`.

    Such ops take symbolic sizes only through Python's dispatcher, which Dynamo turns on just for
    the backends that are built on AOTAutograd.
    """
    torch_internals.dispatch_through_python()
