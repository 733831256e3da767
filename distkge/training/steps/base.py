"""What a step is."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from distkge.kernels.reference import SparseGradient
from distkge.sampling.batches import Batch
from distkge.tables.table import Table
from distkge.training.task import Task

Gradients = tuple[Tensor, dict[str, SparseGradient]]  # the loss, and the gradient of each table


class Footprint(NamedTuple):
    """How a step is cut up to fit a workspace, and the memory that it then takes on the device."""

    chunks: int  # that are differentiated at once
    block: int  # rows that a softmax over all entities scores at once
    bytes: int


@dataclass(eq=False)
class Step:
    name: ClassVar[str]
    task: Task
    tables: dict[str, Table]
    sizes: Footprint
    compiled: bool

    def __post_init__(self) -> None:
        """Make the buffers that the steps share."""

    @staticmethod
    def obstacle(task: Task) -> str:
        """Why this step cannot do the task; empty if it can."""
        return ""

    @staticmethod
    def detail(task: Task) -> str:
        """What the plan says after the step's name."""
        return ""

    @staticmethod
    def footprint(task: Task, workspace: int, resident: int) -> Footprint:
        raise NotImplementedError

    def __call__(self, batch: Batch) -> Gradients:
        """It reads the tables and changes no row. The result is good until the next call."""
        raise NotImplementedError
