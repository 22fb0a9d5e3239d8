"""What both networks share."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from scvi.module.base import BaseModuleClass
from torch import Tensor, nn

_LOGIT_RANGE = 25


class DomainModule(BaseModuleClass):
    """A network that reads windows and gives each window's unit a domain and an embedding.

    `x` is units by slots by features, with the unit itself in slot 0, and `mask` marks the filled slots.
    """

    @classmethod
    @abstractmethod
    def from_settings(cls, n_input: int, n_domains: int, settings: Any, n_nearest: int) -> Self:
        """The untrained network that a model's `settings` describe."""

    @abstractmethod
    def reconstruct(self, x: Tensor, mask: Tensor) -> Tensor:
        """The expected features of each unit."""

    @abstractmethod
    def elbo(self, x: Tensor, mask: Tensor, noise: Tensor) -> Tensor:
        """Each unit's evidence lower bound, from one draw of standard normal `noise`."""

    @abstractmethod
    def encode(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the domains, and the embedding."""

    def _get_inference_input(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"x": tensors["x"], "mask": tensors["mask"]}

    def _get_generative_input(self, tensors: dict[str, Tensor], inference_outputs: dict[str, Any]) -> dict[str, Tensor]:
        return {"z": inference_outputs["z"]}


def attention_weights(scores: Tensor, mask: Tensor) -> Tensor:
    """The softmax of `scores` over the filled slots."""
    return scores.masked_fill(~mask, -torch.inf).softmax(dim=1)


def floored(logits: Tensor) -> Tensor:
    """Raise hopeless logits, and leave their gradients alone.

    Their probabilities would otherwise be denormal numbers, which many CPUs multiply slowly.
    """
    return logits + (logits.amax(dim=1, keepdim=True) - _LOGIT_RANGE - logits).detach().clamp(min=0)


def hidden_layers(sizes: Sequence[int]) -> nn.Sequential:
    """Linear layers between consecutive sizes, each followed by an ELU."""
    return nn.Sequential(*(layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ELU())))
