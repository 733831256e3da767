"""The ways to get a batch's loss and gradients, and the one place that chooses among them."""

import math
from dataclasses import dataclass

from distkge.options import JobOptions
from distkge.support.errors import UserError
from distkge.tables.table import Table
from distkge.training.steps.autograd import AutogradStep
from distkge.training.steps.base import Footprint, Step
from distkge.training.steps.cuda_graph import CudaGraphStep
from distkge.training.steps.fused import FusedStep
from distkge.training.task import Task

# The fastest first. The last supports everything.
STEPS = {"cpu": (FusedStep, AutogradStep), "cuda": (CudaGraphStep, AutogradStep)}
COMPILE_WORK = 5e11  # floats gathered in a run, at which compiling repays its 10 to 30 s


@dataclass(frozen=True)
class StepPlan:
    kind: type[Step]
    footprint: Footprint
    compiled: bool
    description: str


def plan_step(task: Task, job: JobOptions, workspace: int, resident: int) -> StepPlan:
    """The fastest step that supports the task, on a worker that holds `resident` entities."""
    if job.products != "auto" and task.group.device.type != "cpu":
        raise UserError("--products is for a CPU; leave it out, or give --device cpu")
    kinds = STEPS.get(task.group.device.type, (AutogradStep,))
    kind = next(kind for kind in kinds if not kind.obstacle(task))
    steps = task.options.epochs * task.edges / task.options.batch_size
    worth = steps * math.prod(task.shape.entity_ids) * task.options.dim > COMPILE_WORK
    compiled = kind is CudaGraphStep and (worth if job.compile is None else job.compile)
    why = "" if kind is kinds[0] else f" (not {kinds[0].name}: {kinds[0].obstacle(task)})"
    description = "compiled " * compiled + kind.name + kind.detail(task) + why
    return StepPlan(kind, kind.footprint(task, workspace, resident), compiled, description)


def make_step(plan: StepPlan, task: Task, tables: dict[str, Table]) -> Step:
    return plan.kind(task, tables, plan.footprint, plan.compiled)
