"""What early passes estimate of later ones is what those then do, on ordinary networks."""

from dataclasses import replace

import pytest

import tinyconv as tc
from tests.helpers import graph_of, relu_conv
from tinyconv.ir import ops
from tinyconv.ir.target import GPUS
from tinyconv.passes.choice import Setting
from tinyconv.passes.gpu.feed import feed_of
from tinyconv.passes.graph.lookahead import estimate_layouts, layout_after_epilogue
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.pipeline import built_in_passes
from tinyconv.runtime.cpu.host import resolve_cpu


@pytest.fixture
def network(rng):
    def layers(x):
        skip = relu_conv(rng, x, 32, 3, name="first")
        x = relu_conv(rng, relu_conv(rng, skip, 32, 1, name="second"), 32, 3, name="third") + skip
        return relu_conv(rng, tc.max_pool(x, 2), 16, 1, name="last")

    return graph_of(layers, (1, 16, 20, 20)).network


def stages(network, target):
    """Returns the graph after each pass, by its name."""
    graphs = {}
    for name, function in built_in_passes(Setting(target, "auto", False)):
        if name == "lower_to_loops":
            break
        network = graphs[name] = function(network)
    return graphs


def test_estimated_layouts_are_assigned(network):
    cpu = resolve_cpu("x86-64-v3", 2)
    final = stages(network, cpu)["assign_layout"]
    estimates = estimate_layouts(network, cpu)
    inner = [name for name in final.kernels if name in estimates and name not in final.results]
    assert len(inner) >= 3
    assert [estimates[name] for name in inner] == [final[name].type.layout for name in inner]

    for node in network.nodes:
        if isinstance(node.op, ops.Conv):
            kernel = next(
                n.kernel for n in final.nodes if n.layer == node.layer and is_reduction(n)
            )
            imposed = final[kernel].type.layout if kernel in final.results else None
            assert layout_after_epilogue(network, node) == imposed


def test_the_inputs_that_a_gpu_plan_takes_to_be_narrow_are(network):
    graphs = stages(network, replace(GPUS[90], precision="float16"))
    early, final = graphs["inline_depthwise"], graphs["narrow_values"]
    estimated, actual = [], []
    for node in early.nodes:
        if is_reduction(node) and len(node.inputs) > 1:
            estimated.append(feed_of(early, node).rounded)
            actual.append(final[node.inputs[0]].type.storage == "float16")
    assert estimated == actual and set(actual) == {False, True}
