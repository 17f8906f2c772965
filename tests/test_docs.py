import re
import runpy
from pathlib import Path

import pytest

from docs import generate_ops

ROOT = Path(__file__).parent.parent


def test_the_op_table_is_current():
    assert generate_ops.PAGE.read_text(encoding="utf-8") == generate_ops.page(), "run `make docs`"


def test_the_readmes_first_example_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert "matches torch.nn.functional" in capsys.readouterr().out


def test_the_demo_runs(capsys):
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "examples" / "demo.py"))
    assert not stop.value.code and "matches" in capsys.readouterr().out
