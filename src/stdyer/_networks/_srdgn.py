"""The network of SR-DGN."""

import numpy as np
import torch

from stdyer._mixture import tied_gaussians
from stdyer._partition import Partition
from stdyer._settings import SRDGNSettings
from stdyer._utils import Array
from stdyer.module import SRDGNModule
from stdyer.train import SRDGNPlan
from stdyer.train._data import TrainingSet, map_windows
from stdyer.train._runner import Runner

from ._base import Network


class SRDGNNetwork(Network):
    """The autoencoder, which trains without labels, and a mixture on its embedding."""

    method = "srdgn"
    settings_type = SRDGNSettings
    module_type = SRDGNModule
    plan_type = SRDGNPlan
    module: SRDGNModule

    @property
    def starts_from_embedding(self) -> bool:
        """Communities are found on the expression."""
        return self.settings.start != "community"

    def pretrain(self, data: TrainingSet, runner: Runner, rng: np.random.Generator) -> Array:
        """Train the autoencoder."""
        self._run(data, range(self.settings.n_rounds), runner, rng)
        return self._embed(data)

    def fit(self, data: TrainingSet, partition: Partition, runner: Runner, rng: np.random.Generator) -> None:
        """Fit the mixture to the labels."""
        embedding = self._embed(data) if self.starts_from_embedding else self.pretrain(data, runner, rng)
        centre = embedding.mean(axis=0)
        weights, biases = runner.agree(tied_gaussians(embedding - centre, partition.labels).classifier())
        self.module.set_mixture(
            *(torch.from_numpy(part).to(runner.device) for part in (weights, biases - weights @ centre))
        )

    def _embed(self, data: TrainingSet) -> Array:
        return map_windows(self.module.encode, self.module.device, data.inputs, data.neighbors, data.units)[1]
