"""Causal audio networks, a chunk at a time. A time is for one chunk.

The peers run the network rewritten by hand to carry each layer's history, as their users must.
tinyconv is given only the whole-signal network.

python benchmarks/streams.py [NAME ...]
"""

import io
import resource
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from networks import build
from peers import onnxruntime_session, openvino_session
from race import TOLERANCE, best_peer, error, geomean, time_calls
from torch import nn
from torch.nn import functional as F

import tinyconv as tc


class Causal(nn.Module):
    """ELU and a convolution that sees only the past."""

    def __init__(self, inputs, outputs, kernel, stride=1, dilation=1, groups=1):
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, stride, 0, dilation, groups)
        self.memory = (1, inputs, dilation * (kernel - 1) + 1 - stride)

    def forward(self, x):
        return self.conv(F.pad(F.elu(x), (self.memory[2], 0)))

    def step(self, x, history):
        x = torch.cat([history, F.elu(x)], 2)
        return self.conv(x), x[..., -self.memory[2] :]


class Up(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv = nn.ConvTranspose1d(inputs, outputs, 2 * stride, stride)
        self.stride, self.memory = stride, (1, inputs, 1)

    def forward(self, x):
        return self.conv(F.elu(x))[..., : -self.stride]

    def step(self, x, history):
        x = torch.cat([history, F.elu(x)], 2)
        return self.conv(x)[..., self.stride : -self.stride], x[..., -1:]


class Unit(nn.Module):
    def __init__(self, width, dilation, groups=1):
        super().__init__()
        self.first = Causal(width, width, 3, 1, dilation, groups)
        self.mix, self.memory = nn.Conv1d(width, width, 1), self.first.memory

    def forward(self, x):
        return x + self.mix(F.elu(self.first(x)))

    def step(self, x, history):
        y, history = self.first.step(x, history)
        return x + self.mix(F.elu(y)), history


class Stepped(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x, *histories):
        kept = []
        for layer, history in zip(self.layers, histories, strict=True):
            x, history = layer.step(x, history)
            kept.append(history)
        return x, *kept


def decoder():
    layers, width = [Causal(64, 256, 7)], 256
    for stride in (8, 5, 4, 2):
        layers += [Up(width, width // 2, stride), *(Unit(width // 2, d) for d in (1, 3, 9))]
        width //= 2
    return nn.Sequential(*layers, Causal(width, 1, 7))


def encoder():
    layers, width = [Causal(1, 16, 7)], 16
    for stride in (2, 4, 5, 8):
        layers += [
            *(Unit(width, d) for d in (1, 3, 9)),
            Causal(width, 2 * width, 2 * stride, stride),
        ]
        width *= 2
    return nn.Sequential(*layers, Causal(width, 64, 3))


def tcn():
    units = [Unit(32, 2**level) for level in range(10)]
    return nn.Sequential(Causal(1, 32, 3), *units, Causal(32, 1, 3))


STREAMS = {
    "codec_decoder": (decoder, (1, 64, 1)),
    "codec_encoder": (encoder, (1, 1, 320)),
    "tcn": (tcn, (1, 1, 64)),
}
CHUNKS, THREADS = 48, 1
AN_HOUR = 180_000  # chunks of 20 ms


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def race(name):
    make, (batch, channels, length) = STREAMS[name]
    network, signal = build(make, (batch, channels, length * CHUNKS))
    want = network(signal)
    chunks = [chunk.contiguous().numpy() for chunk in signal.split(length, 2)]
    stepped, silence = Stepped(network), [np.zeros(layer.memory, "f4") for layer in network]

    def tensors(arrays):
        return tuple(map(torch.as_tensor, arrays))

    def carrying(session):
        histories = list(silence)

        def push(chunk):
            y, *histories[:] = session([chunk, *histories])
            return y

        return push

    def entry(push):
        off = error(np.concatenate([push(chunk) for chunk in chunks], 2), want)
        return lambda: push(chunks[0]), off

    torch.set_num_threads(THREADS)
    torch.onnx.export(stepped, tensors([chunks[0], *silence]), file := io.BytesIO(), dynamo=False)
    sessions = {
        "torch_eager": lambda arrays: stepped(*tensors(arrays)),
        "onnxruntime": onnxruntime_session(file.getvalue(), THREADS),
        "openvino": openvino_session(file.getvalue(), THREADS, share=False),
    }
    graph = tc.from_torch(network, signal, shapes=[(batch, channels, "t")])
    stream = tc.compile(graph, threads=THREADS, typical={"t": length}).stream()
    entries = {k: entry(carrying(session)) for k, session in sessions.items()}
    entries["tinyconv"] = entry(stream.push)
    ms = time_calls({k: call for k, (call, off) in entries.items() if off <= TOLERANCE})
    before = resident_bytes()
    for number in range(AN_HOUR):
        stream.push(chunks[number % CHUNKS])
    growth, speedup = (resident_bytes() - before) >> 10, best_peer(ms) / ms["tinyconv"]
    columns = "  ".join(f"{engine} {t:.3g}" for engine, t in ms.items())
    print(
        f"{name:14} {speedup:.2f}x  ms: {columns}  memory after an hour: {growth:+} KiB", flush=True
    )
    return speedup


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    print(f"over the best peer: geometric mean {geomean(map(race, sys.argv[1:] or STREAMS)):.2f}x")
