from functools import partial

import pytest
import torch

import tinyconv as tc


@pytest.fixture(scope="session")
def on_gpu(request):
    if request.config.getoption("--gpu") and not torch.cuda.is_available():
        pytest.exit("--gpu was given, but torch sees no GPU", 1)
    return request.config.getoption("--gpu")


@pytest.fixture(scope="session")
def compile_cuda(on_gpu):
    """`tc.compile` for the emulator or, with --gpu, for the device."""
    return partial(tc.compile, target="cuda", emulate=not on_gpu)
