"""What `from_torch` says of a module that it cannot import, and what it keeps off the terminal."""

import logging
import re
import sys
import threading
import warnings

import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.helpers import Lambda

HERE = r"test_refusals\.py, line \d+"


def refusal_of(module, x=None):
    with pytest.raises(tc.Error) as caught:
        tc.from_torch(module, torch.randn(4, 4) if x is None else x)
    return caught.value


class Head(nn.Module):
    def forward(self, x):
        return x.median(0)[0] + x


def test_one_error_lists_every_obstacle():
    def forward(x):
        y = module.norm(module.head(module.head(x)))
        y = torch.linalg.inv(y) + torch.fft.fft(y).abs()
        kept = y[y[:, 0] > 0].digamma()
        return nn.functional.embedding(kept.long(), y, scale_grad_by_freq=True)

    module = Lambda(forward)
    module.head, module.norm = Head(), nn.BatchNorm1d(4)
    error = refusal_of(module)
    assert isinstance(error, tc.UnsupportedError) and len(str(error).splitlines()) <= 6
    for part in (
        rf"median \(2 calls: {HERE} in 'head'\)",
        rf"linalg_inv \({HERE}; it needs linalg_inv_ex\)",
        rf"fft_fft \({HERE}",
        rf"digamma \({HERE}\)",
        rf"\n- embedding \({HERE}\): scale_grad_by_freq",
        r"changes norm\.running_mean",
    ):
        assert re.search(part, str(error)), error


@pytest.mark.slow
def test_an_obstacle_in_a_branch_is_named_itself():
    def forward(x):
        return torch.cond(x.sum() > 0, lambda: x.cummax(0)[0], lambda: x.cummin(0)[0])

    assert re.search(rf"cummax \({HERE}\), cummin \({HERE}\)", str(refusal_of(Lambda(forward))))


def test_a_failed_export_is_brief_and_silences_only_torch(capfd, caplog):
    def speak(who):
        print(f"{who} prints", file=sys.stderr)
        warnings.warn(f"{who} warns", stacklevel=1)

    def as_torch():
        speak("a thread")
        logging.getLogger("torch.some_part").warning("a thread logs")

    def forward(x):
        speak("the model")
        logging.getLogger("torch.some_part").warning("torch logs")
        (thread := threading.Thread(target=as_torch)).start()
        thread.join()
        module.cache = x + 1  # torch warns of this.
        if x.sum() > 0:
            return x
        return -x

    module = Lambda(forward)
    logging.getLogger("torch.some_part").addHandler(caplog.handler)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            error = refusal_of(module)
    finally:
        logging.getLogger("torch.some_part").removeHandler(caplog.handler)
    assert re.search(rf"{HERE}: if x\.sum\(\) > 0:.*torch\.cond.*from_onnx", str(error), re.DOTALL)
    assert len(str(error).splitlines()) <= 6 and error.__cause__ is None
    assert [str(w.message) for w in caught] == ["the model warns", "a thread warns"]
    assert {x.message for x in caplog.records if x.levelno >= logging.WARNING} == {"a thread logs"}
    lines = [line for line in "".join(capfd.readouterr()).splitlines() if "thread logs" not in line]
    assert lines == ["the model prints", "a thread prints"]


def each_row(x):
    return sum(row for row in x[x[:, 0] > 0])


def thinned(x):
    while len(x) > 1:
        x = x[x[:, 0] > x[:, 0].min()]
    return x


def writing(x):
    return x.add_(1) if x[x > 0].numel() else x + 1


def uneven(x):
    return (x + 1, x + 2) if x[x > 0].numel() else x + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (each_row, rf"{HERE}: return sum"),
        (lambda x: x[: int(x.sum())], r"\.item\(\) for int\(\)"),
        (thinned, rf"too many ways.*{HERE}"),
        (writing, rf"{HERE}, and writes to an argument"),
        (uneven, "different containers"),
        (lambda x: x + 1 if x[torch.rand(4) > 0.5].numel() else x, "draws random numbers"),
        (lambda x: torch.cond(x.sum() > 0, lambda: x, lambda: x + 1), "cannot export.*alias"),
        (lambda x: x.view(5), rf"cannot export.*invalid.*\({HERE}\)"),
    ],
)
def test_what_cannot_be_traced(function, problem, capfd):
    message = str(refusal_of(Lambda(function)))
    assert re.search(problem, message) and len(message.splitlines()) <= 6, message
    assert capfd.readouterr() == ("", "")
