"""The tree of domains: the fitted ones joined above, and each divided below.

Nodes are numbered in the order in which they split off, so the cut into n domains has the nodes 0 to n - 1. Node j
takes a part of its parent, which keeps its own number for the rest.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
from scipy.special import expit

from stdyer._mixture import fit_mixture, kmeans, merge_clusters, tied_gaussians
from stdyer._partition import Views, explained_variance, join_domains
from stdyer._settings import MAX_DOMAINS
from stdyer._utils import Array, Config, group_means, subsample, thread_map


@dataclass(frozen=True)
class TreeConfig(Config):
    """How far, and on how many units, domains are divided."""

    leaves_per_domain: int = 3
    min_leaves: int = 24
    min_leaf_units: int = 2
    split_units: int = 3000
    # Each try has a share of the factors, and starts from this many clusters.
    factor_shares: tuple[float, ...] = (0.35, 1.0)
    n_fine: tuple[int, ...] = (2, 5)
    shrinkage: float = 0.08


@dataclass(frozen=True)
class _Split:
    worth: float
    weights: Array
    bias: float


@dataclass(frozen=True)
class Tree:
    """Each array has an entry for each node.

    Attributes
    ----------
    parents
        The node that it splits from; 0 for the root.
    domains
        The fitted domain in which it ends up, when all splits are made.
    weights, biases
        Below the fitted domains: the log-odds of the split, from a unit's profile within its domain.
    shares, means
        Of the training units that end up in it: their share, and their mean factors.
    gains
        The variance of the standardised factors that its split explains.
    """

    parents: Array
    domains: Array
    weights: Array
    biases: Array
    shares: Array
    means: Array
    gains: Array

    @classmethod
    def fit(
        cls, views: Views, profiles: Array, labels: Array, n_domains: int, rng: np.random.Generator, config: TreeConfig
    ) -> "Tree":
        """From the training units' fitted `labels`, and their `profiles` within their domains."""
        joins = join_domains(views, labels, n_domains, rng)[::-1]
        domains = [0, *(joined for _, joined in joins)]
        nodes = np.argsort(domains)
        parents = [0, *(int(nodes[kept]) for kept, _ in joins)]
        splits = [_Split(0, np.zeros(profiles.shape[1]), 0)] * n_domains
        leaves = nodes[labels]

        def propose(job: tuple[int, np.random.Generator]) -> _Split | None:
            return _best_split(views, profiles, np.flatnonzero(leaves == job[0]), job[1], config)

        proposals = thread_map(propose, zip(range(n_domains), rng.spawn(n_domains), strict=True))
        n_leaves = min(MAX_DOMAINS, max(config.leaves_per_domain * n_domains, config.min_leaves))
        while len(parents) < n_leaves and any(proposals):
            parent = int(np.argmax([split.worth if split else -np.inf for split in proposals]))
            split, node = proposals[parent], len(parents)
            assert split is not None
            rows = np.flatnonzero(leaves == parent)
            leaves[rows[profiles[rows] @ split.weights + split.bias > 0]] = node
            parents.append(parent)
            domains.append(domains[parent])
            splits.append(split)
            proposals[parent], new = map(propose, zip((parent, node), rng.spawn(2), strict=True))
            proposals.append(new)

        weights, biases = (
            np.array([getattr(split, name) for split in splits], np.float32) for name in ("weights", "bias")
        )
        shares = (np.bincount(leaves, minlength=len(parents)) + 1e-3) / len(leaves)
        means = group_means(profiles, leaves, len(parents))
        tree = cls(np.array(parents), np.array(domains), weights, biases, shares, means, np.zeros(len(parents)))
        own = group_means(views.own, leaves, len(parents))
        explained = [shares @ (tree.pooled(own, n)[tree.cut(n)] ** 2).sum(axis=1) for n in range(1, len(parents) + 1)]
        return replace(tree, gains=np.diff(explained, prepend=explained[0]))

    @property
    def n_fitted(self) -> int:
        """The number of fitted domains."""
        return int(self.domains.max()) + 1

    def cut(self, n: int) -> Array:
        """For each node, the one that holds it in the cut into `n`."""
        holders = np.arange(len(self.parents))
        for node in range(n, len(holders)):
            holders[node] = holders[self.parents[node]]
        return holders

    def sizes(self, n: int) -> Array:
        """The share of the training units in each node of the cut into `n`."""
        return np.bincount(self.cut(n), self.shares)

    def pooled(self, values: Array, n: int) -> Array:
        """The means of the leaves' `values` in each node of the cut into `n`."""
        return (self.cut(n) == np.arange(n)[:, None]) * self.shares @ values / self.sizes(n)[:, None]

    def descend(self, probabilities: Array, profiles: Array | None) -> sp.csr_array:
        """Units by nodes: for each split on a unit's way down, its probability of going to the new node.

        It goes there if that is above a half. Above the fitted domains, the way leads to its likeliest one.
        Without `profiles` it ends there.
        """
        n_fitted = self.n_fitted
        fitted = np.argsort(self.domains[:n_fitted]).astype(np.uint8)[probabilities.argmax(axis=1)]
        members = {0: np.arange(len(fitted), dtype=np.int32)}
        columns = [(np.empty(0, np.int32), np.empty(0, np.float32))]
        for node in range(1, n_fitted if profiles is None else len(self.parents)):
            parent = self.parents[node]
            rows = members[parent]
            if node < n_fitted:
                holders = self.cut(node + 1)[:n_fitted]
                sides = np.zeros((n_fitted, 2), np.float32)
                sides[self.domains[:n_fitted]] = holders[:, None] == [parent, node]
                mass = (probabilities if node == 1 else probabilities.take(rows, axis=0)) @ sides
                odds, goes = mass[:, 1] / mass.sum(axis=1), holders[fitted[rows]] == node
            elif profiles is not None:
                logits = profiles.take(rows, axis=0) @ self.weights[node] + self.biases[node]
                odds, goes = expit(logits), logits > 0
            columns.append((rows, np.where(goes, odds.clip(0.501), odds.clip(1e-6, 0.499)).astype(np.float32)))
            members[parent], members[node] = rows[~goes], rows[goes]
        rows, odds = map(np.concatenate, zip(*columns, strict=True))
        ends = np.cumsum([0, *(len(rows) for rows, _ in columns)])
        ends = ends.astype(np.int32 if ends[-1] < 2**31 else np.int64)
        return sp.csc_array((odds, rows, ends), (len(fitted), len(columns))).tocsr()

    def leaves(self, splits: sp.csr_array, n: int) -> Array:
        """Each unit's node in the cut into `n`: the last one that it went to."""
        nodes = np.where((splits.data > 0.5) & (splits.indices < n), splits.indices, 0).astype(np.uint8)
        return sp.csr_array((nodes, splits.indices, splits.indptr), splits.shape).max(axis=1).toarray().ravel()

    def recut(self, probabilities: Array, nodes: Array, splits: sp.csr_array, n: int) -> tuple[Array, Array]:
        """From `probabilities` whose columns are these `nodes`, a whole cut: those of the cut into `n`, and its labels.

        The result is nodes by units. Off a unit's own way, a node is divided by the sizes of its parts.
        """
        ways = sp.csc_array(splits)
        masses = np.zeros((max(n, len(nodes)), len(probabilities)), np.float32)
        masses[nodes] = probabilities.T
        for node in range(len(nodes) - 1, n - 1, -1):
            masses[self.parents[node]] += masses[node]
        labels = self.leaves(splits, n)
        for node in range(len(nodes), n):
            own = slice(*ways.indptr[node : node + 2])
            rows, odds, parent = ways.indices[own], ways.data[own], self.parents[node]
            sizes = self.sizes(node + 1)
            np.multiply(masses[parent], np.float32(sizes[node] / sizes[[parent, node]].sum()), out=masses[node])
            masses[node, rows] = masses[parent, rows] * odds
            masses[parent] -= masses[node]
        masses = masses[:n]
        # Cuts must nest, so where another node would be likelier, the unit's own one is raised to match it.
        most = masses.max(axis=0)
        outvoted = np.flatnonzero(masses[labels, np.arange(len(labels))] < most)
        masses[labels[outvoted], outvoted] = 1.001 * most[outvoted]
        masses[:, outvoted] /= masses[:, outvoted].sum(axis=0)
        return masses, labels


def _best_split(
    views: Views, profiles: Array, rows: Array, rng: np.random.Generator, config: TreeConfig
) -> _Split | None:
    """The division of `rows` in two that explains most of the single units, and holds together in space."""
    if len(rows) < 2 * config.min_leaf_units:
        return None
    part = views.select(sample := subsample(rows, config.split_units, rng))
    own = profiles.take(sample, axis=0)
    centre = own.mean(axis=0)
    linked = part.links >= 0
    best = None
    for share, n_fine in zip(config.factor_shares, config.n_fine, strict=True):
        width = min(max(2, round(share * len(centre))), len(centre))
        points = own[:, :width] - centre[:width]
        first = merge_clusters(points, kmeans(points, min(n_fine, len(points)), rng, 3), 2)
        memberships = fit_mixture(points, first, 2, shrinkage=config.shrinkage, n_steps=6)
        weights, biases = tied_gaussians(points, memberships, config.shrinkage).classifier()
        weights = np.pad(weights[1] - weights[0], (0, len(centre) - width))
        bias = np.float32(biases[1] - biases[0] - weights @ centre)
        sides = (own @ weights + bias > 0).astype(int)
        if np.bincount(sides, minlength=2).min() < config.min_leaf_units:
            continue
        # Cohen's kappa between linked units, which is low for speckle.
        apart = np.count_nonzero((sides.take(part.links) != sides[:, None]) & linked) / max(1, linked.sum())
        together = max(0.05, 1 - apart / (2 * sides.var()))
        worth = len(rows) * explained_variance(part.own, sides, 2) * together
        if best is None or worth > best.worth:
            best = _Split(worth, weights, float(bias))
    return best
