"""Checks and times compiled networks on the device, and the same networks in torch with cuDNN.

Both sides are timed as a replayed CUDA graph, from a float32, channels-first input to such a
result, with batch norm folded into the weights. torch runs in benchmark mode, in the faster of its
two layouts. For a 16-bit precision, its whole network has that dtype.
"""

import copy
import statistics
from dataclasses import asdict
from functools import cache
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from benchmarks.gpu.building import model, sample
from tinyconv.runtime.cuda.device import CapturedGraph, Resident, release_retired_graphs
from tinyconv.runtime.cuda.timing import time_on_device
from tinyconv.tools.checking.comparison import NETWORK_BOUND, relative_error

ROUNDS, REPEATS = 5, 8
SPAN = 0.004  # seconds that a round of replays should fill


def captured_seconds(work, device, rounds=ROUNDS):
    """The median over rounds of replays. `work` has run before, so it has nothing to set up."""
    # Each graph has a pool of its own, and torch cannot free those of dead ones during a capture.
    release_retired_graphs()
    torch.cuda.empty_cache()
    graph = CapturedGraph(work, device)
    once = time_on_device([graph.replay] * 2)[1]
    count = max(1, min(20, int(SPAN / once)))
    rounds = time_on_device([lambda: [graph.replay() for _ in range(count)]] * rounds)
    return statistics.median(rounds) / count


def with_batch_norm_folded(network):
    """A copy. In these networks, each batch norm follows its convolution in a Sequential."""
    network = copy.deepcopy(network)
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for position, (conv, norm) in enumerate(pairwise(list(layers))):
            if isinstance(norm, nn.BatchNorm2d):
                layers[position] = fuse_conv_bn_eval(conv, norm, conv.transposed)
                layers[position + 1] = nn.Identity()
    return network


@torch.no_grad()
def cudnn_seconds(job, device):
    dtype = getattr(torch, job.precision, torch.float32)
    network, x = (
        with_batch_norm_folded(model(job.network)).to(device, dtype),
        sample(job).to(device),
    )

    def seconds(layout):
        def forward():
            y = network(x.to(dtype, memory_format=layout))
            return y.to(torch.float32, memory_format=torch.contiguous_format).contiguous()

        if layout != torch.contiguous_format:
            network.to(memory_format=layout)
        forward()  # cuDNN picks its algorithms
        return captured_seconds(forward, device)

    last = {4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(x.dim(), [])
    tf32 = torch.backends.cuda.matmul.allow_tf32 = job.precision == "tf32"
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=tf32):
        return min(map(seconds, [torch.contiguous_format, *last]))


def _rounded(x, precision):
    if precision == "tf32":
        return (x.float().view(torch.int32) + 0x1000 & -0x2000).view(torch.float32).double()
    return x.to(getattr(torch, precision)).double()


@cache
@torch.no_grad()
def _reference(job, device):
    """The first and last samples in float64, and the error that the precision allows."""
    network = with_batch_norm_folded(model(job.network)).to(device, torch.float64)
    x = sample(job)[[0, -1]].to(device, torch.float64)
    want = network(x).cpu().numpy()
    for layer in network.modules():
        if isinstance(layer, nn.modules.conv._ConvNd | nn.Linear):
            layer.weight.copy_(_rounded(layer.weight, job.precision))
            layer.register_forward_pre_hook(lambda _, xs: _rounded(*xs, job.precision))
    return want, max(NETWORK_BOUND, 2 * relative_error(network(x).cpu().numpy(), want))


def measure(built, device):
    """A network's error and time, and the time of each of its calls."""
    resident, x = (
        Resident(built.module, built.source, built.cubin, False, device),
        sample(built.job).to(device),
    )
    want, bound = _reference(built.job._replace(variant=0), device)
    (got,) = resident.run([x])
    error, seconds = relative_error(got[[0, -1]].cpu().numpy(), want), {}

    def call_seconds(call, step):
        if call.kernel not in seconds:
            repeated = captured_seconds(lambda: [step() for _ in range(REPEATS)], device, rounds=1)
            seconds[call.kernel] = repeated / REPEATS
        return seconds[call.kernel]

    calls = list(map(call_seconds, built.module.calls, resident.steps()))
    return {
        "ok": error <= bound,
        "error": error,
        "bound": bound,
        "launches": len(built.source.launches),
        "seconds": captured_seconds(lambda: resident.run([x]), device),
        "calls": calls,
        "kernels": [call.kernel for call in built.module.calls],
        "layers": [
            {"sizes": sizes, "tiling": asdict(tiling), "seconds": sum(calls[n] for n in numbers)}
            for sizes, tiling, numbers in built.layers
        ],
    }


def measure_against_cudnn(built, device):
    return measure(built, device) | {"cudnn": cudnn_seconds(built.job, device)}
