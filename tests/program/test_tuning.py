"""The clock is made up, so that the search is tested and no speed is."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import assert_matches_torch, graph_of, relu_conv
from tinyconv.program import tuning


def one_layer(side=12):
    rng = np.random.default_rng(0)
    return graph_of(lambda x: relu_conv(rng, x, 16, 3, name="conv1"), (1, 16, side, side))


def choices_in(program):
    return sum(step[0] == "auto" for _, steps in program.options.schedules for step in steps)


def tuned_with(patch, seconds_of, **options):
    def in_turn(programs, inputs, seconds):
        return [np.full((9, len(p.module.calls) + 1), seconds_of(p)) for p in programs]

    patch.setattr(tuning, "_in_turn", in_turn)
    patch.setattr(tuning, "ROUNDS", {"algorithm": 1, "tiling": 1})
    return tc.tune(one_layer(), seconds=1e4, **options)


@pytest.fixture(scope="module")
def choices():
    with pytest.MonkeyPatch.context() as patch:
        return tuned_with(patch, lambda program: 0.5 ** choices_in(program))


def test_what_is_faster_is_kept_stored_and_right(choices, tmp_path):
    assert list(choices.layers["conv1"]) == ["signature", "algorithm", "tiling"]
    assert choices.speedup == 4
    choices.save(tmp_path / "model.json")
    program = assert_matches_torch(one_layer(), choices=tmp_path / "model.json")
    (algorithm,), (tiling,) = (choices.layers["conv1"][k].values() for k in ("algorithm", "tiling"))
    (kernel,) = program.profile(seconds=0.01).kernels
    assert (kernel.algorithm, kernel.choices[0].algorithm) == (algorithm, algorithm)
    assert kernel.schedules == (tiling,)
    assert pickle.loads(pickle.dumps(program)).dump() == program.dump()
    assert program.dump() != tc.compile(one_layer()).dump()
    # The tuner's result is a schedule, and so are the loops that it comes to.
    for schedules in (choices.schedules, {"conv1": program.schedule("conv1")}):
        assert tc.compile(one_layer(), schedules=schedules).dump("llvm") == program.dump("llvm")


def test_a_gain_within_the_noise_is_dropped(monkeypatch):
    assert not tuned_with(monkeypatch, lambda p: 0.995 ** choices_in(p)).layers


def test_choices_that_do_not_fit_are_reported_and_skipped(choices):
    stale = {"conv1": choices.layers["conv1"] | {"tiling": {}, "algorithm": {"conv1": "fft"}}}
    for graph, given, options, reason in [
        (one_layer(10), choices, {}, "no such layers"),
        (one_layer(), choices, {"threads": 5}, "5 threads"),
        (one_layer(), replace(choices, layers=stale), {}, "'fft' does not fit"),
    ]:
        with pytest.warns(UserWarning, match=reason):
            text = tc.compile(graph, choices=given, **options).dump()
        assert text == tc.compile(graph, **options).dump()


DAMAGES = [
    {"format": 2},
    {"target": None},
    {"speedup": "fast"},
    {"layers": []},
    {"layers": {"conv1": []}},
    {"layers": {"conv1": {"tiling": "wide"}}},
    {"layers": {"conv1": {"algorithm": {"conv1": ["direct"]}}}},
]
DAMAGED = [json.dumps({"format": 1, "target": "", "layers": {}, "speedup": 1} | x) for x in DAMAGES]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 1}', pytest.param("[" * 10**5, id="deep"), *DAMAGED]
)
def test_a_damaged_file_is_named(text, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(tc.GraphError, match=r"bad\.json"):
        tc.compile(one_layer(), choices=tmp_path / "bad.json")


def test_a_gpus_runners_up_are_right_but_emulation_is_not_timed():
    options = {"target": "cuda", "emulate": True}
    program = tc.compile(graph := one_layer(6), **options)
    ((_, [runner_up, *_]),) = tuning._tilings(program)
    target = tuning.describe_setting(program.setting)
    choices = tc.Choices.of(target, graph.network, {"conv1": runner_up})
    assert assert_matches_torch(graph, choices=choices, **options).dump() != program.dump()
    with pytest.raises(tc.UnsupportedError, match="emulated"):
        tc.tune(graph, seconds=1, **options)
