"""Calls one compiled module as a loop does: at a sequence of shapes, with weights that change.

The sequence runs three times, each on a new instance: in eager torch, compiled with an empty cache,
and compiled again from that cache. The second must agree with the first, and the third must give
the second's bits and compile nothing.
"""

import os
import random
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

import tinyconv as tc
from tests.fuzzing.gradients import in_either_dtype, one_step
from tests.fuzzing.modules import draw
from tests.fuzzing.routes import assert_values, everything_seen, how_much_compiled, placement
from tests.fuzzing.signals import draw_signal
from tests.helpers import compile_by_buckets, compile_everything

LARGEST_VALUE = 1e4  # A module is scaled only for the shape at which it was drawn.
REFUSALS = RuntimeError, ValueError, IndexError


def write_one_element(module):
    for weight in module.parameters():
        weight.data[(-1,) * weight.ndim] += 0.5


def write_through_numpy(module):
    for tensor in list(module.state_dict().values())[-2:]:
        tensor.numpy()[...] *= 2


def load_a_checkpoint(module):
    module.load_state_dict({name: x * 0.75 for name, x in module.state_dict().items()})


def swap_the_data(module):
    for weight in module.parameters():
        weight.data = weight.data * -1


def replace_the_parameters(module):
    for layer in module.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(weight * 0.9, weight.requires_grad))


CHANGES = [
    write_one_element,
    write_through_numpy,
    load_a_checkpoint,
    swap_the_data,
    replace_the_parameters,
]


class Call(NamedTuple):
    shape: tuple
    trains: bool
    change: object = None  # what is done to the module's weights first

    def __str__(self):
        change = f"{self.change.__name__}, then " if self.change else ""
        return f"{change}{'training' if self.trains else 'inference'} at {self.shape}"


def draw_program(seed):
    """Gives a network that takes most sizes, or a module with views and writes that takes fewer."""
    return draw(seed) if seed % 2 else draw_signal(seed)


def make_module(case, dtype):
    module = case.module().to(dtype)
    for frozen in list(module.parameters())[::2] if case.seed % 5 == 0 else ():
        frozen.requires_grad_(False)
    return module


def observe_call(function, module, case, dtype, number, call):
    """Gives copies of all the tensors that a call shows, and their strides and aliasing."""
    case = replace(case, shape=call.shape, dtype=dtype)
    if call.trains:
        with torch.enable_grad():
            seen, form = one_step(function, module, case, dtype, number)
    else:
        with torch.inference_mode() if case.seed % 7 == 0 else torch.no_grad():
            seen = everything_seen(function, module, case.inputs(number), number)
        form = placement(seen)
    return [x.detach().clone() for x in seen], form


def play(case, dtype, calls, backend=None):
    """Makes the calls on a new instance, and gives what each one shows."""
    torch.compiler.reset()
    function = module = make_module(case, dtype)
    if backend:
        compile_ = compile_by_buckets if case.seed % 5 == 3 else compile_everything
        function = compile_(module, backend, dynamic=case.seed % 9 == 0 or None)
    seen = []
    for number, call in enumerate(calls):
        if call.change:
            with torch.no_grad():
                call.change(module)
        if any(each.trains for each in calls):
            module.train(call.trains)
        seen.append(observe_call(function, module, case, dtype, number, call))
    return seen


def torch_takes(case, call):
    try:
        ((seen, _),) = play(case, case.dtype, [call])
    except REFUSALS:
        return False
    return all((x.abs() < LARGEST_VALUE).all() for x in seen)


def draw_calls(case, trains):
    """Gives a full batch, a short one, other heights and widths, and the first two again."""
    rng, (own_batch, channels, *own_sides) = random.Random(case.seed), case.shape

    def first_taken(shapes):
        return next(([shape] for shape in shapes if torch_takes(case, Call(shape, trains))), [])

    def other_sides():
        return [rng.choice([n, n + 1, n + 4, 2 * n, rng.randint(1, n)]) for n in own_sides]

    batches = rng.choice([1, 3, 4, 5, 8]), own_batch
    first = first_taken((batch, channels, *own_sides) for batch in batches)
    if not first:
        return []
    batch = first[0][0]
    short = first_taken([(rng.randrange(1, batch) if batch > 1 else 3, channels, *own_sides)])
    shapes = [*first, *short]
    for _ in range(3):
        tried = ((rng.choice([batch, batch, 2]), channels, *other_sides()) for _ in range(4))
        shapes += first_taken(tried)
    calls = [Call(shape, trains) for shape in (*shapes, *first, *short)]
    if trains and rng.random() < 0.5:  # The loop evaluates between its epochs.
        evaluation = [Call(shape, False) for shape in (*first, *short)]
        calls = [*calls[:2], *evaluation, *calls[2:], *evaluation]
    return [call._replace(change=rng.choice([*CHANGES, None, None, None])) for call in calls]


def assert_alike(got, want, calls):
    for number, ((ours, own_form), (theirs, form)) in enumerate(zip(got, want, strict=True)):
        what = f"call {number}, {calls[number]}"
        for position, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_values(*pair, f"{what}, tensor {position}")
        assert own_form == form, f"{what}: strides or aliasing"


def assert_same_bits(warm, cold, calls):
    for number, ((again, own_form), (first, form)) in enumerate(zip(warm, cold, strict=True)):
        what = f"call {number}, {calls[number]}, from the cache"
        assert all(map(torch.equal, again, first)), f"{what}: other bits"
        assert own_form == form, f"{what}: strides or aliasing"


def through_calls(calls, case, dtype):
    want = play(case, dtype, calls)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TINYCONV_CACHE_DIR=folder),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        cold = play(case, dtype, calls, "tinyconv")
        assert_alike(cold, want, calls)
        assert_same_bits(play(case, dtype, calls, "tinyconv"), cold, calls)
        assert not any(graph.plans["compiled"] for graph in tc.explain().graphs), tc.explain()
    return how_much_compiled(case, caught)


def fails_in_torch(case, calls, kind):
    """Tells whether Dynamo alone has such a fault, or oneDNN disagrees with torch's own kernels."""
    want = play(case, case.dtype, calls)
    try:
        assert_alike(play(case, case.dtype, calls, "eager"), want, calls)
        with torch.backends.mkldnn.flags(enabled=False):
            plain = play(case, case.dtype, calls)
        values = [(seen, form) for (seen, _), (_, form) in zip(plain, want, strict=True)]
        assert_alike(values, want, calls)
    except kind:
        return True
    return False


def through_a_sequence(seed, trains):
    case = draw_program(seed)
    calls = draw_calls(case, trains)
    try:
        play(case, case.dtype, calls)
    except REFUSALS:  # as when a buffer carries the history of an earlier step
        return "refused by torch"
    if not calls:
        return "refused by torch"
    try:
        if trains:
            return in_either_dtype(partial(through_calls, calls), case)
        return through_calls(calls, case, case.dtype)
    except Exception as ours:
        if fails_in_torch(case, calls, type(ours)):
            return "fails in torch"
        ours.add_note("\n".join(map(str, calls)))
        raise


def through_a_training_sequence(seed):
    # oneDNN's backward pass of a strided 1x1 convolution on a few channels can corrupt the heap.
    with torch.backends.mkldnn.flags(enabled=False):
        return through_a_sequence(seed, trains=True)


SEQUENCE_ROUTES = {
    "inference sequence": lambda case: through_a_sequence(case.seed, trains=False),
    "training sequence": lambda case: through_a_training_sequence(case.seed),
}
