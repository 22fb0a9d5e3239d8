"""The network of stDyer."""

from dataclasses import replace
from functools import partial

import numpy as np

from stdyer._partition import PaperConfig, Partition, principal_components
from stdyer._settings import StDyerSettings
from stdyer._utils import Array
from stdyer.module import StDyerModule
from stdyer.train import StDyerPlan
from stdyer.train._data import TrainingSet
from stdyer.train._runner import Runner

from ._base import Network

_MIN_UNITS = 5000
_UNITS_PER_DOMAIN = 200


class StDyerNetwork(Network):
    """The Gaussian-mixture VAE."""

    method = "stdyer"
    settings_type = StDyerSettings
    module_type = StDyerModule
    plan_type = StDyerPlan

    @property
    def starts_from_embedding(self) -> bool:
        """Only the paper's mixture does."""
        return self.settings.start == "mixture"

    def pretrain(self, data: TrainingSet, runner: Runner, rng: np.random.Generator) -> Array:
        """Run the first stage. As in the authors' code, the components of the reconstruction are clustered."""
        self._run(data, range(self.settings.rounds[0]), runner, rng)
        config = PaperConfig()
        rows = partial(self.reconstruct, data.inputs, data.neighbors)
        return principal_components(rows, data.units, config.mixture_components, config)

    def fit(self, data: TrainingSet, partition: Partition, runner: Runner, rng: np.random.Generator) -> None:
        """Run the stages that are left."""
        rounds = range(self.settings.rounds[0] if self.starts_from_embedding else 0, sum(self.settings.rounds))
        if steps := self.settings.steps_per_round:
            # The graph is rewired for every training unit, so no more are kept than a round can draw.
            size = max(steps * self.settings.batch_size, _UNITS_PER_DOMAIN * partition.labels.shape[1], _MIN_UNITS)
            rows, partition = partition.thinned(size, rng)
            data = replace(data, units=data.units[rows], candidates=data.candidates[rows])
        plan = self._run(data, rounds, runner, rng, partition=partition)
        plan.enter(2)  # Training that ended in the first stage would leave q(y) without the labels.
