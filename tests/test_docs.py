import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from docs import generate_ops, generate_walkthrough
from tests.helpers import assert_close

ROOT = Path(__file__).parent.parent


def code_in(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


@pytest.mark.parametrize("generator", [generate_ops, generate_walkthrough])
def test_generated_pages_are_current(generator):
    assert generator.PAGE.read_text(encoding="utf-8") == generator.page(), "run `make docs`"


def test_the_page_on_extending_adds_an_op_and_trains_through_it(capsys):
    exec(code := code_in("extending.md", "python"), {})
    out = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", out)]
    assert losses[-1] < losses[0] / 10 and code[: code.index("import numpy")].count("\n") < 20
    assert out.count("matches") == 4 and "first wrong pass: halve_the_weights" in out


@pytest.mark.parametrize(
    ("page", "printed", "times"), [("schedules.md", "matches", 2), ("text.md", "\nTrue", 1)]
)
def test_the_pages_on_schedules_and_text_run(page, printed, times, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code_in(page, "python"), {})
    assert capsys.readouterr().out.count(printed) == times


def test_the_tutorial_on_schedules_times_each_of_its_steps(capsys):
    runpy.run_path(str(ROOT / "examples" / "schedule.py"))["main"](seconds=0)
    assert len(re.findall(r"(?m)^\d .* \d+%$", capsys.readouterr().out)) == 10


def test_the_page_on_inspecting_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code_in("inspecting.md", "python"), {})
    assert "stem_im2col_0" in capsys.readouterr().out
    page = Path("page.html").read_text(encoding="utf-8")
    parts = "<h1>Sequential</h1>", "matches the exported", 'id="profile"', 'id="graph"'
    assert sorted(parts, key=page.index) == list(parts)


def test_the_page_on_serving_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_in("serving.md", "python"), names := {})
    Path("main.c").write_text(code_in("serving.md", "c"))
    subprocess.run(code_in("serving.md", "sh").splitlines()[-1].split(), check=True)
    written = subprocess.check_output("./a.out", input=names["x"].numpy().tobytes())
    assert written == names["y"].numpy().tobytes()


def test_the_page_on_int8_runs(capsys):
    exec(code_in("int8.md", "python"), {})
    assert "lose most" in capsys.readouterr().out


def test_the_page_on_training_runs(capsys):
    exec(code_in("training.md", "python"), {})
    assert "matches torch.autograd" in capsys.readouterr().out


def test_the_page_on_sizes_runs(capsys):
    exec(code := code_in("sizes.md", "python"), names := {})
    assert f"# {capsys.readouterr().out}" in code
    assert_close(names["sound"], names["model"](names["signal"]).detach())


def test_the_page_on_control_flow_runs(capsys):
    exec(code_in("control.md", "python"), {})
    numbers = re.findall(r"\d+\.?\d*(?=[], )\n])", capsys.readouterr().out.replace("float32", ""))
    assert list(map(float, numbers)) == [2, 4, 0.75, 0, 4, 0, 8, 1, 4, 3, 2, 1.5, 2]


def test_the_race_of_algorithms_counts_and_draws(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "algorithms.py"))
    results = {"small": example["race"]("conv_transpose", (1, 4, 8, 8), (4, 4, 4, 4), 2, 0)}
    assert results["small"]["zero_insert"][0] == 4 * results["small"]["gemm_col2im"][0]
    example["draw"]([results], tmp_path / "race.png")
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")


def test_the_readmes_first_example_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert "matches torch.nn.functional" in capsys.readouterr().out


@pytest.mark.slow
def test_the_cluster_example_matches_torch_on_two_local_workers():
    out = subprocess.check_output([sys.executable, ROOT / "examples" / "cluster.py"], text=True)
    assert "on 2 workers" in out and "250 results" in out


def test_the_demo_runs(capsys):
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "examples" / "demo.py"))
    assert not stop.value.code and "matches" in capsys.readouterr().out
