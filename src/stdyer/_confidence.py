"""How far to trust each label."""

from dataclasses import dataclass

import numpy as np
from scipy.special import erf

from stdyer._features import Features
from stdyer._graph import Graph
from stdyer._mixture import one_hot, softmax_columns, tied_gaussians
from stdyer._utils import Array, Config, put_rows

# 1 is left to the units that the user has labelled.
_SUREST = 0.999


@dataclass(frozen=True)
class ConfidenceConfig(Config):
    """The constants of the confidence."""

    shrinkage: float = 0.1
    # Softens the mixtures' predicted agreement.
    temperature: float = 3.0
    # Confidence halves at `reach` times the squared distance that bounds this quantile of a domain's units.
    usual_quantile: float = 0.9
    reach: float = 2.0
    steepness: float = 4.0
    # It also halves where a profile lies this many standard deviations of a unit out along an unseen pattern.
    unseen_reach: float = 1.5


@dataclass(frozen=True)
class ConfidenceModel:
    """Predicts, from a unit's neighbourhood profile, how many of the starting mixtures would agree with its label.

    `means` and `whitening` describe the domains, and `usual_distance` bounds the squared distance of most units.
    """

    config: ConfidenceConfig
    weights: Array
    biases: Array
    means: Array
    whitening: Array
    usual_distance: Array

    @classmethod
    def fit(cls, profiles: Array, votes: Array, labels: Array, config: ConfidenceConfig) -> "ConfidenceModel":
        """Fit on the training units' smoothed factors, the mixtures' votes and the final labels."""
        weights, biases = tied_gaussians(profiles, votes, config.shrinkage).classifier()
        domains = tied_gaussians(profiles, one_hot(labels, votes.shape[1]), config.shrinkage)
        whitening = np.linalg.inv(np.linalg.cholesky(domains.covariance)).T.astype(np.float32)
        distances = (((profiles - domains.means[labels]) @ whitening) ** 2).sum(axis=1)
        usual = [
            np.quantile(distances[labels == d], config.usual_quantile) if (labels == d).any() else 0
            for d in range(votes.shape[1])
        ]
        floor = np.quantile(distances, config.usual_quantile) + 1e-6
        return cls(config, weights, biases, domains.means.astype(np.float32), whitening, np.maximum(usual, floor))

    def trust(self, features: Features) -> Array:
        """Batches by domains: how surely the domain stays itself, wherever the batch's shift truly lies."""
        slopes = self.weights[:, None] - self.weights
        margins = 0.5 * (slopes * (self.means[:, None] - self.means)).sum(axis=2)
        # The way from each domain's mean to the border with each other, in standard deviations of the factors.
        ways = np.abs(margins) / (np.linalg.norm(slopes * features.projection.scale, axis=2) + 1e-12)
        np.fill_diagonal(ways, np.inf)
        return erf((ways.min(axis=1) + 1e-6) / (np.sqrt(2) * features.uncertainty[:, None] + 1e-12))

    def __call__(self, features: Features, graph: Graph, probabilities: Array, labels: Array) -> Array:
        """The confidence of every unit, from 0 to 1, were its batch's shift certain."""
        config = self.config
        support, typical = np.empty(probabilities.shape, np.float32), np.empty(len(labels), np.float32)
        confidence = np.empty(len(labels), np.float32)

        def assess(rows: Array) -> None:
            profiles = features.profiles(graph, rows)
            agreement = softmax_columns((self.weights @ profiles.T + self.biases[:, None]) / config.temperature)
            put_rows(support, rows, (agreement.T + probabilities.take(rows, axis=0)) / 2)
            own = labels[rows]
            offsets = (profiles - self.means.take(own, axis=0)) @ self.whitening
            distances = np.einsum("ij,ij->i", offsets, offsets) / (config.reach * self.usual_distance[own])
            typical[rows] = 1 / (1 + distances**config.steepness)
            if features.unseen is not None:
                unseen = (graph.mean(features.unseen, rows) ** 2).max(axis=1, initial=0)
                typical[rows] /= 1 + (unseen / config.unseen_reach**2) ** config.steepness

        def pool(rows: Array) -> None:
            around = graph.mean(support, rows)
            confidence[rows] = around[np.arange(len(around)), labels[rows]] * typical[rows]

        for step in (assess, pool):
            graph.by_patches(step)
        empty = np.flatnonzero(features.empty)
        confidence[empty[(graph.neighbors[empty] < 0).all(axis=1)]] = 0
        return confidence.clip(0, _SUREST)
