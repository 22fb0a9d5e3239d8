"""The three stages of stDyer."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from scipy.special import softmax
from torch import Tensor
from torch.nn import functional

from stdyer._cluster import Start, small_domain_share, start_labels, tied_gaussians
from stdyer._graph import DynamicGraph, incoming_edges, rewire, with_self
from stdyer._prepare import TrainingSet
from stdyer._utils import Array
from stdyer.module import StDyerModule

from ._batches import window_tensors
from ._plan import Plan, Schedule

_PRIOR_RATE = 0.1


@dataclass(frozen=True)
class Stages:
    """The rounds of each stage, and what happens between them; see :class:`stdyer.model.StDyerSettings`."""

    rounds: tuple[int, int, int]
    start: Start
    dynamic_graph: DynamicGraph
    n_core_neighbors: int
    core_first: bool
    rewire_encoder: bool
    anchor_weight: float
    kl_weight: float


class StDyerPlan(Plan):
    """Reconstruct, teach q(y) the clusters, then train the full objective on the dynamic graph."""

    terms = ("loss", "reconstruction", "kl_z", "kl_y", "teaching")

    def __init__(
        self, module: StDyerModule, data: TrainingSet, schedule: Schedule, stages: Stages, rng: np.random.Generator
    ) -> None:
        super().__init__(module, data, schedule, rng)
        self.stages = stages
        self.stage_of_round = np.repeat([1, 2, 3], stages.rounds)
        self.n_domains = len(module.domain_prior)
        self.noise_rng = rng.spawn(1)[0]
        self.register_buffer("votes", torch.zeros(len(data.units), self.n_domains))
        self.taught = np.zeros((len(data.units), self.n_domains), np.float32)
        self._use_graph(data.table[:, : stages.n_core_neighbors] if stages.core_first else data.table)

    def setup(self, stage: str) -> None:
        """Give each rank its own noise."""
        self.noise_rng = self.noise_rng.spawn(self.trainer.world_size)[self.global_rank]

    def _use_graph(self, table: Array, rewired: Array | None = None) -> None:
        units = self.data.units
        self.incoming = incoming_edges(table, units, table[units] if rewired is None else rewired)
        self.neighbors = rewired if rewired is not None and self.stages.rewire_encoder else table[units]

    def make_batch(self, positions: Array) -> dict[str, Array | Tensor]:
        """Windows, noise, taught labels, and the moments of the units that each one must reconstruct."""
        edges = self.incoming[positions]
        targets = self.data.inputs.rows(edges.indices)
        weights = sp.csr_array((edges.data, np.arange(edges.nnz), edges.indptr), (len(positions), edges.nnz))
        return {
            **window_tensors(self.data.inputs, self.data.units[positions], self.neighbors[positions]),
            "noise": self.noise_rng.standard_normal((len(positions), self.module.prior_mean.shape[1]), np.float32),
            "taught": self.taught[positions],
            "target_count": weights @ np.ones(edges.nnz, np.float32),
            "target_sum": weights @ targets,
            "target_squares": weights @ targets**2,
        }

    def loss_terms(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The loss of the current stage."""
        stage = self.stage_of_round[self.current_epoch]
        if stage == 2:
            teaching = functional.cross_entropy(self.module.encode(batch["x"], batch["mask"])[0], batch["taught"])
            return {"loss": teaching, "teaching": teaching}
        gaussian_weight = self.stages.kl_weight if stage == 3 else 0.0
        inference, _, output = self.module(batch, loss_kwargs={"gaussian_weight": gaussian_weight})
        terms = {"loss": output.loss, "reconstruction": output.reconstruction_loss["reconstruction_loss"].mean()}
        terms["kl_y"] = output.kl_local["kl_y"].mean()
        if stage == 3:
            terms["kl_z"] = output.kl_local["kl_z"].mean()
            terms["teaching"] = functional.cross_entropy(inference["log_qy"], batch["taught"])
            terms["loss"] = output.loss + self.stages.anchor_weight * terms["teaching"]
        return terms

    def on_train_epoch_end(self) -> None:
        """Prepare the next round."""
        super().on_train_epoch_end()
        if self.current_epoch + 1 == len(self.stage_of_round):
            return
        stage, following = self.stage_of_round[self.current_epoch : self.current_epoch + 2]
        if (stage, following) == (1, 2):
            self._start_mixture()
        if (stage, following) == (2, 3):
            self._start_prior()
        if following == 3:
            self._follow_labels()

    def history(self) -> pd.DataFrame:
        """The losses, with the stage of each."""
        history = super().history()
        return history.assign(stage=self.stage_of_round[history["round"].astype(int) - 1].astype(float))

    @torch.no_grad()
    def _start_mixture(self) -> None:
        module, units = self.module, self.data.units
        embedding = self.encode(module.encode, units)[1]
        seed = self.rng.spawn(1)[0]
        consensus = None
        if self.trainer.is_global_zero:
            consensus = start_labels(self.stages.start, self.data.profiles, embedding, self.n_domains, seed)
        consensus = self.trainer.strategy.broadcast(consensus)
        self.taught = np.ascontiguousarray(consensus.labels)
        self.votes.copy_(torch.from_numpy(consensus.votes))
        if self.stages.start == "consensus":
            # Units of a tiny domain are drawn more often, or most batches would have none.
            labels = self.taught.argmax(axis=1)
            rarity = small_domain_share(self.n_domains) * len(labels) / np.bincount(labels)[labels]
            self.pool = np.repeat(self.pool, np.ceil(np.sqrt(rarity)).astype(int))

        # q(y) starts as the best linear classifier, so that even a tiny domain is known before the first step.
        pooled = self._agreed(self.encode(module.pool, units)[0])
        weights, biases = tied_gaussians(pooled, self.taught, shrinkage=0.05).classifier()
        module.domain_head.weight.zero_()
        module.domain_head.weight[:, : pooled.shape[1]] = torch.from_numpy(weights)
        module.domain_head.bias.copy_(torch.from_numpy(biases))

    @torch.no_grad()
    def _start_prior(self) -> None:
        module = self.module
        components = tied_gaussians(self._agreed(self.encode(module.encode, self.data.units)[1]), self.taught)
        module.prior_mean.copy_(torch.from_numpy(components.means))
        module.prior_log_std.copy_(torch.from_numpy(0.5 * np.log(np.diag(components.covariance) + 0.01)))

    @torch.no_grad()
    def _follow_labels(self) -> None:
        """Label the training units and their neighbours, then update the prior and the graph."""
        data = self.data
        labelled = np.unique(with_self(data.units, data.table[data.units]))
        labelled = labelled[labelled >= 0]
        probabilities = self._agreed(softmax(self.encode(self.module.encode, labelled)[0], axis=1))
        labels = probabilities[np.searchsorted(labelled, data.units)].argmax(axis=1)
        shares = np.bincount(labels, minlength=self.n_domains) / len(labels)
        self.module.domain_prior.lerp_(torch.from_numpy(shares).to(self.module.domain_prior), _PRIOR_RATE)
        rewired = rewire(
            self.stages.dynamic_graph,
            data.units,
            data.candidates,
            labelled,
            probabilities,
            data.layout.sections,
            n_core=self.stages.n_core_neighbors,
            n_neighbors=data.table.shape[1],
            rng=self.rng,
        )
        self._use_graph(data.table, rewired)

    def _agreed(self, values: Array) -> Array:
        """The first rank's values: devices may round differently, and all must build the same graph."""
        return self.trainer.strategy.broadcast(values)
