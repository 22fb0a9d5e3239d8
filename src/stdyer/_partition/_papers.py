"""The papers' own ways to start."""

import random
from collections.abc import Callable

import igraph
import numpy as np
import scipy.sparse as sp
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial import KDTree
from sklearn.decomposition import PCA
from sklearn.neighbors import kneighbors_graph

from stdyer._features import Inputs
from stdyer._graph import nearest_among, window_mean, with_self
from stdyer._input import Layout
from stdyer._mixture import fit_mixture, kmeans, one_hot, tied_gaussians
from stdyer._settings import Start
from stdyer._utils import Array, blocks, subsample, thread_map

from ._config import PaperConfig
from ._consensus import Partition, consensus
from ._views import Views


def cluster_embedding(
    start: Start, embedding: Array, views: Views, n_domains: int, rng: np.random.Generator
) -> Partition:
    """The best tied mixture on what a network made of the training units, or the consensus of many."""
    points = embedding - embedding.mean(axis=0)
    if start == "consensus":
        return consensus(views, [points, views.shrink(points)] * 3, n_domains, rng)
    fits = thread_map(
        lambda seed: fit_mixture(points, kmeans(points, n_domains, seed), n_domains, n_steps=50), rng.spawn(6)
    )
    labels = np.ascontiguousarray(max(fits, key=lambda memberships: _log_likelihood(points, memberships)))
    return Partition(labels, labels)


def cluster_communities(
    inputs: Inputs, layout: Layout, units: Array, n_domains: int, rng: np.random.Generator, config: PaperConfig
) -> Partition:
    """Find kinds of unit as Louvain communities, then join units by the kinds around them, by average linkage."""
    kinds = _communities(principal_components(inputs.rows, units, config.community_components, config), rng, config)
    around = nearest_among(layout.coords[units], layout.sections[units], config.niche_size - 1)
    shares = window_mean(one_hot(kinds, kinds.max() + 1), with_self(np.arange(len(units)), around))
    # Linkage takes quadratic time, so the other units follow the most similar one of a sample.
    sample = subsample(np.arange(len(units)), config.sample_size, rng)
    joined = cut_tree(linkage(shares[sample], "average"), n_domains)[:, 0]
    labels = joined[KDTree(shares[sample]).query(shares)[1]]
    labels[sample] = joined
    return Partition(one_hot(labels, n_domains), one_hot(labels, n_domains))


def principal_components(rows: Callable[[Array], Array], units: Array, n: int, config: PaperConfig) -> Array:
    """Up to `n` components of `rows(units)`, which is never held whole."""
    sample = rows(subsample(units, config.sample_size, np.random.default_rng(0)))
    axes = PCA(min(n, *sample.shape), random_state=0).fit(sample)
    return np.concatenate([axes.transform(rows(units[block])) for block in blocks(len(units), config.sample_size)])


def _log_likelihood(points: Array, memberships: Array) -> float:
    """Of a converged mixture, up to a constant."""
    mixture = tied_gaussians(points, memberships)
    entropy = -(memberships * np.log(memberships)).sum() / len(points)
    return mixture.shares @ np.log(mixture.shares) - 0.5 * np.linalg.slogdet(mixture.covariance)[1] + entropy


def _communities(points: Array, rng: np.random.Generator, config: PaperConfig) -> Array:
    """On the graph of shared nearest neighbours, weighted by their Jaccard index."""
    size = min(config.community_neighbors + 1, len(points))
    nearest = kneighbors_graph(points, size, include_self=True)
    shared = sp.triu(nearest @ nearest.T, 1, "coo")
    jaccard = shared.data / (2 * size - shared.data)
    kept = jaccard >= config.min_jaccard
    graph = igraph.Graph(len(points), np.column_stack([shared.row, shared.col])[kept])
    igraph.set_random_number_generator(random.Random(int(rng.integers(2**32))))
    try:
        kinds = np.array(graph.community_multilevel(jaccard[kept], resolution=config.resolution).membership)
    finally:
        igraph.set_random_number_generator(random)
    # Units that share too few neighbours with any other are one kind, and not one each.
    return np.unique(np.where(np.bincount(kinds)[kinds] > 1, kinds, -1), return_inverse=True)[1]
