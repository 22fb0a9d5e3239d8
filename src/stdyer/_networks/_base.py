"""What both methods' networks share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from stdyer._features import Inputs
from stdyer._graph import Graph
from stdyer._partition import Partition
from stdyer._settings import Settings
from stdyer._utils import Array
from stdyer.module import DomainModule
from stdyer.train import Plan
from stdyer.train._data import TrainingSet, map_windows
from stdyer.train._runner import Runner


class Network(ABC):
    """A module, and how it is trained and applied. A subclass of a model may bring its own module or plan."""

    method: ClassVar[str]
    settings_type: ClassVar[type[Settings]]
    module_type: type[DomainModule]
    plan_type: type[Plan]
    module: DomainModule

    def __init__(
        self, settings: Any, module_type: type[DomainModule] | None = None, plan_type: type[Plan] | None = None
    ) -> None:
        self.settings = settings
        self.module_type = module_type or self.module_type
        self.plan_type = plan_type or self.plan_type
        self.history = pd.DataFrame()

    def build(self, n_input: int, n_domains: int, n_nearest: int, seed: int = 0) -> None:
        """Create the untrained module."""
        self.n_outputs = n_domains
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.module = self.module_type.from_settings(n_input, n_domains, self.settings, n_nearest)

    @property
    @abstractmethod
    def starts_from_embedding(self) -> bool:
        """Whether the partition is found on the output of `pretrain`."""

    @abstractmethod
    def pretrain(self, data: TrainingSet, runner: Runner, rng: np.random.Generator) -> Array:
        """Train what needs no labels, and return the training units as they are to be clustered."""

    @abstractmethod
    def fit(self, data: TrainingSet, partition: Partition, runner: Runner, rng: np.random.Generator) -> None:
        """Finish training, so that the module gives the labels of `partition`."""

    def predict(self, inputs: Inputs, graph: Graph, outputs: Array) -> list[Array]:
        """Every unit's probabilities among these `outputs`, and its embedding."""
        columns = torch.as_tensor(outputs, device=self.module.device)

        def label(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
            logits, embedding = self.module.encode(x, mask)
            return logits[:, columns].softmax(dim=1), embedding

        units = np.arange(len(graph.neighbors), dtype=np.int32)
        return map_windows(label, self.module.device, inputs, graph.neighbors, units, graph.order)

    def reconstruct(
        self, inputs: Inputs, neighbors: Array, units: Array, columns: Array | slice = slice(None)
    ) -> Array:
        """These `columns` of the expected inputs of `units`."""

        def decode(x: Tensor, mask: Tensor) -> tuple[Tensor]:
            return (self.module.reconstruct(x, mask)[:, columns],)

        return map_windows(decode, self.module.device, inputs, neighbors, units)[0]

    def elbo(self, inputs: Inputs, graph: Graph, units: Array) -> Array:
        """The evidence lower bound of each of `units`."""

        def bound(x: Tensor, mask: Tensor, noise: Tensor) -> tuple[Tensor]:
            return (self.module.elbo(x, mask, noise),)

        noise = np.random.default_rng(0).standard_normal((len(graph.neighbors), self.settings.n_latent), np.float32)
        return map_windows(bound, self.module.device, inputs, graph.neighbors, units, noise=noise)[0]

    def _run(self, data: TrainingSet, rounds: range, runner: Runner, rng: np.random.Generator, **options: Any) -> Any:
        plan = self.plan_type(
            self.module, data, self.settings, rounds, rng.spawn(1)[0], **options, **runner.plan_kwargs
        )
        plan.trainer = runner.trainer
        if rounds:
            runner.run(plan)
            self.history = pd.concat([self.history, plan.history()], ignore_index=True)
        return plan
