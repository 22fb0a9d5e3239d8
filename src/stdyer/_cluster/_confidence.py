"""How far to trust each label."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from stdyer._graph import window_mean, with_self
from stdyer._utils import Array, blocks, thread_map

from ._mixture import one_hot, tied_gaussians


@dataclass(frozen=True)
class ConfidenceModel:
    """Predicts, from a unit's neighbourhood profile, how many of the starting mixtures would agree with its label.

    `means` and `whitening` describe the domains, and `usual_distance` bounds the squared distance of most units.
    """

    weights: Array
    biases: Array
    means: Array
    whitening: Array
    usual_distance: Array

    @classmethod
    def fit(cls, profiles: Array, votes: Array, labels: Array) -> "ConfidenceModel":
        """Fit on the training units' smoothed factors, the mixtures' votes and the final labels."""
        weights, biases = tied_gaussians(profiles, votes, shrinkage=0.1).classifier()
        domains = tied_gaussians(profiles, one_hot(labels, votes.shape[1]), shrinkage=0.1)
        whitening = np.linalg.inv(np.linalg.cholesky(domains.covariance)).T.astype(np.float32)
        distances = (((profiles - domains.means[labels]) @ whitening) ** 2).sum(axis=1)
        usual = [np.quantile(distances[labels == d], 0.9) if (labels == d).any() else 0 for d in range(votes.shape[1])]
        floor = np.quantile(distances, 0.9) + 1e-6
        return cls(weights, biases, domains.means.astype(np.float32), whitening, np.maximum(usual, floor))

    def __call__(self, factors: Array, table: Array, probabilities: Array) -> Array:
        """The confidence of every unit, from 0 to 1."""
        labels = probabilities.argmax(axis=1)
        support, typical = np.empty_like(probabilities), np.empty(len(labels), np.float32)
        confidence = np.empty(len(labels), np.float32)

        def judge(rows: slice) -> None:
            profiles = window_mean(factors, with_self(np.arange(rows.start, rows.stop), table[rows]))
            support[rows] = (softmax((profiles @ self.weights.T + self.biases) / 3, axis=1) + probabilities[rows]) / 2
            distances = (((profiles - self.means[labels[rows]]) @ self.whitening) ** 2).sum(axis=1)
            typical[rows] = 1 / (1 + (distances / (2 * self.usual_distance[labels[rows]])) ** 4)

        def pool(rows: slice) -> None:
            around = window_mean(support, with_self(np.arange(rows.start, rows.stop), table[rows]))
            confidence[rows] = around[np.arange(len(around)), labels[rows]] * typical[rows]

        for step in (judge, pool):
            thread_map(step, blocks(len(labels), 2**16))
        return confidence.clip(0, 1)
