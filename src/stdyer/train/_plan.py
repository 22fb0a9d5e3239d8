"""Training in rounds of a fixed number of steps."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from scvi.train import TrainingPlan
from torch import Tensor

from stdyer._settings import Settings
from stdyer._utils import Array
from stdyer.module import DomainModule

from ._data import TrainingSet, map_windows

_HISTORY_POINTS_PER_ROUND = 10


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

    Parameters
    ----------
    module
        The network.
    data
        The units to train on, with their features and graph.
    settings
        The model's settings.
    rounds
        The rounds that this plan runs, of all those of the fit.
    rng
        Draws the batches.
    plan_kwargs
        Those of scvi-tools' `TrainingPlan`, such as `lr`, `weight_decay`, `eps` and `optimizer`.
    """

    terms: tuple[str, ...]

    def __init__(
        self,
        module: DomainModule,
        data: TrainingSet,
        settings: Settings,
        rounds: range,
        rng: np.random.Generator,
        **plan_kwargs: Any,
    ) -> None:
        defaults = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay, "eps": 1e-8}
        super().__init__(module, **defaults | plan_kwargs)
        if self.reduce_lr_on_plateau:
            raise ValueError("`reduce_lr_on_plateau` needs a validation set, and there is none. Use `anneal`.")
        self.data = data
        self.settings = settings
        self.rounds = rounds
        self.rng = rng
        self.pool = np.arange(len(data.units))
        self.n_steps = settings.steps_per_round or math.ceil(len(data.units) / settings.batch_size)
        self.register_buffer("losses", torch.full((len(rounds), self.n_steps, len(self.terms)), torch.nan))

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
        size = min(self.settings.batch_size, n_units)
        order = np.concatenate(
            [self.rng.permutation(self.pool) for _ in range(math.ceil(self.n_steps * size / n_units))]
        )
        for positions in order[: self.n_steps * size].reshape(self.n_steps, size):
            share = positions[self.global_rank :: self.trainer.world_size]
            yield {name: torch.as_tensor(value) for name, value in self.make_batch(share).items()}

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        """One step. Logging it would cost more than the step does, so only rounds are logged."""
        terms = self.loss_terms(batch)
        columns = [self.terms.index(name) for name in terms]
        self.losses[self.current_epoch, batch_idx, columns] = torch.stack(list(terms.values())).detach()
        if batch_idx + 1 == self.trainer.num_training_batches:
            means = dict(zip(self.terms, self.losses[self.current_epoch].nanmean(dim=0), strict=True))
            logged = {"train_loss" if name == "loss" else f"{name}_train": means[name] for name in terms}
            logged["step"] = self.losses.new_tensor(self.rounds[self.current_epoch])
            self.log_dict(logged, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        return terms["loss"]

    def on_train_epoch_end(self) -> None:
        """Stop when the numbers are no longer finite."""
        if not all(parameter.isfinite().all() for parameter in self.module.parameters()):
            raise FloatingPointError(
                f"The loss turned NaN in round {self.rounds[self.current_epoch] + 1}. Lower `learning_rate`, and check "
                "the input for extreme values."
            )

    def configure_optimizers(self) -> dict[str, object]:
        """Adam, with a rate that first rises and last falls to zero when annealing."""
        if self.optimizer_name == "Adam":
            optimizer = torch.optim.Adam(
                self.module.parameters(), self.lr, eps=self.eps, weight_decay=self.weight_decay, fused=True
            )
        else:
            optimizer = self.get_optimizer_creator()(self.module.parameters())
        total = len(self.rounds) * self.n_steps
        rate = torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda step: min(1, (step + 1) / (0.05 * total), 3 * (1 - step / total)) if self.settings.anneal else 1,
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rate, "interval": "step"}}

    def encode(self, function: Callable[..., tuple[Tensor, ...]], units: Array) -> list[Array]:
        """The outputs of `function` on the spatial graph."""
        return map_windows(function, self.module.device, self.data.inputs, self.data.neighbors, units)

    def history(self) -> pd.DataFrame:
        """The losses of the steps that ran, averaged over short stretches."""
        losses = pd.DataFrame(self.losses.flatten(end_dim=1).cpu().numpy().astype(float), columns=list(self.terms))
        steps = losses.index.to_numpy() + self.rounds.start * self.n_steps
        rounds, step = np.divmod(steps, self.n_steps)
        stretch = step // math.ceil(self.n_steps / _HISTORY_POINTS_PER_ROUND)
        losses = losses.dropna(axis=1, how="all").assign(step=steps + 1.0, round=rounds + 1.0)
        return losses.groupby([rounds, stretch]).mean().dropna(subset="loss").reset_index(drop=True)
