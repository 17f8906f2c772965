"""Converts ONNX's TreeEnsemble: all the trees take one step down at a time, by lookups in tables.

The leaves are numbered after the branches, and each leads to itself, so a short path just waits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder import functions, gathering, logic, normalization, reducing, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.protos import array_of
from tinyconv.ir.evaluate import Array

# For each of `nodes_modes`, whether its test holds below the split, at it, and above it.
HOLDS = np.array(
    [[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 1, 0]], bool
)
MEMBERSHIP = 6  # the mode whose feature counts as "at the split" if it is in the node's set
AVERAGE, SUM, MIN, MAX = range(4)
POST_TRANSFORMS: dict[int, Callable[[Value], Value]] = {
    0: lambda scores: scores,
    1: lambda scores: normalization.softmax(scores, -1),
    2: functions.sigmoid,
}


def _successors(call: OnnxCall, modes: Array, leaf_count: int) -> Array:
    """Tabulates where each node leads for a feature below its split, at it, above it, and NaN."""
    count = len(modes)
    if_true, if_false = (
        np.add(
            call.need(f"nodes_{side}nodeids"), np.multiply(call.need(f"nodes_{side}leafs"), count)
        )
        for side in ("true", "false")
    )
    if_missing = np.array(call.get("nodes_missing_value_tracks_true", [0] * count), bool)
    holds = np.column_stack([HOLDS[modes], if_missing])
    leaves = np.arange(count, count + leaf_count)[:, None].repeat(4, 1)
    return np.vstack([np.where(holds, if_true[:, None], if_false[:, None]), leaves])


def _depth(successors: Array, roots: Array, branch_count: int) -> int:
    """Counts the steps of the longest path."""
    reached = roots
    for depth in range(branch_count + 1):
        if reached.min() >= branch_count:
            return depth
        reached = np.unique(successors[reached])
    raise GraphError("a tree has a cycle")


def _splits(call: OnnxCall, modes: Array) -> Array:
    """Tabulates the values at which each node's feature is "at the split", filled up with NaN."""
    rows = [[split] for split in array_of(call.need("nodes_splits")).tolist()]
    if MEMBERSHIP in modes:
        members = array_of(call.need("membership_values"))
        sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
        for node, values in zip(np.flatnonzero(modes == MEMBERSHIP), sets, strict=False):
            rows[node] = values.tolist()
    width = max(map(len, rows))
    return np.array([row + [np.nan] * (width - len(row)) for row in rows])


def _looked_up(table: Any, index: Value, dtype: str = "int64") -> Value:
    return gathering.gather_axes(index.graph.constant(table, dtype), {0: index}, 0, wraps=False)


def _leaves_reached(call: OnnxCall, leaf_count: int) -> Value:
    """Returns the number of the leaf at which each item ends in each tree."""
    x, roots = call.x, np.array(call.need("tree_roots"))
    modes = array_of(call.need("nodes_modes"))
    successors = _successors(call, modes, leaf_count)
    features = np.pad(call.need("nodes_featureids"), (0, leaf_count))
    splits = np.pad(_splits(call, modes), [(0, leaf_count), (0, 0)])
    nodes = shapes.expand(call.graph.constant(roots, "int64"), (x.shape[0], len(roots)))
    for _ in range(_depth(successors, roots, len(modes))):
        value = gathering.gather_along(x, 1, _looked_up(features, nodes), wraps=False)
        split = _looked_up(splits, nodes, x.dtype)
        is_at = reducing.any(logic.eq(shapes.unsqueeze(value, -1), split), -1)
        side = functions.where(is_at, 1, functions.where(value < split[..., 0], 0, 2))
        side = functions.where(logic.ne(value, value), 3, side)
        nodes = _looked_up(successors.ravel(), nodes * 4 + side)
    return nodes - len(modes)


@converts("ai.onnx.ml.TreeEnsemble")
def _tree_ensemble(call: OnnxCall) -> Value:
    if (transform := POST_TRANSFORMS.get(call.get("post_transform", 0))) is None:
        raise UnsupportedError("its post_transform must be none, softmax or logistic")
    targets = call.need("leaf_targetids")
    leaves = shapes.unsqueeze(_leaves_reached(call, len(targets)), -1)
    weights = _looked_up(array_of(call.need("leaf_weights")), leaves, call.x.dtype)
    votes = logic.eq(_looked_up(targets, leaves), np.arange(call.need("n_targets")))
    aggregate = call.get("aggregate_function", SUM)
    if aggregate in (MIN, MAX):
        extreme, filler = (reducing.amin, np.inf) if aggregate == MIN else (reducing.amax, -np.inf)
        best = extreme(functions.where(votes, weights, filler), 1)
        return transform(functions.where(reducing.any(votes, 1), best, 0))
    total = reducing.mean if aggregate == AVERAGE else reducing.sum
    return transform(total(functions.where(votes, weights, 0), 1))
