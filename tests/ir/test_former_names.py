"""Pickles that name classes of the IR which have since been renamed."""

import pickle
from pathlib import Path

import tinyconv as tc
from tests.helpers import assert_close


def test_a_stored_graph_of_a_lowered_stage_loads_and_runs():
    """It has format 7, and was parsed from the stage `lower_conv`. Never rewrite it."""
    stored = Path(__file__).parents[1] / "cases" / "lowered7.pickle"
    graph, x, want = pickle.loads(stored.read_bytes())
    assert_close(tc.compile(graph)(x), want)
