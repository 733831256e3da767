"""Fits a run into its memory: how many partitions there are, and where the idle ones park."""

import math
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from itertools import product

from distkge.data.dataset import Dataset
from distkge.inference.plan import ScoringPlan
from distkge.inference.ranking import quick_test_size
from distkge.optim import OPTIMIZERS
from distkge.options import JobOptions, TrainOptions
from distkge.parallel.budget import USABLE, budget, overhead, sharing, size, workspaces
from distkge.parallel.group import Group
from distkge.parallel.hubs import least_hubs
from distkge.parallel.schedule import Partitioning
from distkge.sampling.plan import SamplerPlan
from distkge.support.console import say
from distkge.support.errors import UserError
from distkge.support.machine import free_memory
from distkge.tables.parameters import Parameters
from distkge.tables.spec import TableSpec
from distkge.training.steps import StepPlan, plan_step
from distkge.training.task import Task

GPU_HOST_BYTES = 4_000_000_000  # of host memory, for a process that drives a GPU
MOST_PER_WORKER = 256  # the disk traffic of an epoch grows with the partitions
LEAST_EDGES = 4096, 256  # of a worker in a step, on a card and on a CPU, to outlast its launches
MOST_HUBS = 1 / 8  # of the entities, while partitions park


@dataclass(frozen=True)
class Plan:
    tables: dict[str, TableSpec]
    sampling: SamplerPlan
    step: StepPlan
    workspace: int  # bytes, which bound the blocks of a step and of a ranking
    tensors: int  # their most bytes on a worker's device, in training, ranking or saving
    peak: int  # the same, with all else that the worker keeps there
    delay: bool  # whether the exchange runs a step behind the compute
    saves_behind: bool = False  # whether the host has room for a copy of the tables, to save
    parked_in_memory: int = 0  # partitions of a worker
    scratch: str = ""

    @property
    def layout(self) -> Partitioning:
        return self.sampling.entities

    @property
    def partition_bytes(self) -> int:
        return self.layout.capacity * self.tables["entities"].row_bytes

    @property
    def saved_bytes(self) -> int:
        """Of a worker's rows and their state."""
        specs = self.tables.values()
        return sum(x.layout.per_worker * x.layout.capacity * x.row_bytes for x in specs)

    @property
    def disk(self) -> int:
        on_disk = self.layout.per_worker - self.parked_in_memory
        return on_disk * self.partition_bytes if self.layout.sample else 0

    @property
    def signature(self) -> list[int]:
        """Plans with the same signature take the same steps, so an epoch can go on midway."""
        layout = self.layout
        return [
            layout.workers,
            layout.per_worker,
            layout.sample,
            layout.hub_rows,
            self.sampling.windows,
        ]

    def describe(self) -> str:
        layout, specs = self.layout, self.tables.values()
        table, state = (size(sum(4 * x.layout.count * x.widths[i] for x in specs)) for i in (0, 1))
        placement = "all in memory"
        exchange = f" edges go to their rarer end{', rows travel behind the compute' * self.delay};"
        if layout.sample:
            placement = (
                f"each worker has {layout.slots} and {layout.hub_rows:,} hubs on its device"
                f"{' and 1 on its way' * layout.staged},"
                f" parks {size(self.parked_in_memory * self.partition_bytes)} in host memory"
                f" and {size(self.disk)} on disk"
            )
        return (
            f"table {table}, optimizer state {state}, {layout.partitions} partitions, {placement};"
            f"{exchange * (layout.workers > 1)}"
            f" peak memory about {size(self.peak)}; step: {self.step.description}"
        )


def make_plan(dataset: Dataset, task: Task, job: JobOptions) -> Plan:
    """Collective: the plan with the fewest partitions that fits every worker."""
    options, group = task.options, task.group
    allowed, least = budget(job.memory, group), math.inf
    for layout, workspace in product(_layouts(task, job), workspaces(group.device)):
        plan = _estimate(dataset, task, job, layout, workspace)
        least = min(least, plan.peak)
        if plan.peak <= allowed:
            break
    else:
        workers = "fewer workers to a card" if sharing(group) > 1 else "more workers"
        raise UserError(
            f"this run needs about {size(least)} on each worker, and has {size(allowed)}; use"
            f" --memory {math.ceil(least / 1e6)}MB, {workers}, or a smaller --dim,"
            " --batch-size or --negatives"
            + (f" ({_no_parking(options)})" if _no_parking(options) else "")
        )
    if sharing(group) > 1:
        say("several workers share a card, so every step passes through the host; one is faster")
    if group.size > 1 and task.shape.edges < (least := LEAST_EDGES[group.device.type == "cpu"]):
        say(
            f"a worker has {task.shape.edges:,} edges in a step, too few to repay its exchange;"
            f" fewer workers or --batch-size {least * group.size} would train faster"
        )
    with group.sharing_errors():
        plan = _park(plan, job, group) if plan.layout.sample else plan
    return _with_saving(plan, allowed, group)


def _with_saving(plan: Plan, allowed: int, group: Group) -> Plan:
    """Collective: save behind training if every worker's host has room for a copy of its rows."""
    is_cpu = group.device.type == "cpu"
    room = allowed - plan.peak if is_cpu else _host_room(plan, group)
    if group.max(int(plan.saved_bytes > room - plan.parked_in_memory * plan.partition_bytes)):
        return plan
    return replace(plan, saves_behind=True, peak=plan.peak + plan.saved_bytes * is_cpu)


def _host_room(plan: Plan, group: Group) -> float:
    """The host memory that is left to a worker on a card."""
    return USABLE * free_memory() / group.local_size - GPU_HOST_BYTES - plan.sampling.host_bytes


def _no_parking(options: TrainOptions) -> str:
    if options.negatives == "all":
        return "--negatives all needs every row on a device; a sampled softmax does not"
    if options.degree_negatives:
        return "--degree-negatives needs every row on a device; uniform negatives do not"
    return ""


def _layouts(task: Task, job: JobOptions) -> list[Partitioning]:
    """The layouts that the options allow, from the fastest to the smallest."""
    count, workers, obstacle = task.entities, task.group.size, _no_parking(task.options)
    if job.partitions not in (None, *range(0, MOST_PER_WORKER * workers + 1, 2 * workers)):
        raise UserError(
            f"--partitions must be a multiple of {2 * workers}, twice the workers,"
            f" and at most {MOST_PER_WORKER * workers}"
        )

    def parked(per_worker: int, staged: bool) -> Partitioning:
        """Samples take the room of half a partition; hubs that of two, or a few thousand rows."""
        capacity = Partitioning(count, workers, per_worker).capacity
        hubs = min(2 * capacity, math.ceil(MOST_HUBS * count / workers))
        hubs = max(hubs, least_hubs(count) // workers)
        return Partitioning(
            count, workers, per_worker, max(1, capacity // 2 // (per_worker - 2)), hubs, staged
        )

    # A CPU's copies to the page cache would only take a core from the compute.
    stagings = [task.group.device.type != "cpu", False] if job.overlap is None else [job.overlap]
    whole = Partitioning(count, workers, 2)
    if not job.partitions:
        most = 0 if obstacle else min(MOST_PER_WORKER, count // workers)
        return [whole, *(parked(per_worker, stagings[0]) for per_worker in range(4, most + 1, 2))]
    if job.partitions == whole.partitions:
        return [whole]
    if obstacle or count < 4 * workers:
        raise UserError(f"{obstacle or f'{count} entities are too few'}, with more --partitions")
    return [parked(job.partitions // workers, staged) for staged in dict.fromkeys(stagings)]


def _tables(task: Task, sampling: SamplerPlan) -> dict[str, TableSpec]:
    model, options = task.model, task.options
    optimizer = OPTIMIZERS[options.optimizer].for_relations or options.optimizer
    entities = model.dim, options.optimizer, options.lr, model.init_entities
    relations = model.relation_width, optimizer, options.relation_lr, model.init_relations
    return {
        "entities": TableSpec(sampling.entities, *entities, sampling.entity_inbox),
        "relations": TableSpec(sampling.relations, *relations, sampling.relation_inbox),
    }


def _estimate(
    dataset: Dataset, task: Task, job: JobOptions, layout: Partitioning, workspace: int
) -> Plan:
    options, group, edges = task.options, task.group, task.edges
    is_cpu = group.device.type == "cpu"
    sampling = SamplerPlan.of(task.shape, layout, edges, options, is_cpu)
    tables, step = _tables(task, sampling), plan_step(task, job, workspace, layout.rows)

    # Rows are loaded, moved and saved a few pieces at a time.
    piece = max(min(x.layout.capacity, x.piece) * max(x.widths) for x in tables.values())
    moving = 4 * piece * (4 if layout.sample else 3)
    blocks = ScoringPlan(task.model, group.device, job.plain, workspace)
    span = min(layout.capacity, tables["entities"].piece)
    sample = min(options.valid_triples, dataset.sizes["valid"])
    valid, test = (
        blocks.peak(2 * count, 2 * dataset.relations, span) * bool(options.eval_every)
        for count in (
            sample,
            sample + min(quick_test_size(options, dataset), dataset.sizes["test"]),
        )
    )
    # A CUDA graph keeps its memory between steps. The final test comes after the tables have gone.
    held = sum(spec.device_bytes for spec in tables.values()) + 2 * sampling.block_bytes
    between = max(moving, valid + moving * bool(layout.sample))
    tensors = max(held + step.footprint.bytes + between, test) + Parameters.bytes_of(task.model)
    peak = overhead(group) + tensors + sampling.host_bytes * is_cpu
    delay = is_delayed(options, group)
    return Plan(tables, sampling, step, workspace, tensors, peak, delay)


def is_delayed(options: TrainOptions, group: Group) -> bool:
    """By default, wherever an exchange would keep the compute waiting: not in shared memory."""
    shows = group.device.type != "cpu" or not group.is_one_node
    return group.size > 1 and (shows if options.delay is None else options.delay)


def _park(plan: Plan, job: JobOptions, group: Group) -> Plan:
    if group.device.type != "cpu":
        spare = _host_room(plan, group)
        per_worker = min(plan.layout.per_worker, max(0, int(spare // plan.partition_bytes)))
        plan = replace(plan, parked_in_memory=per_worker)
    # /tmp is often in memory, and /var/tmp is not.
    usual = "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK) else None
    scratch = os.path.expanduser(job.scratch or usual or tempfile.gettempdir())
    if not os.path.isdir(scratch):
        raise UserError(f"--scratch {scratch} is not a local folder")
    needed, free = plan.disk * group.local_size, shutil.disk_usage(scratch).free
    if needed > free:
        raise UserError(
            f"parked partitions need {size(needed)} in {scratch}, which has {size(free)} free;"
            " choose another --scratch, or use --optimizer row-adagrad"
        )
    return replace(plan, scratch=scratch)
