"""Where a run stands, and how its rate falls. With the tables, it is all that a resume needs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distkge.options import ADJUSTABLE, TrainOptions

LEAST_GAIN = 0.0005  # of MRR, for a validation to reset the patience


class Decay(NamedTuple):
    """The share of the full rate falls in a line: from `share` at epoch `start`, to 0 at `end`."""

    start: float
    share: float
    end: int

    def at(self, epoch: float) -> float:
        return self.share * min(1, 1 - (epoch - self.start) / (self.end - self.start))


@dataclass
class Progress:
    epoch: int = 0  # whole epochs done
    updates: int = 0
    goal: dict[str, int] = field(default_factory=dict)  # the ADJUSTABLE options, as last set
    decay: Decay = field(default_factory=lambda: Decay(0, 1.0, 0))  # its end is the run's
    stale: int = 0  # validations since the last gain
    mark: float = 0.0  # the MRR of that gain
    finished: bool = False
    metrics: list[dict[str, Any]] = field(default_factory=list)
    # The epoch under way.
    plan: list[int] = field(default_factory=list)
    window: int = 0
    step: int = 0
    loss: float = 0.0
    edges: int = 0
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self.decay = Decay(*self.decay)

    @property
    def is_over(self) -> bool:
        return self.epoch >= self.decay.end

    def aim(self, options: TrainOptions) -> None:
        """Take up the options' length and patience, if they are new.

        A run that is made longer starts again from the full rate. By its end, its rates then add
        up to those of a run that was that long from the start.
        """
        goal = {name: getattr(options, name) for name in ADJUSTABLE}
        if goal != self.goal:
            self.goal, self.stale, self.mark = goal, 0, 0.0
            if options.epochs != self.decay.end:
                is_longer = options.epochs > self.decay.end
                share = 1.0 if is_longer or self.is_over else self.decay.at(self.epoch)
                self.decay = Decay(self.epoch, share, options.epochs)

    def note_validation(self, mrr: float, options: TrainOptions) -> None:
        """Out of patience, a level rate stops, and a falling one falls for as long again."""
        self.stale += 1
        if mrr > self.mark + LEAST_GAIN:
            self.stale, self.mark = 0, mrr
        end = self.epoch * (1 if options.lr_decay == "none" else 2)
        if 0 < options.patience <= self.stale and end < self.decay.end:
            self.decay = Decay(self.epoch, self.decay.at(self.epoch), end)

    def start_epoch(self) -> None:
        self.window = self.step = self.edges = 0
        self.loss = self.seconds = 0.0
