"""The package as users get it: installed elsewhere, and run from outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.helpers import assert_close
from tests.test_docs import code_in

ROOT = Path(__file__).parent.parent
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def run(*command, cwd):
    # In a git hook, the GIT_ variables would point every command at the real repository.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The sources as they stand, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "tinyconv", folder / "tinyconv")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in ("init --quiet", "add .", "commit --quiet --no-gpg-sign --message sources"):
        run(*git, *step.split(), cwd=folder)
    return folder


def from_git(repository, folder):
    return f"git+{repository.as_uri()}"


def from_a_wheel(repository, folder):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, repository, cwd=folder)
    return next(folder.glob("tinyconv-*-py3-none-any.whl"))


@pytest.mark.parametrize("source", [pytest.param(from_a_wheel, marks=pytest.mark.slow), from_git])
def test_an_installed_copy_is_whole_and_runs(source, repository, tmp_path):
    # The environment borrows this one's libraries, but not its editable install of tinyconv.
    venv.create(tmp_path / "env", symlinks=True)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/tinyconv"
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    requirement = source(repository, tmp_path)
    run(python, "-m", "pip", "install", "--ignore-installed", *OFFLINE, requirement, cwd=tmp_path)

    where = run(python, "-c", "import tinyconv; print(tinyconv.__file__)", cwd=tmp_path)
    assert Path(where.strip()).parent == packages / "tinyconv"
    # From the files, and not from git, so that one which .gitignore hides is missed here too.
    for path in (ROOT / "tinyconv").rglob("[!.]*"):
        assert "__pycache__" in path.parts or (packages / path.relative_to(ROOT)).exists()
    assert (packages / "tinyconv" / "py.typed").is_file()

    assert "matches" in run(python, shutil.copy(ROOT / "examples/demo.py", tmp_path), cwd=tmp_path)
    exported = torch.export.export(nn.Conv2d(3, 4, 3).eval(), (torch.randn(1, 3, 8, 8),))
    torch.export.save(exported, tmp_path / "net.pt2")
    assert "matches" in run(command, "compare", "net.pt2", cwd=tmp_path)


SERVE = """
import importlib.util, warnings, numpy as np, tinyconv as tc
assert not any(map(importlib.util.find_spec, ["torch", "networkx", "onnx", "rich", "jinja2"]))
x = np.load("x.npy")
with warnings.catch_warnings(action="error"):
    program = tc.load("model.tinyconv")
    stream = program.stream()
    np.save("y.npy", [program(x), np.concatenate([stream.push(x), stream.flush()], -1)])
with warnings.catch_warnings(action="ignore"):  # It is from an earlier release, and is compiled.
    np.savez("old.npz", **tc.load("old.tinyconv")({"signal": x}))
"""


def test_the_manuals_install_for_serving_needs_only_numpy_and_llvmlite(repository, tmp_path):
    *_, libraries, package = re.findall("^pip install (.*)", code_in("serving.md", "sh"), re.M)
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for requirement in shlex.split(libraries):  # These are linked, which needs no network.
        name = re.match(r"\w+", requirement)[0]
        assert name in ("numpy", "llvmlite")
        for path in Path(sysconfig.get_path("purelib")).glob(f"{name}*"):
            (packages / path.name).symlink_to(path)
    assert package.startswith("--no-deps ")
    install = [sys.executable, "-m", "pip", "install", *OFFLINE, "--no-compile"]
    run(*install, "--target", packages, repository, cwd=tmp_path)

    sample = ROOT / "tests/cases/format1.tinyconv"
    shutil.copy(sample, tmp_path / "old.tinyconv")
    wanted = dict(np.load(sample.with_suffix(".npz")))
    np.save(tmp_path / "x.npy", x := wanted.pop("x"))
    module, x = nn.Conv1d(2, 3, 5).eval(), torch.tensor(x)
    tc.compile(tc.from_torch(module, x, shapes=[(1, 2, "t")])).save(tmp_path / "model.tinyconv")
    run(python, "-c", SERVE, cwd=tmp_path)
    for y in np.load(tmp_path / "y.npy"):
        assert_close(y, module(x).detach())
    for name, want in wanted.items():
        assert_close(np.load(tmp_path / "old.npz")[name], want, 1e-4)
