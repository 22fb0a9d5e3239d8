"""Choosing the number of domains."""

import numpy as np
import pandas as pd

from stdyer._mixture import fit_mixture, kmeans, merged_clusters
from stdyer._settings import MAX_DOMAINS
from stdyer._utils import subsample, thread_map

from ._views import Views, explained_variance

_TAIL = 6


def choose_n_domains(views: Views, rng: np.random.Generator) -> tuple[int, pd.DataFrame]:
    """The best number, and the evidence for each candidate.

    Candidates are judged on the unsmoothed factors, of which neither a rim of blended units nor a patch of smoothed
    noise explains much.
    """
    config = views.config
    rows = subsample(np.arange(len(views.own)), config.choice_units, rng)
    own, scales = views.own[rows], [views.shrink(view[rows]) for view in views.layered]
    most = int(np.clip(len(rows) // config.min_domain_units, 2, MAX_DOMAINS))
    numbers = range(min(most, config.max_refitted), 1, -1)
    n_fine = min(config.n_fine_clusters, len(rows) // 3)
    starts = [list(merged_clusters(view, kmeans(view, n_fine, rng), numbers)) for view in scales]

    def explained_by(index: int) -> float:
        k, options = numbers[index], {"shrinkage": 0.05, "prior_power": views.prior_power}
        fits = (
            fit_mixture(view, first[index], k, n_steps=8, **options) for view, first in zip(scales, starts, strict=True)
        )
        return float(np.mean([explained_variance(own, fit.argmax(axis=1), k) for fit in fits]))

    explained = np.array([0, *thread_map(explained_by, range(len(numbers)))[::-1]])
    gains = np.diff(explained)
    floor = config.least_gain * gains.max()
    if most > numbers[0] and gains.max() < min(2 * config.price, gains[-_TAIL:].mean() / config.unspent):
        # No split stands out and the gains have hardly fallen, so there are many domains of a kind.
        fine = kmeans(views.shrink(views.smooth), min(2 * most, len(views.own) // 10), rng)
        further = range(most, 0, -1)
        joined = zip(merged_clusters(views.own, fine, further), further, strict=True)
        explained = np.array([explained_variance(views.own, labels, k) for labels, k in joined])[::-1]
        gains, floor = np.diff(explained), 0
    # Where the gains end in a flat plateau, every domain that stands out from it is real, however faint.
    price = min(config.price, max(_TAIL * gains[-_TAIL:].mean(), floor))
    numbers = range(2, len(explained) + 1)
    evidence = pd.DataFrame({"n_domains": numbers, "explained_variance": explained[1:], "gain": gains})
    evidence["score"] = explained[1:] - price * np.arange(1, len(explained))
    return numbers[int(evidence["score"].argmax())], evidence
