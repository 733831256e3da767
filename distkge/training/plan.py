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
from distkge.parallel.schedule import Partitioning
from distkge.sampling.known import index_bytes
from distkge.sampling.plan import SamplerPlan
from distkge.support.console import say
from distkge.support.errors import UserError
from distkge.support.machine import free_memory
from distkge.tables.spec import TableSpec
from distkge.training.steps import StepPlan, plan_step
from distkge.training.task import Task

GPU_HOST_BYTES = 4_000_000_000  # of host memory, for a process that drives a GPU
MOST_PER_WORKER = 256  # the disk traffic of an epoch grows with the partitions
OVERLAP_BYTES = 1 << 30  # a partition this large takes long enough to be worth hiding


@dataclass(frozen=True)
class Plan:
    tables: dict[str, TableSpec]
    sampling: SamplerPlan
    step: StepPlan
    workspace: int  # bytes, which bound the blocks of a step and of a ranking
    tensors: int  # their most bytes on a worker's device, in training, ranking or saving
    peak: int  # the same, with all else that the worker keeps there
    parked_in_memory: int = 0  # partitions of a worker
    scratch: str = ""

    @property
    def layout(self) -> Partitioning:
        return self.sampling.entities

    @property
    def partition_bytes(self) -> int:
        return self.layout.capacity * self.tables["entities"].row_bytes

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
            layout.overlap,
            self.sampling.windows,
        ]

    def describe(self) -> str:
        layout, specs = self.layout, self.tables.values()
        table, state = (size(sum(4 * x.layout.count * x.widths[i] for x in specs)) for i in (0, 1))
        return (
            f"table {table}, optimizer state {state}, {layout.partitions} partitions; each worker"
            f" has {layout.slots} on its device{' and 1 on its way' * layout.staged},"
            f" peak memory about {size(self.peak)},"
            f" parks {size(self.parked_in_memory * self.partition_bytes)} in host memory"
            f" and {size(self.disk)} on disk; step: {self.step.description}"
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
    with group.sharing_errors():
        return _park(plan, job, group) if plan.layout.sample else plan


def _no_parking(options: TrainOptions) -> str:
    if options.negatives == "all":
        return "--negatives all needs every row on a device; a sampled softmax does not"
    if options.degree_negatives:
        return "--degree-negatives needs every row on a device; uniform negatives do not"
    return ""


def _layouts(task: Task, job: JobOptions) -> list[Partitioning]:
    """The layouts that the options allow, from the fastest to the smallest."""
    options, group, count, workers = task.options, task.group, task.entities, task.group.size
    large = 4 * options.dim * count / (2 * workers) >= OVERLAP_BYTES and not _no_parking(options)
    overlap = workers > 1 and (large if job.overlap is None else job.overlap)
    if job.partitions not in (None, *range(0, MOST_PER_WORKER * workers + 1, 2 * workers)):
        raise UserError(
            f"--partitions must be a multiple of {2 * workers}, twice the workers,"
            f" and at most {MOST_PER_WORKER * workers}"
        )
    whole = Partitioning(count, workers, 4 if overlap else 2, overlap=overlap)
    per_worker = job.partitions and job.partitions // workers
    if per_worker == 2 and job.overlap and workers > 1:
        raise UserError(f"--overlap needs --partitions {4 * workers} or more")
    if (overlap or (per_worker and per_worker > 2)) and _no_parking(options):
        raise UserError(f"{_no_parking(options)}, with --overlap or with more --partitions")
    if per_worker == 2:
        return [Partitioning(count, workers, 2)]
    if count < 4 * workers and (overlap or per_worker):
        raise UserError(f"{count} entities are too few for --overlap or for more --partitions")

    def parked(per_worker: int, staged: bool) -> Partitioning:
        """The samples take half as much room as a partition."""
        sample = Partitioning(count, workers, per_worker).capacity // 2 // (per_worker - 2)
        return Partitioning(count, workers, per_worker, max(1, sample), overlap, staged)

    # A CPU's copies to the page cache would only take a core from the compute.
    stagings = [group.device.type != "cpu", False] if job.overlap is None else [job.overlap]
    if per_worker:
        return [parked(per_worker, staged) for staged in dict.fromkeys(stagings)]
    most = 0 if _no_parking(options) else min(MOST_PER_WORKER, count // workers)
    return [whole, *(parked(per_worker, stagings[0]) for per_worker in range(4, most + 1, 2))]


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
    sampling = SamplerPlan.of(task.shape, layout, edges, options.mask == "known", is_cpu)
    tables, step = _tables(task, sampling), plan_step(task, job, workspace, layout.rows)

    # Rows are loaded, moved and saved a few pieces at a time.
    piece = max(min(x.layout.capacity, x.piece) * max(x.widths) for x in tables.values())
    moving = 4 * piece * (4 if layout.sample else 3)
    blocks = ScoringPlan(task.model, group.device, job.plain, workspace)
    span = min(layout.capacity, tables["entities"].piece)
    limits = {"valid": options.valid_triples, "test": quick_test_size(options, dataset)}
    valid, test = (
        blocks.peak(2 * min(limit, dataset.sizes[split]), 2 * dataset.relations, span)
        * bool(options.eval_every)
        for split, limit in limits.items()
    )
    # A CUDA graph keeps its memory between steps. The final test comes after the tables have gone.
    held = sum(spec.device_bytes for spec in tables.values()) + 2 * sampling.block_bytes
    between = max(moving, valid + moving * bool(layout.sample))
    tensors = max(held + step.footprint.bytes + between, test)
    peak = overhead(group) + tensors
    if is_cpu:
        peak += sampling.host_bytes + 8 * dataset.entities * bool(options.degree_negatives)
        if options.mask == "known" or options.frequency_weights:
            peak += index_bytes(edges, layout)
    return Plan(tables, sampling, step, workspace, tensors, peak)


def _park(plan: Plan, job: JobOptions, group: Group) -> Plan:
    if group.device.type != "cpu":
        spare = USABLE * free_memory() / group.local_size - GPU_HOST_BYTES
        spare -= plan.sampling.host_bytes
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
