"""Gaussian mixtures with one shared covariance (mclust's EEE), and ways to start them.

scikit-learn's mixture can neither start from labels nor temper its weights, and a fit needs dozens of them.
Its k-means and distances check their input and start threads on each call, which costs more than these small jobs.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

import numpy as np

from stdyer._utils import Array, group_means

# A mixture stops once no mean moves by this share of the points' spread.
_SETTLED = 0.01

# Pairs of clusters, in the order in which they are joined. The lower number stands for both from then on.
Joins: TypeAlias = list[tuple[int, int]]


@dataclass(frozen=True)
class TiedGaussians:
    """Components with a shared covariance, whose log-posterior is therefore linear in a point."""

    shares: Array
    means: Array
    covariance: Array

    def classifier(self, prior_power: float = 1) -> tuple[Array, Array]:
        """The weights (components by features) and biases of the log-posterior."""
        weights = np.linalg.solve(self.covariance, self.means.T).T
        biases = prior_power * np.log(self.shares) - 0.5 * (weights * self.means).sum(axis=1)
        return weights.astype(np.float32), biases.astype(np.float32)


def tied_gaussians(
    points: Array, memberships: Array, shrinkage: float = 1e-3, scatter: Array | None = None
) -> TiedGaussians:
    """Fit components to soft `memberships`. `scatter` is `points.T @ points`, where that is already known."""
    if scatter is None:
        scatter = points.T.astype(np.float64) @ points
    sizes = (np.ones(len(points), memberships.dtype) @ memberships).astype(np.float64) + 1e-3
    means = memberships.T @ points / sizes[:, None]
    covariance = (scatter - (means.T * sizes) @ means) / len(points)
    ridge = shrinkage * np.trace(covariance) + 1e-5 * np.trace(scatter) / len(points)
    return TiedGaussians(sizes / len(points), means, covariance + (ridge / len(scatter) + 1e-12) * np.eye(len(scatter)))


def fit_mixture(
    points: Array,
    labels: Array,
    n_components: int,
    *,
    shrinkage: float = 1e-3,
    prior_power: float = 1,
    n_steps: int = 20,
    prior: Array | None = None,
    evidence: float = 1,
) -> Array:
    """The memberships after expectation-maximisation from hard or soft `labels`.

    Each point may have a log `prior` of its own, beside which the mixture has the weight `evidence`.
    """
    # Components by units, because numpy reduces over long rows several times faster than over short ones.
    columns = points.T.copy()
    columns -= columns.mean(axis=1, keepdims=True)
    points, scatter = columns.T, (columns @ columns.T).astype(np.float64)
    memberships = np.array(
        labels.T if labels.ndim == 2 else labels == np.arange(n_components)[:, None], np.float32, order="C"
    )
    means, settled = np.full((n_components, 1), np.inf), _SETTLED**2 * np.trace(scatter) / len(points)
    for _ in range(n_steps):
        fitted = tied_gaussians(points, memberships.T, shrinkage, scatter)
        if ((fitted.means - means) ** 2).sum(axis=1).max() < settled:
            break
        means, (weights, biases) = fitted.means, fitted.classifier(prior_power)
        memberships = weights @ columns
        memberships += biases[:, None]
        if prior is not None:
            memberships *= evidence
            memberships += prior.T
        softmax_columns(memberships)
    return memberships.T


def softmax_columns(logits: Array) -> Array:
    """Turn each column into probabilities, in place."""
    logits -= logits.max(axis=0)
    np.exp(np.maximum(logits, -30, out=logits), out=logits)  # Denormal numbers are slow.
    logits /= logits.sum(axis=0)
    return logits


def one_hot(labels: Array, n_labels: int) -> Array:
    """Labels as memberships."""
    return np.eye(n_labels, dtype=np.float32).take(labels, axis=0)


def squared_distances(points: Array, targets: Array) -> Array:
    """Points by targets."""
    squares = points @ (-2 * targets.T)
    squares += np.einsum("ij,ij->i", points, points)[:, None]
    squares += np.einsum("ij,ij->i", targets, targets)
    return np.maximum(squares, 0, out=squares)


def kmeans(points: Array, n_clusters: int, rng: np.random.Generator, n_steps: int = 5) -> Array:
    """Labels after greedy k-means++ seeding and a few of Lloyd's steps."""
    n_points = len(points)
    columns = np.vstack([points.T, np.ones(n_points, points.dtype), np.einsum("ij,ij->i", points, points)])

    def distances_to(centres: Array) -> Array:
        norms = np.einsum("ij,ij->i", centres, centres)
        return np.column_stack([-2 * centres, norms, np.ones_like(norms)]) @ columns

    seeds = [rng.integers(n_points)]
    nearest = np.maximum(distances_to(points[seeds])[0], 0)
    for _ in range(n_clusters - 1):
        mass = np.cumsum(nearest, dtype=np.float64)
        trials = np.searchsorted(mass, rng.random(4) * mass[-1])
        outcomes = distances_to(points[trials])
        np.minimum(outcomes, nearest, out=outcomes)
        best = outcomes.sum(axis=1).argmin()
        seeds.append(trials[best])
        nearest = np.maximum(outcomes[best], 0)

    def members_of(centres: Array) -> Array:
        """Clusters by points. numpy's `argmin` would take longer than the distances."""
        distances = distances_to(centres)
        return np.equal(distances, distances.min(axis=0), out=distances)

    centres = points[seeds]
    for _ in range(n_steps - 1):
        sums = members_of(centres) @ columns[:-1].T
        centres = np.where(sums[:, -1:] > 0, sums[:, :-1] / sums[:, -1:].clip(1), centres)
    return hard_labels(members_of(centres).T)


def hard_labels(memberships: Array) -> Array:
    """The likeliest component of each point, from memberships in column order, on which `argmax` is slow."""
    columns = memberships.T
    ranks = np.arange(len(columns), 0, -1, dtype=np.int16)[:, None]  # Of equals, the first wins.
    return len(columns) - ((columns == columns.max(axis=0)) * ranks).max(axis=0).astype(np.intp)


def ward_joins(means: Array, sizes: Array) -> Joins:
    """Join clusters by Ward's rule. scipy's linkage cannot weigh them by size."""
    means, sizes = means.astype(np.float64), sizes.astype(np.float64)
    left, joins = np.ones(len(sizes), bool), []

    def costs_of(rows: slice) -> Array:
        """The sum of squares that is lost by joining these clusters with each other one."""
        costs = squared_distances(means[rows], means) * sizes * sizes[rows, None] / (sizes + sizes[rows, None])
        return np.where(left, costs, np.inf)

    costs = costs_of(slice(None))
    np.fill_diagonal(costs, np.inf)
    for _ in range(len(sizes) - 1):
        kept, joined = sorted(divmod(int(costs.argmin()), len(sizes)))
        joins.append((kept, joined))
        means[kept] += (means[joined] - means[kept]) * sizes[joined] / (sizes[kept] + sizes[joined])
        sizes[kept] += sizes[joined]
        left[joined] = False
        costs[kept] = costs[:, kept] = costs_of(slice(kept, kept + 1))[0]
        costs[joined] = costs[:, joined] = costs[kept, kept] = np.inf
    return joins


def merged_clusters(points: Array, labels: Array, numbers: Iterable[int]) -> Iterator[Array]:
    """The labels after joining clusters by Ward's rule, down to each of the descending `numbers`."""
    labels = (np.cumsum(np.bincount(labels) > 0) - 1)[labels]  # Without the empty clusters.
    sizes = np.bincount(labels)
    joins, owner = iter(ward_joins(group_means(points, labels, len(sizes)), sizes)), np.arange(len(sizes))
    for number in numbers:
        for kept, joined in islice(joins, max(0, len(np.unique(owner)) - number)):
            owner[owner == joined] = kept
        yield np.unique(owner, return_inverse=True)[1][labels]


def merge_clusters(points: Array, labels: Array, n_clusters: int) -> Array:
    """Join clusters by Ward's rule until `n_clusters` are left."""
    return next(merged_clusters(points, labels, [n_clusters]))
