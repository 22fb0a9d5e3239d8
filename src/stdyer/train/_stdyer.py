"""The three stages of stDyer."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn import functional

from stdyer._features import FactorInputs
from stdyer._graph import incoming_edges, positions_among, reached, rewire, window_mean, with_self
from stdyer._mixture import softmax_columns, tied_gaussians
from stdyer._partition import Partition
from stdyer._settings import StDyerSettings
from stdyer._utils import Array
from stdyer.module import StDyerModule

from ._data import TrainingSet, window_tensors
from ._plan import Plan

_N_VOTERS = 6
_SURE = 0.999


class StDyerPlan(Plan):
    """Reconstruct, teach q(y) the `partition`, then train the full objective on the dynamic graph.

    Rounds of the first stage need no `partition`. See :class:`Plan` for the other arguments.
    """

    terms = ("loss", "reconstruction", "kl_z", "kl_y", "teaching")
    settings: StDyerSettings

    def __init__(
        self,
        module: StDyerModule,
        data: TrainingSet,
        settings: StDyerSettings,
        rounds: range,
        rng: np.random.Generator,
        partition: Partition | None = None,
        **plan_kwargs: Any,
    ) -> None:
        defaults = {"n_epochs_kl_warmup": None, "max_kl_weight": settings.kl_weight}
        super().__init__(module, data, settings, rounds, rng, **defaults | plan_kwargs)
        self.partition = partition
        self._probabilities: Array | None = None
        self._may_keep = False
        self.stage_of_round = np.repeat([1, 2, 3], settings.rounds)
        self.noise_rng = rng.spawn(1)[0]
        width = data.neighbors.shape[1]
        self.n_core = min(width, settings.n_core_neighbors or max(1, width // 3))
        self.register_buffer("stage", torch.tensor(1))
        self.use_graph(data.neighbors[:, : self.n_core] if settings.core_first else data.neighbors)

    def on_fit_start(self) -> None:
        """Give all ranks the same labels, and each its own noise."""
        self.partition = self._agreed(self.partition)
        self.noise_rng = self.noise_rng.spawn(self.trainer.world_size)[self.global_rank]
        self._prepare_round(self.rounds.start)

    def on_train_epoch_end(self) -> None:
        """Prepare the next round. At its own start, its batches would already have been drawn."""
        super().on_train_epoch_end()
        if self.current_epoch + 1 < len(self.rounds):
            self._prepare_round(self.rounds[self.current_epoch + 1])

    def _prepare_round(self, number: int) -> None:
        is_new = self.stage < 3
        self.enter(self.stage_of_round[number])
        if self.stage == 3:
            self._follow_labels(sharpen=is_new and self.settings.sharpen_borders)

    @torch.no_grad()
    def enter(self, stage: int) -> None:
        """Start the parts of the network that `stage` is the first to use."""
        module, units = self.module, self.data.units
        if self.partition is None or stage <= self.stage:
            return
        if self.stage < 2:
            self.pool = np.repeat(self.pool, self.partition.repeats)
            # q(y) starts as the best linear classifier, so that even a tiny domain is known before the first step.
            pooled = self._agreed(self.encode(module.pool, units)[0])
            weights, biases = tied_gaussians(pooled, self.partition.labels, shrinkage=0.05).classifier()
            module.domain_head.weight.zero_()
            module.domain_head.weight[:, : pooled.shape[1]] = torch.from_numpy(weights)
            module.domain_head.bias.copy_(torch.from_numpy(biases))
        if stage == 3:
            components = tied_gaussians(self._agreed(self.encode(module.encode, units)[1]), self.partition.labels)
            module.prior_mean.copy_(torch.from_numpy(components.means))
            module.prior_log_std.copy_(torch.from_numpy(0.5 * np.log(np.diag(components.covariance) + 0.01)))
        self.stage.fill_(stage)

    def use_graph(self, neighbors: Array, rewired: Array | None = None) -> None:
        """Train on `neighbors`, with the training units' own rows replaced by `rewired`."""
        units = self.data.units
        self.incoming = incoming_edges(neighbors, units, neighbors[units] if rewired is None else rewired)
        self.neighbors = rewired if rewired is not None and self.settings.rewire_encoder else neighbors[units]

    def make_batch(self, positions: Array) -> dict[str, Array | Tensor]:
        """Windows, noise, taught labels, and the moments of the units that each one must reconstruct."""
        edges = self.incoming[positions]
        targets = self.data.inputs.rows(edges.indices)
        weights = sp.csr_array((edges.data, np.arange(edges.nnz), edges.indptr), (len(positions), edges.nnz))
        return {
            **window_tensors(self.data.inputs, self.data.units[positions], self.neighbors[positions]),
            **({} if self.partition is None else {"taught": self.partition.labels[positions]}),
            "noise": self.noise_rng.standard_normal((len(positions), self.module.prior_mean.shape[1]), np.float32),
            "target_count": weights @ np.ones(edges.nnz, np.float32),
            "target_sum": weights @ targets,
            "target_squares": weights @ targets**2,
        }

    def loss_terms(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The loss of the current stage."""
        stage = self.stage_of_round[self.rounds[self.current_epoch]]
        if stage == 2:
            teaching = functional.cross_entropy(self.module.encode(batch["x"], batch["mask"])[0], batch["taught"])
            return {"loss": teaching, "teaching": teaching}
        loss_kwargs = self.loss_kwargs | {"kl_weight": self.kl_weight if stage == 3 else 0.0}
        inference, _, output = self.module(batch, loss_kwargs=loss_kwargs)
        terms = {"loss": output.loss, "reconstruction": output.reconstruction_loss["reconstruction_loss"].mean()}
        terms["kl_y"] = output.kl_local["kl_y"].mean()
        if stage == 3:
            terms["kl_z"] = output.kl_local["kl_z"].mean()
            terms["teaching"] = functional.cross_entropy(inference["log_qy"], batch["taught"])
            terms["loss"] = output.loss + self.settings.anchor_weight * terms["teaching"]
        return terms

    def history(self) -> pd.DataFrame:
        """The losses, with the stage of each."""
        history = super().history()
        return history.assign(stage=self.stage_of_round[history["round"].astype(int) - 1].astype(float))

    @torch.no_grad()
    def _follow_labels(self, sharpen: bool) -> None:
        """Label the training units and their neighbours, then update the prior and the graph."""
        data, prior = self.data, self.module.domain_prior
        labelled = np.flatnonzero(reached(with_self(data.units, data.neighbors[data.units]), len(data.neighbors)))
        probabilities = self._label(labelled)
        labels = probabilities[np.searchsorted(labelled, data.units)].argmax(axis=1)
        if sharpen and self.partition is not None and isinstance(data.inputs, FactorInputs):
            nearest = positions_among(labelled, len(data.neighbors))[data.neighbors[data.units, :_N_VOTERS]]
            self.partition = self.partition.sharpened(
                data.inputs.factors[data.units], window_mean(probabilities, nearest)
            )
        shares = np.bincount(labels, minlength=len(prior)).clip(1) / len(labels)
        prior.lerp_(torch.from_numpy(shares).to(prior), self.settings.prior_rate)
        rewired = rewire(
            self.settings.dynamic_graph,
            data.units,
            data.candidates,
            labelled,
            probabilities,
            data.layout.sections,
            n_core=self.n_core,
            n_neighbors=data.neighbors.shape[1],
            rng=self.rng,
        )
        self.use_graph(data.neighbors, rewired)

    def _label(self, units: Array) -> Array:
        """q(y) of the same `units` before each round. One that was beyond doubt in the last round keeps its value."""
        if self._probabilities is None:
            self._probabilities = np.zeros((len(units), len(self.module.domain_prior)), np.float32)
        rows = np.flatnonzero(self._probabilities.max(axis=1) < (_SURE if self._may_keep else np.inf))
        # No value is kept twice, so long training does not go stale.
        self._may_keep = not self._may_keep
        if len(rows):
            logits = self.encode(self.module.encode, units[rows])[0]
            self._probabilities[rows] = self._agreed(softmax_columns(logits.T.copy()).T)
        return self._probabilities

    def _agreed(self, values: Any) -> Any:
        """The first rank's values: devices may round differently, and all must build the same graph."""
        return self.trainer.strategy.broadcast(values)
