"""The consensus of many mixtures."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.optimize import linear_sum_assignment

from stdyer._mixture import fit_mixture, kmeans, merge_clusters, one_hot, squared_distances
from stdyer._utils import Array, group_means, thread_map

from ._views import Views


@dataclass(frozen=True)
class Partition:
    """Soft `labels` from the best mixtures, and the `votes` of all of them; both are training units by domains.

    `repeats` says how often a pass of training draws each unit.
    """

    labels: Array
    votes: Array
    repeats: Array | int = 1


def cluster_factors(views: Views, n_domains: int, rng: np.random.Generator) -> Partition:
    """The consensus over each scale, with few and with many factors."""
    config, n_factors = views.config, views.own.shape[1]
    widths = [min(max(2, round(share * n_factors)), n_factors) for share in config.factor_shares]
    spaces = [views.shrink(view[:, :width]) for view in views.layered for width in widths]
    partition = consensus(views, spaces, n_domains, rng)
    small = config.small_share * len(views.own) / n_domains
    _regrow_small_domains(views, partition, small)
    # Units of a tiny domain are drawn more often, or most batches would have none.
    labels = partition.labels.argmax(axis=1)
    repeats = np.ceil(np.sqrt(small / np.bincount(labels)[labels])).astype(int)
    return Partition(partition.labels, partition.votes, repeats)


def consensus(views: Views, spaces: list[Array], n_domains: int, rng: np.random.Generator) -> Partition:
    """Fit mixtures to each of `spaces` in several ways, rank them on `views`, and let the best vote."""
    config = views.config
    recipes = list(product(spaces, config.shrinkages, (False, True)))

    def candidate(job: tuple[tuple[Array, float, bool], np.random.Generator]) -> tuple[Array, tuple[float, ...]]:
        (points, shrinkage, merged), seed = job
        if merged:
            first = merge_clusters(points, kmeans(points, min(3 * n_domains, len(points)), seed), n_domains)
        else:
            first = kmeans(points, n_domains, seed, n_steps=3)
        labels = fit_mixture(points, first, n_domains, shrinkage=shrinkage, prior_power=views.prior_power).argmax(
            axis=1
        )
        if len(np.unique(labels)) < n_domains:
            labels = first
        return labels, views.merits(labels, n_domains)

    candidates, merits = zip(*thread_map(candidate, zip(recipes, rng.spawn(len(recipes)), strict=True)), strict=True)
    scores = (merits - np.mean(merits, axis=0)) / (np.std(merits, axis=0) + 1e-12) @ config.merit_weights
    ranked = [candidates[index] for index in np.argsort(-scores)]
    labels = one_hot(ranked[0], n_domains)
    for _ in range(2):
        labels = _vote(ranked[: round(config.kept_share * len(ranked))], labels)
    if len(np.unique(labels.argmax(axis=1))) < n_domains:  # The vote lost a domain, so the best mixture decides.
        labels = 0.45 * labels + 0.55 * one_hot(ranked[0], n_domains)
    return Partition(labels, _vote(ranked, labels))


def _regrow_small_domains(views: Views, partition: Partition, small: float) -> None:
    """Smoothing and the raised weights wear small and scattered domains down. Give them their units back."""
    n_domains = partition.labels.shape[1]
    hard = partition.labels.argmax(axis=1)
    sizes = np.bincount(hard, minlength=n_domains)
    sharp = fit_mixture(views.shrink(views.fine), hard, n_domains, shrinkage=0.01, n_steps=4)
    # Only a domain that stays distinct may grow. Otherwise it would spread along the rim between two others.
    means = group_means(views.own, sharp.argmax(axis=1), n_domains)
    distinct = np.sort(squared_distances(means, means), axis=1)[:, 1] > views.config.distinct
    claimed = (distinct & (sizes < small))[sharp.argmax(axis=1)]
    claimed &= (np.bincount(hard[claimed], minlength=n_domains) < sizes)[hard]
    partition.labels[claimed] = partition.votes[claimed] = sharp[claimed]


def _vote(candidates: list[Array], reference: Array) -> Array:
    """The mean of the candidates' memberships, after matching their domains to those of `reference`."""
    votes = np.zeros_like(reference)
    for labels in candidates:
        overlap = one_hot(labels, reference.shape[1]).T @ reference
        votes[np.arange(len(labels)), linear_sum_assignment(overlap, maximize=True)[1][labels]] += 1 / len(candidates)
    return votes
