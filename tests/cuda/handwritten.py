"""Runs a kernel that was written by hand, as the generated ones are run."""

from importlib.resources import files

import numpy as np

from tinyconv.codegen.cuda import Launch, Source
from tinyconv.ir.expr import Buffer
from tinyconv.ir.module import Call, Module, Slot
from tinyconv.runtime.cuda import nvrtc
from tinyconv.runtime.cuda.backend import resolve_gpu
from tinyconv.runtime.cuda.device import Device
from tinyconv.runtime.cuda.emulator import Emulator

HEADERS = [files("tinyconv.codegen.cuda") / name for name in ("prelude.cuh", "narrow.cuh")]
PRELUDE = "".join(header.read_text(encoding="utf-8") for header in HEADERS)


def program_of(kernel, words, threads=32, blocks=1, shared_bytes=0):
    """`kernel` is a function's parameters and body. Its buffers hold `words` 32-bit words each."""
    slots = {
        f"b{i}": Slot(Buffer(f"b{i}", (size,), "float32"), "argument", i)
        for i, size in enumerate(words)
    }
    launch = Launch("kernel", blocks, threads, tuple(slots), 0, shared_bytes)
    text = f'{PRELUDE}\nextern "C" __global__ void __launch_bounds__({threads}) kernel{kernel}\n'
    return Module((), (Call("kernel", tuple(slots)),), slots), Source(text, (launch,))


def run_kernel(kernel, inputs, like, on_gpu=False, **launch):
    """The last buffer, with the shape and type of `like`."""
    inputs = [np.ascontiguousarray(x).reshape(-1).view(np.float32) for x in inputs]
    module, source = program_of(kernel, [x.nbytes // 4 for x in (*inputs, like)], **launch)
    if on_gpu:
        capability = resolve_gpu(None).capability
        cubin = nvrtc.compile_cubin(source.text, "kernel", capability)
        runner = Device(module, source, cubin, capability, False)
    else:
        runner = Emulator(module, source)
    return runner.run(inputs)[0].view(like.dtype).reshape(like.shape)
