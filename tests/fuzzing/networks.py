"""Seeded random graphs, with enough channels for every kind of GPU tiling and little work."""

import math
import random

import numpy as np

import tinyconv as tc

# Around the sides of vectors, slabs and tensor-core tiles.
CHANNELS = [1, 3, 4, 7, 8, 12, 15, 16, 16, 17, 24, 31, 32, 32, 33, 40, 48, 56, 64, 64, 65, 72, 80]
MOST_PIXELS, MOST_MULTIPLY_ADDS = 400, 3_000_000  # of one layer
ACTIVATIONS = [tc.relu, tc.relu, tc.leaky_relu, tc.silu, tc.gelu, tc.tanh, tc.hardswish]
TRANSPOSED_ALGORITHMS = ["auto", "auto", "direct", "subpixel", "gemm_col2im", "zero_insert"]


class TooLarge(Exception):
    pass


class Builder:
    """Each step takes a value of shape (batch, channels, *spatial), and gives another."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.pick, self.earlier = tc.Graph(), self.random.choice, []

    def chance(self, probability):
        return self.random.random() < probability

    def channels(self):
        return self.pick(CHANNELS) if self.chance(0.8) else self.random.randint(1, 80)

    def input(self, shape, layout="NCHW"):
        stored = (shape[0], *shape[2:], shape[1]) if layout == "NHWC" else shape
        return self.graph.input(f"x{len(self.graph.inputs)}", stored, layout=layout)

    def weight(self, shape, terms, uses):
        """A constant or an input, which keeps the result's size near 1."""
        if math.prod(shape) * uses > MOST_MULTIPLY_ADDS:
            raise TooLarge
        if self.chance(0.15):
            return self.input(shape) * terms**-0.5
        return self.rng.normal(size=shape) * terms**-0.5

    def finish(self, y):
        count = y.shape[1]
        if self.chance(0.35):
            mean, gain, shift = self.rng.normal(size=(3, count))
            y = tc.batch_norm(y, mean / 4, self.rng.uniform(0.5, 2, count), gain, shift / 4)
        return self.pick(ACTIVATIONS)(y) if self.chance(0.7) else y

    def window(self, x):
        """Groups, the channels in and out of each, and the options of a convolution."""
        count, rank = x.shape[1], len(x.shape) - 2
        groups, outputs = 1, self.channels()
        if self.chance(0.12):
            groups, outputs = count, self.pick([1, 1, 2])
        elif self.chance(0.25):
            groups = self.pick([n for n in (1, 2, 3, 4, 5, 8) if count % n == 0][-2:])
            outputs = -(-outputs // groups)
        taps = [1] if self.chance(0.25) else [1, 2, 3, 3, 3, 4, 5, 7][: [8, 7, 4][rank - 1]]
        kernel = [self.pick(taps) for _ in range(rank)]
        uneven = [(self.pick([0, 1, 2]), self.pick([0, 1, 2])) for _ in range(rank)]
        options = {
            "bias": self.rng.normal(size=groups * outputs) / 4 if self.chance(0.6) else None,
            "stride": [self.pick([1, 1, 1, 2, 2, 3]) for _ in range(rank)],
            "dilation": [self.pick([1, 1, 1, 1, 2, 3]) for _ in range(rank)],
            "padding": self.pick(["same", "same", "same_lower", 0, 1, uneven]),
            "groups": groups,
        }
        return count // groups, outputs, kernel, options

    def conv(self, x):
        inputs, outputs, kernel, options = self.window(x)
        shape = options["groups"] * outputs, inputs, *kernel
        weight = self.weight(shape, math.prod(shape[1:]), pixels(x))
        mode = self.pick(["zeros"] * 9 + ["reflect", "replicate", "circular"])
        algorithm = self.pick(["auto"] * 6 + ["im2col", "across_groups"])
        return self.finish(tc.conv(x, weight, **options, padding_mode=mode, algorithm=algorithm))

    def conv_transpose(self, x):
        inputs, outputs, kernel, options = self.window(x)
        uses = pixels(x) * math.prod(options["stride"])
        if uses > MOST_PIXELS:
            raise TooLarge
        weight = self.weight((x.shape[1], outputs, *kernel), inputs * math.prod(kernel), uses)
        algorithm = self.pick(TRANSPOSED_ALGORITHMS)
        return self.finish(tc.conv_transpose(x, weight, **options, algorithm=algorithm))

    def same_size(self, x, count):
        shape = count, x.shape[1], *[self.pick([1, 3] if x.ndim < 5 else [1, 2])] * (x.ndim - 2)
        weight = self.weight(shape, math.prod(shape[1:]), pixels(x))
        return self.finish(tc.conv(x, weight, padding="same"))

    def separable(self, x):
        count, rank = x.shape[1], x.ndim - 2
        kernel = [self.pick([2, 3, 3] if rank < 3 else [1, 2]) for _ in range(rank)]
        weight = self.weight((count, 1, *kernel), math.prod(kernel), pixels(x))
        options = {"stride": self.pick([1, 1, 2]), "padding": "same", "groups": count}
        y = self.finish(tc.conv(x, weight, **options))
        weight = self.weight((self.channels(), count, *[1] * rank), count, pixels(y))
        return self.finish(tc.conv(y, weight))

    def residual(self, x):
        return tc.relu(self.same_size(self.same_size(x, self.channels()), x.shape[1]) + x)

    def concat(self, x):
        parts = [self.same_size(x, -(-self.channels() // 2)) for _ in range(self.pick([1, 2]))]
        parts.append(self.pick([y for y in self.earlier if y.shape[2:] == x.shape[2:]]))
        return tc.concat(self.random.sample(parts, len(parts)), 1)

    def pool(self, x):
        kernel = (self.pick([2, 3]),) * (x.ndim - 2)
        return self.pick([tc.max_pool, tc.avg_pool])(x, kernel, self.pick([1, 2]), 1)

    def excite(self, x):
        return x * tc.sigmoid(self.same_size(tc.global_avg_pool(x), x.shape[1]))

    def linear(self, x, count):
        terms = x.shape[-1]
        weight = self.weight((count, terms), terms, math.prod(x.shape[:-1]))
        return tc.linear(x, weight, self.rng.normal(size=count) / 4 if self.chance(0.6) else None)

    def tokens(self, x):
        """Linear layers, a matrix product or attention, over the channels of each pixel."""
        y = tc.transpose(tc.flatten(x, 2), 1, 2)
        if y.shape[2] > 2 and self.chance(0.5):
            y = tc.layer_norm(y, y.shape[2:], self.rng.uniform(0.5, 2, y.shape[2]))
        kind, count = self.pick(["linear", "matmul", "attention"]), self.channels()
        if kind == "linear":
            y = self.linear(tc.gelu(self.linear(y, self.channels())), count)
        elif kind == "matmul":
            shape = *self.pick([(), y.shape[:1]]), y.shape[2], count
            y = tc.matmul(y, self.weight(shape, y.shape[2], pixels(x)))
        elif pixels(x) * y.shape[1] * 80 > MOST_MULTIPLY_ADDS:
            raise TooLarge
        elif self.chance(0.5):
            key = self.linear(y, y.shape[2])
            y = tc.scaled_dot_product_attention(y, key, self.linear(y, count))
        else:
            scores = tc.matmul(y, tc.transpose(y, 1, 2)) * (1 / y.shape[2])
            y = tc.matmul(tc.softmax(scores), y)
        return tc.reshape(tc.transpose(y, 1, 2), (x.shape[0], -1, *x.shape[2:]))

    def head(self, x):
        y = self.linear(tc.flatten(self.pick([x, tc.global_avg_pool(x)]), 1), self.channels())
        return tc.softmax(y) if self.chance(0.3) else y

    def step(self, steps, x):
        """One that fits `x`. Those that do not leave only dead code and unread inputs."""
        for _ in range(20):
            try:
                y = self.pick(steps)(x)
            except (tc.GraphError, TooLarge):
                continue
            if 0 < pixels(y) <= 2 * MOST_PIXELS:
                return y
        return x


def pixels(x):
    return x.shape[0] * math.prod(x.shape[2:])


def draw_graph(seed):
    b = Builder(seed)
    rank, layouts = b.pick([1, 2, 2, 2, 3]), ["NCHW", "NCHW", "NHWC"]
    sizes = [b.random.randint(1 + (rank > 1), [100, 12, 5][rank - 1]) for _ in range(rank)]
    x = b.input((b.pick([1, 1, 2, 3]), b.channels(), *sizes), b.pick(layouts))
    products = [b.conv, b.conv, b.conv, b.conv_transpose, b.conv_transpose, b.tokens, b.separable]
    others = [b.residual, b.concat, b.pool, b.excite, b.separable]
    for number in range(b.pick([1, 2, 2, 3, 3, 4])):
        b.earlier.append(x)
        x = b.step(products + others if number else products, x)
    if len(b.earlier) > 1 and b.chance(0.25):
        b.graph.output(b.pick(b.earlier[1:]))
    if b.chance(0.3):
        b.graph.output(b.step([b.head], x))
    else:
        b.graph.output(x, layout=b.pick(layouts))
    return b.graph
