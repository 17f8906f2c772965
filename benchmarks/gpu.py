"""Race tinyconv against torch with cuDNN on a GPU, at each network's own batch size and at 32.

    python benchmarks/gpu.py [NAME ...]

Both sides are timed as a replayed CUDA graph, from a channels-first input to such a result, with
batch norm folded into the weights. torch runs in benchmark mode, in the faster of its two layouts.
The speed-up is over torch with TF32 off, since TF32 keeps only 10 bits; its time with TF32 is shown
beside it.
"""

import argparse
import copy
import statistics
import sys
from itertools import pairwise

import torch
from networks import NETWORKS, build
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import tinyconv as tc
from tinyconv.tools.comparison import NETWORK_BOUND, relative_error

LARGE_BATCH = 32


def milliseconds(call, rounds=5, burst=20):
    """The lowest of several bursts' means, timed on the device."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(rounds + 1):
        start.record()
        for _ in range(burst):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / burst)
    return min(times[1:])


def captured_milliseconds(forward):
    for _ in range(3):  # cuDNN picks its algorithms, and tinyconv uploads its weights
        forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward()
    return milliseconds(graph.replay)


def with_batch_norm_folded(network):
    """A copy. In these networks, each batch norm follows its convolution in a Sequential."""
    network = copy.deepcopy(network)
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for position, (conv, norm) in enumerate(pairwise(list(layers))):
            if isinstance(norm, nn.BatchNorm2d):
                layers[position] = fuse_conv_bn_eval(conv, norm, conv.transposed)
                layers[position + 1] = nn.Identity()
    return network


def torch_milliseconds(network, x, layout, tf32):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    network = with_batch_norm_folded(network)
    network = network.to(memory_format=layout) if x.dim() == 4 else network
    return captured_milliseconds(lambda: network(x.contiguous(memory_format=layout)).contiguous())


@torch.no_grad()
def race(name, network, x):
    """Print a row, and return the speed-up, or 0 if tinyconv is wrong."""
    program = tc.compile(tc.from_torch(network, x), target="cuda")
    want = copy.deepcopy(network).double()(x.double()).cpu().numpy()
    error = relative_error(program(x).cpu().numpy(), want)
    ours = captured_milliseconds(lambda: program(x))
    layouts = [torch.contiguous_format] + [torch.channels_last] * (x.dim() == 4)
    exact, tf32 = (
        min(torch_milliseconds(network, x, layout, allowed) for layout in layouts)
        for allowed in (False, True)
    )
    speedup = exact / ours if error <= NETWORK_BOUND else 0.0
    print(
        f"{name:13} batch {len(x):2} {speedup:5.2f}x  error {error:.0e}  "
        f"ms: cudnn {exact:.3g}  cudnn_tf32 {tf32:.3g}  tinyconv {ours:.3g}",
        flush=True,
    )
    return speedup


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NETWORKS))
    names = parser.parse_args().names or NETWORKS
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    speedups = []
    for name in names:
        network, x = (item.cuda() for item in build(*NETWORKS[name]))
        large = torch.randn(LARGE_BATCH, *x.shape[1:], device="cuda")
        speedups += [race(name, network, x), race(name, network, large)]
    if not all(speedups):
        sys.exit("a result was wrong")
    print(f"over cuDNN in float32: geometric mean {statistics.geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main()
