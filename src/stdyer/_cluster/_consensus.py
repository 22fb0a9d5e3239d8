"""The labels from which a model starts."""

import random
from dataclasses import dataclass
from itertools import product
from typing import Literal, TypeAlias

import igraph
import numpy as np
import scipy.sparse as sp
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import kneighbors_graph

from stdyer._utils import Array, group_means, thread_map

from ._mixture import fit_mixture, kmeans, merge_clusters, one_hot, squared_distances, tied_gaussians

Start: TypeAlias = Literal["consensus", "mixture", "community"]

_FACTOR_SHARES = (0.35, 0.5, 0.7, 1.0)
_SHRINKAGES = (0.03, 0.15)
_KEPT_SHARE = 0.3
_SCORE_WEIGHTS = (1, 0.7, 0.7)
_PRIOR_PER_NEIGHBOR = 1 / 12
_TEMPER = 0.4
_DISTINCT = 4


@dataclass(frozen=True)
class Profiles:
    """The training units' factors, seen in several ways.

    Attributes
    ----------
    own
        Each unit's own factors, standardised.
    fine
        The factors' means over the nearest few units.
    smooth
        Their means over the neighbourhood.
    steered
        Means over neighbourhoods of several sizes that follow the layers.
    links
        Each unit's nearest among the training units.
    """

    own: Array
    fine: Array
    smooth: Array
    steered: list[Array]
    links: Array
    n_neighbors: int

    @property
    def prior_power(self) -> float:
        """Overlapping neighbourhoods count evidence many times, so the mixture's weights must count more too."""
        return 1 + _PRIOR_PER_NEIGHBOR * min(self.n_neighbors, 18)

    def views(self) -> list[Array]:
        """Each scale with few and with many factors."""
        widths = [min(max(2, round(share * self.own.shape[1])), self.own.shape[1]) for share in _FACTOR_SHARES]
        return [temper(view[:, :width]) for view in self.steered for width in widths]

    def merits(self, labels: Array, n_domains: int) -> tuple[float, float, float]:
        """How tight the domains are, how much of the unsmoothed factors they explain, and how simple their map is.

        A rim of blended units is tight, but explains nothing that its two sides do not, and it falls into pieces.
        """
        spread = tied_gaussians(temper(self.smooth), one_hot(labels, n_domains)).covariance
        units, slots = np.nonzero((labels[self.links] == labels[:, None]) & (self.links >= 0))
        alike = sp.coo_array((np.ones(len(units)), (units, self.links[units, slots])), (len(labels), len(labels)))
        pieces = np.bincount(connected_components(alike, directed=False)[1]) / len(labels)
        simplicity = float(pieces @ np.log(pieces))
        return -np.linalg.slogdet(spread)[1], explained_variance(self.own, labels, n_domains), simplicity


@dataclass(frozen=True)
class Consensus:
    """Soft labels from the best mixtures, and the `votes` of all of them; both are units by domains."""

    labels: Array
    votes: Array


def temper(points: Array) -> Array:
    """Pull extreme profiles in, so that one very distinct region does not claim several domains."""
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-6) ** _TEMPER


def explained_variance(points: Array, labels: Array, n_domains: int) -> float:
    """The variance between domains, summed over the features."""
    shares = np.bincount(labels, minlength=n_domains) / len(labels)
    means = group_means(points, labels, n_domains)
    return shares @ ((means - shares @ means) ** 2).sum(axis=1)


def start_labels(
    start: Start, profiles: Profiles, embedding: Array, n_domains: int, rng: np.random.Generator, *, warm: bool = True
) -> Consensus:
    """Cluster the `embedding`. A `warm` consensus draws on the factors as well."""
    if start == "community":
        labels = one_hot(merge_clusters(embedding, _communities(embedding, n_domains, rng), n_domains), n_domains)
        return Consensus(labels, labels)
    if start == "mixture":
        fits = thread_map(
            lambda seed: fit_mixture(embedding, kmeans(embedding, n_domains, seed), n_domains, n_steps=50), rng.spawn(6)
        )
        best = max(fits, key=lambda memberships: _log_likelihood(embedding, memberships))
        return Consensus(best, best)
    views = [*profiles.views(), temper(embedding)] if warm else [embedding, temper(embedding)] * 3
    recipes = list(product(views, _SHRINKAGES, (False, True)))

    def candidate(job: tuple[tuple[Array, float, bool], np.random.Generator]) -> tuple[Array, tuple[float, ...]]:
        (view, shrinkage, merged), seed = job
        if merged:
            first = merge_clusters(view, kmeans(view, min(3 * n_domains, len(view)), seed), n_domains)
        else:
            first = kmeans(view, n_domains, seed, n_steps=3)
        memberships = fit_mixture(view, first, n_domains, shrinkage=shrinkage, prior_power=profiles.prior_power)
        labels = memberships.argmax(axis=1)
        if len(np.unique(labels)) < n_domains:
            labels = first
        return labels, profiles.merits(labels, n_domains)

    candidates, merits = zip(*thread_map(candidate, zip(recipes, rng.spawn(len(recipes)), strict=True)), strict=True)
    scores = (merits - np.mean(merits, axis=0)) / (np.std(merits, axis=0) + 1e-12) @ _SCORE_WEIGHTS
    ranked = [candidates[index] for index in np.argsort(-scores)]
    labels = one_hot(ranked[0], n_domains)
    for _ in range(2):
        labels = _vote(ranked[: round(_KEPT_SHARE * len(ranked))], labels)
    if len(np.unique(labels.argmax(axis=1))) < n_domains:  # The vote lost a domain, so the best mixture decides.
        labels = 0.45 * labels + 0.55 * one_hot(ranked[0], n_domains)
    votes = _vote(ranked, labels)
    if warm:
        _regrow_small_domains(profiles, labels, votes)
    return Consensus(labels, votes)


def small_domain_share(n_domains: int) -> float:
    """The share of the units below which a domain counts as small."""
    return 0.16 / n_domains


def _regrow_small_domains(profiles: Profiles, labels: Array, votes: Array) -> None:
    """Smoothing and the tempered weights wear small and scattered domains down. Give them their units back."""
    n_domains = labels.shape[1]
    hard = labels.argmax(axis=1)
    sizes = np.bincount(hard, minlength=n_domains)
    sharp = fit_mixture(temper(profiles.fine), hard, n_domains, shrinkage=0.01, n_steps=4)
    # Only a domain that stays distinct may grow. Otherwise it would spread along the rim between two others.
    means = group_means(profiles.own, sharp.argmax(axis=1), n_domains)
    distinct = np.sort(squared_distances(means, means), axis=1)[:, 1] > _DISTINCT
    claimed = (distinct & (sizes < small_domain_share(n_domains) * len(hard)))[sharp.argmax(axis=1)]
    claimed &= (np.bincount(hard[claimed], minlength=n_domains) < sizes)[hard]
    labels[claimed] = votes[claimed] = sharp[claimed]


def _vote(candidates: list[Array], reference: Array) -> Array:
    """The mean of the candidates' memberships, after matching their domains to those of `reference`."""
    votes = np.zeros_like(reference)
    for labels in candidates:
        overlap = one_hot(labels, reference.shape[1]).T @ reference
        votes[np.arange(len(labels)), linear_sum_assignment(overlap, maximize=True)[1][labels]] += 1 / len(candidates)
    return votes


def _log_likelihood(points: Array, memberships: Array) -> float:
    """Of a converged mixture, up to a constant."""
    mixture = tied_gaussians(points, memberships)
    entropy = -(memberships * np.log(memberships)).sum() / len(points)
    return mixture.shares @ np.log(mixture.shares) - 0.5 * np.linalg.slogdet(mixture.covariance)[1] + entropy


def _communities(points: Array, at_least: int, rng: np.random.Generator) -> Array:
    """Louvain communities, at a resolution that gives enough of them."""
    edges = np.column_stack(kneighbors_graph(points, min(15, len(points) - 1)).nonzero())
    graph = igraph.Graph(len(points), edges).simplify()
    igraph.set_random_number_generator(random.Random(int(rng.integers(2**32))))
    try:
        resolution = 1.0
        while len(communities := graph.community_multilevel(resolution=resolution)) < at_least:
            resolution *= 2
    finally:
        igraph.set_random_number_generator(random)
    return np.array(communities.membership)
