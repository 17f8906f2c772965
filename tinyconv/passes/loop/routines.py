"""Lets a target schedule the copies inside a routine's kernel, whose other loops are final."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tinyconv.ir.loops import Body, For, Kernel, Plan, Statement, map_bodies

CopyTemplate = Callable[[Kernel, str], Kernel]
"""Schedules a stage in a kernel that holds nothing else. Its nest may use counters from outside."""


def schedule_copies(kernel: Kernel, outermost: CopyTemplate, in_task: CopyTemplate) -> Kernel:
    """Applies a template to each copy: one to those outside all tasks, and another to the rest."""
    (plan,) = kernel.plans

    def scheduled(statement: Statement, template: CopyTemplate) -> Body:
        if isinstance(statement, For) and (stage := statement.id.stage) in plan.stages:
            return template(replace(kernel, body=(statement,), plans=(Plan(stage),)), stage).body
        return (map_bodies(statement, visit),)

    def visit(body: Body, template: CopyTemplate = in_task) -> Body:
        return tuple(new for statement in body for new in scheduled(statement, template))

    return kernel.with_body(visit(kernel.body, outermost))
