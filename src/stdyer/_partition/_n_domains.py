"""Choosing the number of domains."""

import numpy as np
import pandas as pd

from stdyer._mixture import kmeans, merged_clusters
from stdyer._settings import MAX_DOMAINS
from stdyer._utils import subsample

from ._levels import quick_mixtures
from ._views import Views, explained_variance

_TAIL = 6


def choose_n_domains(views: Views, rng: np.random.Generator) -> tuple[int, pd.DataFrame]:
    """The best number, and the evidence for each candidate.

    Candidates are judged on the unsmoothed factors, of which neither a rim of blended units nor a patch of smoothed
    noise explains much.
    """
    config = views.config
    sample = views.select(subsample(np.arange(len(views.own)), config.choice_units, rng))
    most = int(np.clip(len(sample.own) // config.min_domain_units, 2, MAX_DOMAINS))
    numbers = range(min(most, config.max_refitted), 1, -1)
    mixtures = quick_mixtures(sample, numbers, min(config.n_fine_clusters, len(sample.own) // 3), rng)
    means = [np.mean([explained_variance(sample.own, labels, numbers[0]) for labels in own]) for own in mixtures]
    explained = np.array([0, *means[::-1]])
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
