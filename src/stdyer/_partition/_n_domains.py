"""Choosing the number of domains."""

import numpy as np
import pandas as pd

from stdyer._mixture import fit_mixture, kmeans, merge_clusters
from stdyer._utils import subsample, thread_map

from ._views import Views, explained_variance


def choose_n_domains(views: Views, rng: np.random.Generator) -> tuple[int, pd.DataFrame]:
    """The best number, and the evidence for each candidate.

    Candidates are judged on the unsmoothed factors, of which neither a rim of blended units nor a patch of smoothed
    noise explains much.
    """
    config = views.config
    rows = subsample(np.arange(len(views.own)), config.choice_units, rng)
    own, scales = views.own[rows], [views.shrink(view[rows]) for view in views.layered]
    candidates = np.arange(2, np.clip(len(rows) // config.min_domain_units, 2, config.max_chosen) + 1)
    fine = [kmeans(view, min(config.n_fine_clusters, len(rows) // 3), rng) for view in scales]

    def explained_by(k: int) -> float:
        fits = (
            fit_mixture(
                view, merge_clusters(view, labels, k), k, shrinkage=0.05, prior_power=views.prior_power, n_steps=8
            )
            for view, labels in zip(scales, fine, strict=True)
        )
        return float(np.mean([explained_variance(own, fit.argmax(axis=1), k) for fit in fits]))

    explained = np.array(thread_map(explained_by, candidates))
    gains = np.diff(explained, prepend=0)
    # Where the gains end in a flat plateau, every domain that stands out from it is real, however faint.
    price = min(config.price, max(6 * gains[-6:].mean(), 0.12 * gains.max()))
    evidence = pd.DataFrame({"n_domains": candidates, "explained_variance": explained, "gain": gains})
    evidence["score"] = explained - price * (candidates - 1)
    return int(candidates[evidence["score"].argmax()]), evidence
