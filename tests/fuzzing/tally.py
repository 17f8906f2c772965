"""Counts the cases that really ran through tinyconv, so that a refusal is no pass."""

import math
from collections import Counter, defaultdict
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from tinyconv.runtime.cpu.executable import Executable
from tinyconv.runtime.cuda.backend import CudaBackend

FAILED = "FAILED"
# After any of these, no result of tinyconv's was judged, even if a program ran.
UNJUDGED = {
    FAILED,
    "fails in torch",
    "handed back",
    "partly streamed",
    "refused",
    "refused by torch",
    "skipped",
}


class Outcome(NamedTuple):
    name: str
    ran: bool


@contextmanager
def finished_calls():
    """Gives a list that grows with each call or push that generated code completes."""
    calls = []

    def counted(function):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            calls.append(function)
            return result

        return call

    def with_counted_pushes(new_stream):
        return lambda *args, **kwargs: counted(new_stream(*args, **kwargs))

    run, new_stream = counted(CudaBackend.run), with_counted_pushes(CudaBackend.new_stream)
    with (
        mock.patch.multiple(CudaBackend, run=run, new_stream=new_stream),
        mock.patch.object(Executable, "call_at", counted(Executable.call_at)),
    ):
        yield calls


def observe(check, *arguments):
    """Runs a check, and takes its word that it ran only if a back end saw a call."""
    with finished_calls() as calls:
        name = check(*arguments)
    if name in UNJUDGED:
        return Outcome(name, False)
    return Outcome(name, True) if calls else Outcome("never called", False)


def least_count(share, cases):
    """Gives the count that a share promises, less three standard deviations for chance."""
    return math.ceil(share * cases - 3 * math.sqrt(share * (1 - share) * cases))


class Demand(NamedTuple):
    """Says what share of a route's cases must run, and what share must have one outcome."""

    share: float = 1
    outcome: str | None = None
    outcome_share: float = 0


class Tally:
    """Holds how often each route had each outcome."""

    def __init__(self):
        self.routes = defaultdict(Counter)

    def add(self, route, outcome):
        self.routes[route][outcome] += 1

    def cases(self, route):
        return self.routes[route].total()

    def ran(self, route):
        return sum(count for outcome, count in self.routes[route].items() if outcome.ran)

    def named(self, route, name):
        return sum(count for outcome, count in self.routes[route].items() if outcome.name == name)

    def problems(self, demands):
        """Lists the routes that failed, and those that fell short of their demands."""
        found = []
        for route in self.routes:
            share, name, outcome_share = demands[route]
            least = max(least_count(share, self.cases(route)), 1)
            least_named = least_count(outcome_share, self.cases(route))
            if failures := self.named(route, FAILED):
                found.append(f"{route}: {failures} failed")
            elif self.ran(route) < least:
                found.append(f"{route}: only {self.ran(route)} ran, and at least {least} must")
            elif (count := self.named(route, name)) < least_named:
                found.append(f"{route}: only {count} {name}, and at least {least_named} must be")
        return found

    def __str__(self):
        lines = []
        for route, outcomes in sorted(self.routes.items()):
            parts = ", ".join(f"{count} {name}" for (name, _), count in outcomes.most_common())
            lines.append(f"{route:20} {self.ran(route):4} of {self.cases(route):4} ran: {parts}")
        return "\n".join(lines)
