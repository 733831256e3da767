"""Fits a run into its memory: how many partitions there are, and where the idle ones park."""

import math
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from itertools import product

from distkge.console import say
from distkge.data.dataset import Dataset
from distkge.errors import UserError
from distkge.inference.blocks import Blocks
from distkge.inference.ranking import glance_limit
from distkge.kernels.reference import state_width
from distkge.machine import free_memory
from distkge.models import Model
from distkge.options import JobOptions, TrainOptions
from distkge.parallel.budget import USABLE, budget, overhead, sharing, size, workspaces
from distkge.parallel.group import Group
from distkge.parallel.schedule import Layout
from distkge.parallel.table import PIECE_FLOATS
from distkge.sampling.feed import Feed
from distkge.sampling.known import index_bytes
from distkge.sampling.shape import Shape
from distkge.training.footprint import Footprint

GPU_HOST_BYTES = 4_000_000_000  # of host memory, for a process that drives a GPU
MOST_PLACES = 256  # the disk traffic of an epoch grows with the partitions
OVERLAP_BYTES = 1 << 30  # a partition this large takes long enough to be worth hiding
COMPILE_WORK = 5e11  # floats gathered in a run, at which compiling repays its 10 to 30 s


def relation_optimizer(options: TrainOptions) -> str:
    """Relations are few, so they keep element-wise state."""
    return "adagrad" if options.optimizer == "row-adagrad" else options.optimizer


@dataclass(frozen=True)
class Plan:
    feed: Feed
    entity_widths: tuple[int, int]  # of the values, and of the optimizer state
    relation_widths: tuple[int, int]
    workspace: int  # bytes, which bound the blocks of a step and of a ranking
    step: Footprint
    tensors: int  # their most bytes on a worker's device, in training, ranking or saving
    peak: int  # the same, with all else that the worker keeps there
    parked_in_memory: int = 0  # places
    scratch: str = ""
    compiled: bool = False
    graph: bool = False

    @property
    def place_bytes(self) -> int:
        return 4 * self.feed.entities.capacity * sum(self.entity_widths)

    @property
    def disk(self) -> int:
        layout = self.feed.entities
        return (layout.places - self.parked_in_memory) * self.place_bytes if layout.visitors else 0

    @property
    def signature(self) -> list[int]:
        """Plans with the same signature take the same steps, so an epoch can go on midway."""
        layout = self.feed.entities
        return [layout.workers, layout.places, layout.visitors, layout.overlap, self.feed.windows]

    def describe(self) -> str:
        layout, relations = self.feed.entities, self.feed.relations.count
        table, state = (
            size(4 * (layout.count * of_entity + relations * of_relation))
            for of_entity, of_relation in zip(self.entity_widths, self.relation_widths, strict=True)
        )
        return (
            f"table {table}, optimizer state {state}, {layout.partitions} partitions; each worker"
            f" has {layout.slots} on its device{' and 1 on its way' * layout.staged},"
            f" peak memory about {size(self.peak)},"
            f" parks {size(self.parked_in_memory * self.place_bytes)} in host memory"
            f" and {size(self.disk)} on disk"
        )


def make_plan(
    dataset: Dataset, model: Model, options: TrainOptions, job: JobOptions, group: Group
) -> Plan:
    """Collective: the plan with the fewest partitions that fits every worker."""
    device, allowed, least = group.device, budget(job.memory, group), math.inf
    for layout, workspace in product(_layouts(dataset, options, job, group), workspaces(device)):
        plan = _estimate(dataset, model, options, job, layout, workspace, group)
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
    with group.together():
        if plan.feed.entities.visitors:
            plan = _park(plan, job, group)
    # A softmax over all entities has collectives inside the step.
    whole = (
        device.type == "cuda" and not job.plain and (group.size == 1 or options.negatives != "all")
    )
    shape = plan.feed.shape
    steps = options.epochs * dataset.sizes["train"] / options.batch_size
    worth = steps * math.prod(shape.entity_ids) * options.dim > COMPILE_WORK
    compiled = worth if job.compile is None else job.compile
    return replace(plan, compiled=whole and compiled, graph=whole)


def _no_parking(options: TrainOptions) -> str:
    if options.negatives == "all":
        return "--negatives all needs every row on a device; a sampled softmax does not"
    if options.degree_negatives:
        return "--degree-negatives needs every row on a device; uniform negatives do not"
    return ""


def _layouts(
    dataset: Dataset, options: TrainOptions, job: JobOptions, group: Group
) -> list[Layout]:
    """The layouts that the options allow, from the fastest to the smallest."""
    count, workers = dataset.entities, group.size
    large = 4 * options.dim * count / (2 * workers) >= OVERLAP_BYTES and not _no_parking(options)
    overlap = workers > 1 and (large if job.overlap is None else job.overlap)
    if job.partitions and (
        job.partitions % (2 * workers) or job.partitions > MOST_PLACES * workers
    ):
        raise UserError(
            f"--partitions must be a multiple of {2 * workers}, twice the workers,"
            f" and at most {MOST_PLACES * workers}"
        )
    whole = Layout(count, workers, 4 if overlap else 2, overlap=overlap)
    places = job.partitions and job.partitions // workers
    if places == 2 and job.overlap and workers > 1:
        raise UserError(f"--overlap needs --partitions {4 * workers} or more")
    if (overlap or (places and places > 2)) and _no_parking(options):
        raise UserError(f"{_no_parking(options)}, with --overlap or with more --partitions")
    if places == 2:
        return [Layout(count, workers, 2)]
    if count < 4 * workers and (overlap or places):
        raise UserError(f"{count} entities are too few for --overlap or for more --partitions")

    def parked(places: int, staged: bool) -> Layout:
        """The visitors take half as much room as a partition."""
        visitors = Layout(count, workers, places).capacity // 2 // (places - 2)
        return Layout(count, workers, places, max(1, visitors), overlap, staged)

    # A CPU's copies to the page cache would only take a core from the compute.
    stagings = [group.device.type != "cpu", False] if job.overlap is None else [job.overlap]
    if places:
        return [parked(places, staged) for staged in dict.fromkeys(stagings)]
    most = 0 if _no_parking(options) else min(MOST_PLACES, count // workers)
    return [whole, *(parked(places, stagings[0]) for places in range(4, most + 1, 2))]


def _estimate(
    dataset: Dataset,
    model: Model,
    options: TrainOptions,
    job: JobOptions,
    layout: Layout,
    workspace: int,
    group: Group,
) -> Plan:
    device, edges, is_cpu = group.device, dataset.sizes["train"], group.device.type == "cpu"
    shape = Shape.of(options, dataset.relations, layout.workers)
    feed = Feed.of(shape, layout, edges, options.mask == "known", "cpu" if is_cpu else "cuda")
    dim, width = model.dim, model.relation_width
    of_entity = dim, state_width(options.optimizer, dim)
    of_relation = width, state_width(relation_optimizer(options), width)
    floats = layout.rows * (sum(of_entity) + 1) + feed.relations.rows * (sum(of_relation) + 1)
    floats += layout.staging * sum(of_entity) + dim + width
    floats += 4 * (len(feed.entity_inbox) * dim + len(feed.relation_inbox) * width)
    step = Footprint.of(
        shape, model, options, device, job.plain, workspace, layout.workers, layout.rows
    )

    # Rows are loaded, moved and saved a few pieces at a time.
    largest = max(layout.capacity * max(of_entity), feed.relations.rows * max(of_relation))
    moving = 4 * min(largest, max(PIECE_FLOATS, *of_relation)) * (4 if layout.visitors else 3)
    blocks = Blocks(model, device, job.plain, workspace)
    span = min(layout.capacity, max(1, PIECE_FLOATS // max(of_entity)))
    limits = {"valid": options.valid_triples, "test": glance_limit(options, dataset)}
    valid, test = (
        blocks.peak(2 * min(limit, dataset.sizes[split]), 2 * dataset.relations, span)
        * bool(options.eval_every)
        for split, limit in limits.items()
    )
    # A CUDA graph keeps its memory between steps. The final test comes after the tables have gone.
    between = max(moving, valid + moving * bool(layout.visitors))
    tensors = max(4 * floats + step.bytes + 2 * feed.block_bytes + between, test)
    peak = overhead(group) + tensors
    if is_cpu:
        peak += feed.host_bytes + 8 * dataset.entities * bool(options.degree_negatives)
        if options.mask == "known" or options.frequency_weights:
            peak += index_bytes(edges, layout)
    return Plan(feed, of_entity, of_relation, workspace, step, tensors, peak)


def _park(plan: Plan, job: JobOptions, group: Group) -> Plan:
    if group.device.type != "cpu":
        spare = USABLE * free_memory() / group.local_size - GPU_HOST_BYTES - plan.feed.host_bytes
        places = min(plan.feed.entities.places, max(0, int(spare // plan.place_bytes)))
        plan = replace(plan, parked_in_memory=places)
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
