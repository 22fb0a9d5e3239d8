"""Quick mixtures at many numbers of domains, and the joins that agree with them."""

import numpy as np

from stdyer._mixture import Joins, fit_mixture, hard_labels, kmeans, merged_clusters
from stdyer._utils import Array, cross_count, group_rows, subsample, thread_map

from ._views import Views


def quick_mixtures(views: Views, numbers: range, n_fine: int, rng: np.random.Generator) -> list[list[Array]]:
    """For each of the descending `numbers`, the labels of a mixture at each scale, from `n_fine` merged clusters."""
    scales = [views.shrink(view) for view in views.layered]

    def start(job: tuple[Array, np.random.Generator]) -> list[Array]:
        return list(merged_clusters(job[0], kmeans(job[0], n_fine, job[1]), numbers))

    def fit(job: tuple[int, tuple[Array, ...]]) -> list[Array]:
        number, firsts = job
        if number > views.config.max_refitted:
            return list(firsts)
        return [
            hard_labels(fit_mixture(view, first, number, shrinkage=0.05, prior_power=views.prior_power, n_steps=8))
            for view, first in zip(scales, firsts, strict=True)
        ]

    starts = thread_map(start, zip(scales, rng.spawn(len(scales)), strict=True))
    return thread_map(fit, zip(numbers, zip(*starts, strict=True), strict=True))


def join_domains(views: Views, labels: Array, n_domains: int, rng: np.random.Generator) -> Joins:
    """Each join is the one after which the domains agree best with mixtures of about their number.

    So a coarser cut comes close to a fit at that number, which joining the most similar domains does not.
    """
    if n_domains < 3:
        return [(0, 1)][: n_domains - 1]
    rows = subsample(np.arange(len(labels)), views.config.join_units, rng)
    rows = np.union1d(rows, np.concatenate([own[:5] for own in group_rows(labels)]))
    numbers = range(n_domains, 1, -1)
    mixtures = quick_mixtures(views.select(rows), numbers, min(len(rows), 2 * n_domains + 20), rng)
    tables = {
        number: [cross_count(labels[rows], found, (n_domains, number)).astype(float) for found in own]
        for number, own in zip(numbers, mixtures, strict=True)
    }
    members, left, joins = np.eye(n_domains), list(range(n_domains)), []
    while len(left) > 1:
        near = [table for number in range(len(left) - 2, len(left) + 1) for table in tables.get(number, [])]
        agreement = np.mean([_agreement_after_joining(members[left] @ table) for table in near], axis=0)
        np.fill_diagonal(agreement, -np.inf)
        kept, joined = (left[index] for index in sorted(divmod(int(agreement.argmax()), len(left))))
        members[kept] += members[joined]
        left.remove(joined)
        joins.append((kept, joined))
    return joins


def _agreement_after_joining(table: Array) -> Array:
    """The adjusted Rand index of a contingency `table`, for each pair of its rows that might be joined."""

    def pairs(counts: Array) -> float:
        return (counts * (counts - 1)).sum() / 2

    sizes = table.sum(axis=1)
    both, ours, theirs = pairs(table) + table @ table.T, pairs(sizes) + np.outer(sizes, sizes), pairs(table.sum(axis=0))
    chance = ours * theirs / pairs(sizes.sum())
    return (both - chance) / np.maximum((ours + theirs) / 2 - chance, 1e-9)
