"""Fits a run into its memory: how many partitions there are, and where the idle ones park."""

import math
import os
import shutil
import tempfile
from dataclasses import dataclass, replace

import torch
from tqdm import tqdm

from distkge.data.dataset import Dataset
from distkge.declare import parse_size
from distkge.errors import UserError
from distkge.kernels.reference import Comparator, state_width
from distkge.machine import free_memory
from distkge.models import Model
from distkge.options import JobOptions, TrainOptions
from distkge.parallel.group import Group
from distkge.parallel.schedule import Layout
from distkge.sampling.feed import Feed
from distkge.sampling.known import index_bytes
from distkge.sampling.shape import Shape
from distkge.training.contest import BLOCK_FLOATS
from distkge.training.step import slice_chunks

# Python, torch and numba; and the pieces that pass through as rows are moved, ranked or saved.
BASE_BYTES = {"cpu": 700_000_000, "cuda": 3_000_000_000}
GPU_HOST_BYTES = 4_000_000_000  # of host memory, for a process that drives a GPU
USABLE = 0.9  # of the free memory, by default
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
    peak: int  # bytes on a worker's device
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


def size(count: float) -> str:
    return tqdm.format_sizeof(count, "B") if count else "0B"


def make_plan(
    dataset: Dataset, model: Model, options: TrainOptions, job: JobOptions, group: Group
) -> Plan:
    """Collective: the plan with the fewest partitions that fits every worker."""
    device = group.device
    budget = -group.max(-_budget(job, group))
    plans = (
        _estimate(dataset, model, options, layout, device.type)
        for layout in _layouts(dataset, options, job, group)
    )
    least = math.inf
    for plan in plans:
        least = min(least, plan.peak)
        if plan.peak <= budget:
            break
    else:
        raise UserError(
            f"this run needs about {size(least)} on each worker, and has {size(budget)}; use"
            f" --memory {math.ceil(least / 1e6)}MB, more workers, or a smaller --dim,"
            " --batch-size or --negatives"
            + (f" ({_no_parking(options)})" if _no_parking(options) else "")
        )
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


def _budget(job: JobOptions, group: Group) -> int:
    if job.memory:
        return parse_size(job.memory)
    if group.device.type == "cpu":
        return int(USABLE * free_memory() / group.local_size)
    sharing = -(-group.local_size // torch.cuda.device_count())
    free = torch.cuda.mem_get_info(group.device)[0] + torch.cuda.memory_reserved(group.device)
    return int(USABLE * free / sharing)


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
    stagings = [group.device.type == "cuda", False] if job.overlap is None else [job.overlap]
    if places:
        return [parked(places, staged) for staged in dict.fromkeys(stagings)]
    most = 0 if _no_parking(options) else min(MOST_PLACES, count // workers)
    return [whole, *(parked(places, stagings[0]) for places in range(4, most + 1, 2))]


def _estimate(
    dataset: Dataset, model: Model, options: TrainOptions, layout: Layout, device: str
) -> Plan:
    shape, edges = Shape.of(options, dataset.relations, layout.workers), dataset.sizes["train"]
    feed = Feed.of(shape, layout, edges, options.mask == "known", device)
    dim, width = model.dim, model.relation_width
    of_entity = dim, state_width(options.optimizer, dim)
    of_relation = width, state_width(relation_optimizer(options), width)
    floats = layout.rows * (sum(of_entity) + 1) + feed.relations.rows * sum(of_relation)
    floats += layout.staging * sum(of_entity)
    floats += 4 * (len(feed.entity_inbox) * dim + len(feed.relation_inbox) * width)

    # The step: gathered rows, their gradients and what lies between; and the scores.
    gathered = math.prod(shape.entity_ids) * dim + math.prod(shape.relation_ids) * width
    scores = 2 * shape.edges * shape.negatives
    fused = device == "cuda" and options.loss == "softmax" and model.comparator == Comparator.DOT
    seen = model.transforms * shape.draws * shape.tiles * dim
    share = slice_chunks(shape, model, device) / shape.chunks
    floats += 3 * gathered + int(share * (8 * gathered + (2 if fused else 6) * scores + 6 * seen))
    floats += 4 * shape.with_all_relations * shape.relation_rows * (2 * shape.edges + width)
    if not shape.negatives:
        scores = 2 * shape.edges * layout.workers * layout.rows
        floats += 4 * layout.rows * dim + 4 * min(scores, BLOCK_FLOATS[device])
    peak = BASE_BYTES[device] + 4 * floats
    if device == "cpu":
        peak += feed.host_bytes + 8 * dataset.entities * bool(options.degree_negatives)
        if options.mask == "known" or options.frequency_weights:
            peak += index_bytes(edges, layout)
    return Plan(feed, of_entity, of_relation, peak)


def _park(plan: Plan, job: JobOptions, group: Group) -> Plan:
    if group.device.type == "cuda":
        spare = USABLE * free_memory() / group.local_size - GPU_HOST_BYTES - plan.feed.host_bytes
        places = min(plan.feed.entities.places, max(0, int(spare // plan.place_bytes)))
        plan = replace(plan, parked_in_memory=places)
    # /tmp is often in memory, and /var/tmp is not.
    usual = "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK) else None
    scratch = job.scratch or usual or tempfile.gettempdir()
    if not os.path.isdir(scratch):
        raise UserError(f"--scratch {scratch} is not a local folder")
    needed, free = plan.disk * group.local_size, shutil.disk_usage(scratch).free
    if needed > free:
        raise UserError(
            f"parked partitions need {size(needed)} in {scratch}, which has {size(free)} free;"
            " choose another --scratch, or use --optimizer row-adagrad"
        )
    return replace(plan, scratch=scratch)
