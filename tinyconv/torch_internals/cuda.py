"""Reaches NVRTC and the CUDA driver through the libraries that torch has loaded."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

# For the parts that have no type annotations.
_torch: Any = torch


def nvrtc_compile(source: str, function: str, capability: int, options: list[str]) -> bytes:
    """Compiles CUDA C to a CUBIN with all of its kernels, of which `function` is one.

    It needs no GPU and no toolkit. It raises RuntimeError with NVRTC's log, or OSError if there is
    no NVRTC to load.
    """
    from torch.cuda import _utils
    from torch.utils import cpp_extension

    # torch insists on a toolkit's folder, only to look there for headers, and none is included.
    with _toolkit_lock:
        toolkit = cpp_extension.CUDA_HOME
        try:
            cpp_extension.CUDA_HOME = toolkit or torch.__path__[0]
            return _utils._nvrtc_compile(source, function, str(capability), nvcc_options=options)[0]
        finally:
            cpp_extension.CUDA_HOME = toolkit


# Without it, one thread could restore the folder that another had put in place.
_toolkit_lock = threading.Lock()


def load_cubin(cubin: bytes, functions: Sequence[str]) -> dict[str, Any]:
    """Loads kernels onto the current device, and returns them by name."""
    from torch.cuda import _utils

    kernels = _utils._cuda_load_module(cubin, list(functions))
    assert isinstance(kernels, dict)
    return kernels


def kernel_handle(kernel: Any) -> Any:
    """Returns the driver's `CUfunction` for one of the kernels from `load_cubin`."""
    return kernel.func


def cuda_driver() -> Any:
    """Returns the CUDA driver's library, as ctypes has loaded it."""
    return _torch.cuda._utils._get_gpu_runtime_library()


def check_cuda(status: int) -> None:
    """Raises RuntimeError with the driver's message, unless one of its calls has returned 0."""
    _torch.cuda._utils._check_cuda(status)


def cuda_sleep(cycles: int) -> None:
    """Queues a kernel that keeps the current stream busy for that many clock cycles."""
    _torch.cuda._sleep(cycles)
