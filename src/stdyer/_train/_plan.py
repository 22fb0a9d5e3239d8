"""Training in rounds of a fixed number of steps."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scvi.train import TrainingPlan
from torch import Tensor

from stdyer._prepare import TrainingSet
from stdyer._utils import Array
from stdyer.module import DomainModule

from ._batches import encode_units

_HISTORY_POINTS_PER_ROUND = 10


@dataclass(frozen=True)
class Schedule:
    """How long and how fast to train. Without `steps_per_round`, a round is one pass over the training units."""

    n_rounds: int
    steps_per_round: int | None
    batch_size: int
    learning_rate: float
    weight_decay: float
    gradient_clip: float
    anneal: bool


class _Loader:
    def __init__(self, batches: Callable[[], Iterator[dict[str, Tensor]]], n_steps: int) -> None:
        self._batches = batches
        self._n_steps = n_steps

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return self._batches()

    def __len__(self) -> int:
        return self._n_steps


class Plan(TrainingPlan):
    """The loop that both methods share. A round is one of Lightning's epochs.

    All ranks draw the same batch and take their share of it. What the caller needs afterwards is kept in buffers,
    because nothing else comes back from forked or spawned ranks.
    """

    terms: tuple[str, ...]

    def __init__(self, module: DomainModule, data: TrainingSet, schedule: Schedule, rng: np.random.Generator) -> None:
        super().__init__(module)
        self.data = data
        self.schedule = schedule
        self.rng = rng
        self.pool = np.arange(len(data.units))
        self.n_steps = schedule.steps_per_round or math.ceil(len(data.units) / schedule.batch_size)
        self.register_buffer("losses", torch.full((schedule.n_rounds * self.n_steps, len(self.terms)), torch.nan))

    @abstractmethod
    def make_batch(self, positions: Array) -> dict[str, Array | Tensor]:
        """The batch for these positions in the training units. Each value has one row for each."""

    @abstractmethod
    def loss_terms(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some of `terms`, among them the "loss" to minimise."""

    def train_dataloader(self) -> _Loader:
        """A loader that reads the plan's state only when a batch is asked for."""
        return _Loader(self._batches, self.n_steps)

    def _batches(self) -> Iterator[dict[str, Tensor]]:
        n_units = len(self.pool)
        size = min(self.schedule.batch_size, n_units)
        order = np.concatenate(
            [self.rng.permutation(self.pool) for _ in range(math.ceil(self.n_steps * size / n_units))]
        )
        for positions in order[: self.n_steps * size].reshape(self.n_steps, size):
            share = positions[self.global_rank :: self.trainer.world_size]
            yield {name: torch.as_tensor(value) for name, value in self.make_batch(share).items()}

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        """One step. Lightning's own logging would cost more than the step does."""
        terms = self.loss_terms(batch)
        columns = [self.terms.index(name) for name in terms]
        self.losses[self.global_step, columns] = torch.stack(list(terms.values())).detach()
        return terms["loss"]

    def on_train_epoch_end(self) -> None:
        """Stop when the numbers are no longer finite."""
        if not all(parameter.isfinite().all() for parameter in self.module.parameters()):
            raise FloatingPointError(
                f"The loss turned NaN in round {self.current_epoch + 1}. Lower `learning_rate`, and check the input "
                "for extreme values."
            )

    def configure_optimizers(self) -> dict[str, object]:
        """Adam, with a rate that first rises and last falls to zero when annealing."""
        schedule = self.schedule
        optimizer = torch.optim.Adam(
            self.module.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
        )
        total = len(self.losses)
        rate = torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda step: min(1, (step + 1) / (0.05 * total), 3 * (1 - step / total)) if schedule.anneal else 1,
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rate, "interval": "step"}}

    def encode(self, network: Callable[[Tensor, Tensor], tuple[Tensor, ...]], units: Array) -> list[Array]:
        """The outputs of `network` on the spatial graph."""
        return encode_units(network, self.device, self.data.inputs, self.data.table, units)

    def history(self) -> pd.DataFrame:
        """The losses, averaged over short stretches of steps."""
        losses = pd.DataFrame(self.losses.cpu().numpy().astype(float), columns=list(self.terms))
        rounds, step = np.divmod(losses.index.to_numpy(), self.n_steps)
        stretch = step // math.ceil(self.n_steps / _HISTORY_POINTS_PER_ROUND)
        losses = losses.dropna(axis=1, how="all").assign(step=losses.index + 1.0, round=rounds + 1.0)
        return losses.groupby([rounds, stretch]).mean().reset_index(drop=True)
