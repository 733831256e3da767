"""A model's own parameters and buffers. Every worker has them all, and takes the same step."""

from types import ModuleType

import torch
from torch import Tensor

from distkge.optim import state_width
from distkge.parallel.group import Group
from distkge.support.errors import UserError

WIDTH = 256  # the parameters lie end to end in rows of a table, which the optimizers' kernels take
STATE_KEY = "optimizer state"  # beside the model's keys, which have no spaces


class Parameters:
    """Collective. It moves the model to the device, and makes its parameters views of `values`."""

    def __init__(
        self, model: torch.nn.Module, optimizer: str, kernels: ModuleType, group: Group
    ) -> None:
        self._model, self._optimizer = model.to(group.device), optimizer
        self._kernels, self._group = kernels, group
        self.trained = [one for one in model.parameters() if one.requires_grad]
        sizes = [one.numel() for one in self.trained]
        rows = -(-sum(sizes) // WIDTH)
        self._values, self._gradient, self._state = (
            torch.zeros(rows, width, dtype=torch.float32, device=group.device)
            for width in (WIDTH, WIDTH, state_width(optimizer, WIDTH))
        )
        self._rows, self._marks = torch.arange(rows, dtype=torch.int32, device=group.device).repeat(
            2, 1
        )
        values, gradients = (
            x.view(-1)[: sum(sizes)].split(sizes) for x in (self._values, self._gradient)
        )
        self._gradients = [x.view_as(one) for x, one in zip(gradients, self.trained, strict=True)]
        for one, view in zip(self.trained, values, strict=True):
            one.data = view.view_as(one).copy_(one.detach())
        for one in model.state_dict().values():  # all start as rank 0 does
            one.copy_(group.sum(torch.zeros_like(one) if group.rank else one.clone()))

    @staticmethod
    def bytes_of(model: torch.nn.Module) -> int:
        """The values, two gradients and the state; and a copy to score with, in float64."""
        return 32 * sum(one.numel() for one in model.state_dict().values())

    def add(self, gradients: list[Tensor | None], is_first: bool) -> None:
        """Those of the `trained` parameters, from one part of a step."""
        if is_first and self.trained:
            self._gradient.zero_()
        for total, gradient in zip(self._gradients, gradients, strict=True):
            if gradient is not None:
                total.add_(gradient)

    def update(self, rate: float) -> None:
        """Step by all workers' gradients. Buffers, such as a batch norm's, become their mean."""
        group = self._group
        if self.trained:
            parts = [(self._rows, group.sum(self._gradient))]  # all-reduce
            table = self._values, self._state
            self._kernels.update_rows(self._optimizer, *table, parts, rate, self._marks)
        for one in self._model.buffers() if group.size > 1 else ():
            if one.is_floating_point():
                one.copy_(group.sum(one.double()) / group.size)

    def saved(self, with_state: bool) -> dict[str, dict[str, Tensor]]:
        """Copies on the host, of `parameters` and `parameters.state`, if there are any."""
        state = {STATE_KEY: self._state} if with_state and self._state.numel() else {}
        return {
            part: {name: one.to("cpu", copy=True) for name, one in found.items()}
            for part, found in (
                ("parameters", self._model.state_dict()),
                ("parameters.state", state),
            )
            if found
        }

    def load(self, saved: dict[str, Tensor]) -> None:
        load_parameters(self._model, saved)
        if STATE_KEY in saved:
            self._state.copy_(saved[STATE_KEY])


def load_parameters(model: torch.nn.Module, saved: dict[str, Tensor]) -> None:
    try:
        model.load_state_dict({name: one for name, one in saved.items() if name != STATE_KEY})
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise UserError(
            f"{type(model).__name__} has other parameters than were saved: {cause}"
        ) from None
