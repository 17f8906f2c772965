"""Compiles CUDA C with NVRTC, and loads and launches kernels through the CUDA driver.

Both libraries come with torch's CUDA build, so no toolkit is needed.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from tinyconv import torch_internals
from tinyconv.codegen.cuda import Launch
from tinyconv.errors import CompilerError, TargetError

# These are the values that the driver's header gives them.
CU_STREAM_NON_BLOCKING = 1
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6

DEFAULT_SHARED_BYTES = 48 << 10  # A kernel that needs more shared memory must ask for it.
QUIET = ["--disable-warnings"]  # Warnings about unused helpers would bury an error.


def is_available() -> bool:
    """Tells whether torch has NVRTC, which works without a GPU."""
    return torch.version.cuda is not None


def compile_cubin(source: str, function: str, capability: int) -> bytes:
    """Compiles all the kernels of `source` to a CUBIN. `function` must name one of them."""
    if not is_available():
        raise TargetError("this build of torch has no NVRTC; install its CUDA build")
    try:
        return torch_internals.nvrtc_compile(source, function, capability, QUIET)
    except (OSError, RuntimeError) as error:
        text = str(error)[:2000]
        if isinstance(error, OSError) or "gpu-architecture" in text or "requires .target" in text:
            raise TargetError(f"torch's NVRTC cannot compile for sm_{capability}: {text}") from None
        raise CompilerError(f"NVRTC refused the CUDA C: {text}") from None


def load_kernels(cubin: bytes, functions: Sequence[str]) -> dict[str, Any]:
    """Loads kernels onto the current device, and returns them by name.

    Each can be given to `start`, or called as `kernel(grid, block, tensors)`.
    """
    return torch_internals.load_cubin(cubin, functions)


class _CUlaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint64 * 8))


class _CUlaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_CUlaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


def start(kernel: Any, launch: Launch, tensors: Sequence[torch.Tensor], early: bool) -> None:
    """Launches a kernel on the current stream, with `tensors` and then the launch's sizes.

    `early` asks for programmatic dependent launch: the kernel may start before the previous one has
    ended, and must itself wait for it.
    """
    driver = torch_internals.cuda_driver()
    function = torch_internals.kernel_handle(kernel)
    if launch.shared_bytes > DEFAULT_SHARED_BYTES:
        limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        torch_internals.check_cuda(driver.cuFuncSetAttribute(function, limit, launch.shared_bytes))
    addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    values: list[Any] = [*addresses, *map(ctypes.c_int, launch.sizes)]
    arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    may_overlap = _CUlaunchAttribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
    config = _CUlaunchConfig(
        grid=(launch.blocks, 1, 1),
        block=(launch.threads, 1, 1),
        shared_bytes=launch.shared_bytes,
        stream=torch.cuda.current_stream().cuda_stream,
        attributes=ctypes.pointer(may_overlap),
        attribute_count=1 if early else 0,
    )
    status = driver.cuLaunchKernelEx(ctypes.byref(config), function, arguments, None)
    torch_internals.check_cuda(status)


def new_stream() -> torch.cuda.Stream:
    """Creates a stream on the current device. torch's own come from a pool that threads share."""
    handle = ctypes.c_void_p()
    driver = torch_internals.cuda_driver()
    # A blocking stream could not capture while any thread used the default one.
    torch_internals.check_cuda(driver.cuStreamCreate(ctypes.byref(handle), CU_STREAM_NON_BLOCKING))
    return torch.cuda.ExternalStream(handle.value)  # type: ignore[no-untyped-call]
