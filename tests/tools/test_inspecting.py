"""Dumps, diffs, intermediates, the user's passes, the profile and the report."""

import io
import os
import re
import shutil
import subprocess
from collections import OrderedDict
from dataclasses import replace
from html.parser import HTMLParser
from unittest import mock

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn

import tinyconv as tc
from tests.helpers import assert_close, graph_of
from tinyconv.ir.types import Layout
from tinyconv.passes.cpu import depth_first

HOSTILE = "</script><b>"


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    layers = OrderedDict(
        pad=nn.ZeroPad2d(1),
        stem=nn.Conv2d(3, 32, 3, 2),
        norm=nn.BatchNorm2d(32),
        act=nn.ReLU(),
        body=nn.Conv2d(32, 32, 3, padding=1),
        up=nn.ConvTranspose2d(32, 4, 4, 2, 1),
        pool=nn.MaxPool2d(2),
    )
    return nn.Sequential(layers).eval()


@pytest.fixture(scope="module")
def program(model):
    graph = tc.from_torch(model, torch.randn(1, 3, 48, 48))
    # The tests look at each layer's own kernel, and whether layers fuse depends on the processor.
    with mock.patch.object(depth_first, "LONGEST_CHAIN", 1):
        program = tc.compile(graph, algorithms={"stem": "im2col"}, threads=2)
        program.dump()  # A program from the cache runs its passes only now.
    return program


@pytest.fixture(scope="module")
def hostile():
    def own(network):
        return network

    own.__name__ = f"../{HOSTILE}"
    graph, weight = tc.Graph(), np.random.default_rng(0).normal(size=(4, 4, 3))
    y = tc.conv(graph.input("[bold]x\x1b[2J\ud800", (1, 4, 99)), weight, name=HOSTILE)
    graph.output(tc.conv(y, weight, name='"><img src=x onerror=alert(1)>'), "{{ 7*7 }}<i>")
    return tc.compile(graph, passes=[own])


def test_one_kernel_by_its_name_or_a_layers(program):
    text = program.dump("tile", kernel="norm")
    assert (
        text.startswith("# for %stem, %pad, %norm, %act\ndef stem_im2col_0(")
        and "%body" not in text
    )
    assert text == program.dump("tile", "stem_im2col_0") == program.dump("tile", "gemm_0")
    assert "conv_transpose" in program.dump("graph", "up") and "%stem" not in program.dump(
        "graph", "up"
    )
    for stage in ("llvm", "asm"):
        assert set(
            re.findall(r"\b[a-z]+_(?:im2col|direct|max_pool)_\d", program.dump(stage, "stem"))
        ) == {"stem_im2col_0"}
    with pytest.raises(tc.GraphError, match="the nearest are 'stem'"):
        program.dump(kernel="steam")
    with pytest.raises(tc.GraphError, match="no kernel computes"):
        program.dump(kernel=program.inputs[0].name)


def test_a_diff_holds_what_its_pass_changed(program):
    lines = program.diff("vectorize", "body").splitlines()
    before, after = (set(program.dump(s, "body").splitlines()) for s in ("peel", "vectorize"))
    assert {line[1:] for line in lines if line[0] == "+"} >= after - before != set()
    assert {line[1:] for line in lines if line[0] == "-"} >= before - after != set()
    assert program.diff("eliminate_dead_code") == ""
    with pytest.raises(tc.GraphError, match="choose from 'eliminate_dead_code'"):
        program.diff("graph")


def test_every_stage_goes_into_a_numbered_file(hostile, tmp_path):
    paths = hostile.dump_all(tmp_path / "new" / "folder")
    assert paths == sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert [path.name for path in paths[:2]] == ["00-graph.txt", "01-user_pass.txt"]
    texts = [path.read_text(encoding="utf-8").rstrip() for path in paths]
    assert texts == [hostile.dump(stage).rstrip() for stage in hostile.stages]


def test_an_intermediate(program, model):
    x = torch.randn(1, 3, 48, 48)
    want = nn.functional.unfold(x, 3, padding=1, stride=2)
    assert torch.equal(program.intermediate("stem.im2col", x).reshape(want.shape), want)
    assert_close(program.intermediate("stem", x.numpy()), model[:2](x).detach())
    with pytest.raises(tc.GraphError, match="no value is named 'stem'"):
        program.intermediate("stem", x, stage="fuse_gathers")


@pytest.mark.parametrize("block", [None, (0, 2), (1, 4), (2, 8)])
def test_a_layout_loads_what_it_stored(block, rng):
    layout, array = Layout((2, 0, 1), block), rng.normal(size=(3, 6, 5))
    np.testing.assert_array_equal(layout.load(layout.store(array), array.shape), array)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (lambda network: None, "returned NoneType"),
        (lambda network: replace(network, nodes=network.nodes[::-1]), "before it is defined"),
        (lambda network: graph_of(tc.relu, (999,)).network, "inputs or outputs"),
        (lambda network: replace(network, outputs=network.outputs * 2), "inputs or outputs"),
    ],
)
def test_a_users_pass_is_checked(own, message):
    with pytest.raises(tc.CompilerError, match=f"the pass <lambda>.*{message}"):
        tc.compile(graph_of(tc.relu, (3,)), passes=[own])


def test_a_profile(program):
    profile = program.profile(seconds=0)
    stem, body, *_ = profile.kernels
    assert stem.multiply_adds == tc.summary(program.graph)["stem"].multiply_adds
    assert stem.bytes == 4 * (3 * 48 * 48 + 32 * 27 + 32 + 32 * 24 * 24)
    assert stem.choices[0].algorithm == "im2col" and "asked for" in stem.choices[0].rivals["direct"]
    assert "winograd F(" in body.choices[0].algorithm and "task(" in body.schedules[0]
    assert float(re.search(r"[\d.]+", body.choices[0].rivals["direct"])[0]) > 1
    assert body.multiply_adds < tc.summary(program.graph)["body"].multiply_adds / 2
    assert sum(kernel.share for kernel in profile.kernels) == pytest.approx(1)
    assert body.peak_fraction == pytest.approx(body.gflops * 1e9 / profile.roofs.flops)
    assert list(profile.pass_seconds) == [*program.passes, "llvm"]
    assert all(word in str(profile) for word in ("GFLOP/s", "zero_insert does", "vectorize"))


@pytest.mark.parametrize("algorithm", ["direct", "gemm_col2im", "zero_insert"])
def test_a_profile_counts_the_work_of_the_algorithm(algorithm, rng):
    options = {"stride": (2, 3), "padding": "same", "algorithm": algorithm}
    weight = rng.normal(size=(4, 5, 4, 3))
    graph = graph_of(lambda x: tc.conv_transpose(x, weight, **options), (2, 4, 6, 7))
    times = 6 if algorithm == "zero_insert" else 1
    assert tc.compile(graph).profile(seconds=0).multiply_adds == times * 2 * 42 * weight.size


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("src", "href", "onerror")]

    def handle_data(self, data):
        self.text += data


def assert_names_stay_text(text):
    page = Page(text)
    assert HOSTILE in page.text and HOSTILE not in text
    assert not page.tags & {"script", "img", "i"} and all(link[0] == "#" for link in page.links)
    return page


def test_names_stay_text_in_terminals_and_notebooks(hostile):
    for result in (tc.summary(hostile.graph), hostile.profile(seconds=0), hostile.dump()):
        assert_names_stay_text(result._repr_html_())
        Console(file=(terminal := io.StringIO()), width=200).print(result)
        assert HOSTILE in terminal.getvalue() and "\x1b[2J" not in terminal.getvalue()
    assert "[bold]x" in str(tc.summary(hostile.graph))
    assert "i" not in Page(tc.compare(hostile)._repr_html_()).tags


def test_a_narrow_terminal_gets_whole_names_and_figures(rng):
    name, weight = "/encoder/layer1/layer1.0/downsample/Conv", rng.normal(size=(64, 64, 3, 3))
    graph = graph_of(lambda x: tc.conv(x, weight, name=name), (1, 64, 58, 58))
    Console(file=(terminal := io.StringIO()), width=80).print(tc.summary(graph))
    assert name in terminal.getvalue() and "36,864    115,605,504" in terminal.getvalue()


def test_a_report(hostile, tmp_path):
    report = hostile.report(tmp_path / "new" / "page.html")
    page = assert_names_stay_text(report.path.read_text(encoding="utf-8"))
    assert {"svg", "circle", "rect", "table"} <= page.tags
    for part in (hostile.dump(kernel=HOSTILE), hostile.diff("tile").splitlines()[5], "peak, "):
        assert part in page.text
    assert Page(report._repr_html_()).tags == {"iframe"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_reads_names_as_text(hostile, tmp_path):
    flags = "headless disable-gpu disable-background-networking disable-component-update dump-dom"
    flags += " no-first-run disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    address = hostile.report(tmp_path / "page.html").path.as_uri()
    shown = subprocess.run([*command, address], capture_output=True, text=True, timeout=120)
    assert "svg" in assert_names_stay_text(shown.stdout).tags


@pytest.mark.parametrize("options", [{"arch": "aarch64"}, {"target": "cuda", "emulate": True}])
def test_what_cannot_be_timed_still_has_a_report(options, tmp_path, rng):
    program = tc.compile(
        graph_of(lambda x: tc.conv(x, rng.normal(size=(2, 2, 3))), (2, 9)), **options
    )
    with pytest.raises(tc.TargetError):
        program.profile()
    text = program.report(tmp_path / "page.html").path.read_text(encoding="utf-8")
    assert "Not timed" in text and "conv: direct" in text


def test_a_program_with_no_kernels(tmp_path):
    program = tc.compile(graph_of(tc.relu, (0, 3)))
    assert "total" in str(program.profile(seconds=0))
    assert program.report(tmp_path / "page.html").path.stat().st_size
