"""The consensus of many mixtures."""

from dataclasses import dataclass, replace
from itertools import product
from typing import TypeAlias

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from stdyer._mixture import fit_mixture, hard_labels, kmeans, merge_clusters, one_hot, tied_gaussians
from stdyer._utils import Array, cross_count, group_matrix, thread_map

from ._rims import find_rims
from ._views import Views

# What a mixture is fitted to, its shrinkage, and whether it starts from merged clusters.
Recipe: TypeAlias = tuple[Array, float, bool]

_NEIGHBORS_SAY = 4.0
_MIN_VOTERS = 5


@dataclass(frozen=True)
class Partition:
    """Soft `labels` from the best mixtures, and the `votes` of all of them; both are training units by domains.

    `repeats` says how often a pass of training draws each unit. In a guided fit, the user's labels are `known`, and
    `typical` lists the units in the kinds of tissue that have labels.
    """

    labels: Array
    votes: Array
    repeats: Array | int = 1
    known: Array | None = None
    typical: Array | None = None

    def balanced(self, small_share: float) -> "Partition":
        """Units of a tiny domain are drawn more often, or most batches would have none."""
        labels, small = self.labels.argmax(axis=1), small_share * len(self.labels) / self.labels.shape[1]
        return replace(self, repeats=np.ceil(np.sqrt(small / np.bincount(labels)[labels])).astype(int))

    def thinned(self, size: int, rng: np.random.Generator) -> tuple[Array, "Partition"]:
        """About `size` of the rows, in which small domains are kept whole, and the partition of those."""
        chances = np.broadcast_to(self.repeats, len(self.labels)) * size / len(self.labels)
        rows = np.flatnonzero(rng.random(len(chances)) < chances)
        known = None if self.known is None else self.known[rows]
        repeats = np.ceil(chances[rows] / max(1, size / len(chances)) - 1e-6).astype(int)
        return rows, Partition(self.labels[rows], self.votes[rows], repeats, known)

    def sharpened(self, own: Array, around: Array) -> "Partition":
        """With each unit on a border given to the side that its `own` factors resemble.

        `around` holds the shares of the domains among its nearest neighbours. Their say is bounded but large, so a
        unit chooses only among the domains that it touches. No mixture of means can draw such borders.
        """
        weights, biases = replace(tied_gaussians(own, self.labels, 0.05), shares=np.ones(1)).classifier()
        prior = _NEIGHBORS_SAY * np.log(0.85 * around + 0.15 * self.labels + 0.01)
        labels = _keeping_domains(softmax(own @ weights.T + biases + prior, axis=1), self.labels)
        return replace(
            self, labels=labels if self.known is None else np.where(self.known[:, None], self.labels, labels)
        )


def cluster_factors(views: Views, n_domains: int, rng: np.random.Generator) -> Partition:
    """The consensus over each scale, with no domain spent on a rim, and with borders drawn at the finest scale."""
    config, core = views.config, np.arange(len(views.own))
    if n_domains == 1:
        return Partition(*np.ones((2, len(core), 1), np.float32))
    inner, partition = views, consensus(views, views.spaces(views.layered), n_domains, rng)
    for _ in range(config.rim_attempts):
        # Without the units of one rim, the mixtures may settle on the next. A few of them are enough to show that.
        labels = partition.labels.argmax(axis=1)
        on_rim = find_rims(inner, labels, n_domains)[labels]
        if not on_rim.any() or (~on_rim).sum() < max(len(views.own) / 2, 3 * n_domains):
            break
        inner = views.select(core := core[~on_rim])
        partition = consensus(inner, inner.spaces([inner.smooth])[-2:], n_domains, rng)
    if len(core) < len(views.own):
        partition = consensus(inner, inner.spaces(inner.layered[1:2]), n_domains, rng)
        # The units of the rims go to the side that they themselves belong to.
        sides = _memberships(views.fine[core], partition.labels, views.fine)
        partition, fitted = Partition(sides, sides.copy()), partition
        partition.labels[core], partition.votes[core] = fitted.labels, fitted.votes
    if views.is_wide:
        partition = _redraw_borders(views, partition)
    return partition.balanced(config.small_share)


def fit_candidate(views: Views, recipe: Recipe, n_domains: int, rng: np.random.Generator) -> Array:
    """The labels of one mixture."""
    points, shrinkage, merged = recipe
    if merged:
        first = merge_clusters(points, kmeans(points, min(3 * n_domains, len(points)), rng), n_domains)
    else:
        first = kmeans(points, n_domains, rng, n_steps=3)
    labels = hard_labels(fit_mixture(points, first, n_domains, shrinkage=shrinkage, prior_power=views.prior_power))
    return labels if np.bincount(labels, minlength=n_domains).all() else first


def consensus(views: Views, spaces: list[Array], n_domains: int, rng: np.random.Generator) -> Partition:
    """Fit mixtures to each of `spaces` in several ways, rank them on `views`, and let the best vote."""
    config = views.config
    recipes = list(product(spaces, config.shrinkages, (False, True)))

    def candidate(job: tuple[Recipe, np.random.Generator]) -> tuple[Array, tuple[float, ...]]:
        labels = fit_candidate(views, job[0], n_domains, job[1])
        return labels, views.merits(labels, n_domains)

    def best_first(found: list[tuple[Array, tuple[float, ...]]]) -> list[Array]:
        candidates, merits = zip(*found, strict=True)
        scores = (merits - np.mean(merits, axis=0)) / (np.std(merits, axis=0) + 1e-12) @ config.merit_weights
        return [candidates[index] for index in np.argsort(-scores)]

    # Every third recipe covers all scales and starts. Where the best of those agree, the rest would only repeat them.
    jobs = list(zip(recipes, rng.spawn(len(recipes)), strict=True))
    found = thread_map(candidate, jobs[::3])
    ranked = best_first(found)
    voters = ranked[: round(config.kept_share * len(ranked))]
    if len(voters) < _MIN_VOTERS or _least_overlap(voters, n_domains) < config.settled_overlap:
        ranked = best_first(found + thread_map(candidate, jobs[1::3] + jobs[2::3]))
    labels = one_hot(ranked[0], n_domains)
    for _ in range(2):
        labels = _vote(ranked[: round(config.kept_share * len(ranked))], labels)
    if not np.bincount(
        labels.argmax(axis=1), minlength=n_domains
    ).all():  # The vote lost a domain, so the best mixture decides.
        labels = 0.45 * labels + 0.55 * one_hot(ranked[0], n_domains)
    return Partition(labels, _vote(ranked, labels))


def _least_overlap(candidates: list[Array], n_domains: int) -> float:
    """The Dice overlap of the worst domain, between the first candidate and any other."""
    tables = np.array([cross_count(candidates[0], other, (n_domains, n_domains)) for other in candidates[1:]])
    overlaps = 2 * tables / (tables.sum(axis=1, keepdims=True) + tables.sum(axis=2, keepdims=True)).clip(1)
    return float(overlaps.max(axis=2).min())


def _memberships(known: Array, labels: Array, points: Array, prior: Array | float = 0) -> Array:
    """Those of `points` in the Gaussians that `labels` form among the `known`, with a log `prior`."""
    weights, biases = tied_gaussians(known, labels, shrinkage=0.05).classifier()
    return softmax(points @ weights.T + biases + prior, axis=1)


def _redraw_borders(views: Views, partition: Partition) -> Partition:
    """A wide view tells what the domains are, and a narrow one where they end."""
    wide = views.shrink(views.smooth)
    prior = views.config.wide_say * np.log(_memberships(wide, partition.labels, wide) + 1e-20)
    labels = _memberships(views.narrow, partition.labels, views.narrow, prior)
    return Partition(_keeping_domains(labels, partition.labels), partition.votes)


def _keeping_domains(labels: Array, before: Array) -> Array:
    """`labels`, in which a domain that would vanish keeps the units that it had `before`."""
    lost = ~np.isin(before.argmax(axis=1), labels.argmax(axis=1))
    return np.where(lost[:, None], before, labels).astype(np.float32)


def _vote(candidates: list[Array], reference: Array) -> Array:
    """The mean of the candidates' memberships, after matching their domains to those of `reference`."""
    votes = np.zeros_like(reference)
    for labels in candidates:
        overlap = group_matrix(labels, reference.shape[1]) @ reference
        votes[np.arange(len(labels)), linear_sum_assignment(overlap, maximize=True)[1][labels]] += 1 / len(candidates)
    return votes
