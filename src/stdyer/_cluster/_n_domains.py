"""Choosing the number of domains."""

import numpy as np
import pandas as pd

from stdyer._utils import subsample, thread_map

from ._consensus import Profiles, explained_variance, temper
from ._mixture import fit_mixture, kmeans, merge_clusters

_MOST = 30
_UNITS_PER_DOMAIN = 15
_MAX_UNITS = 8000
_FINE_CLUSTERS = 64
# What a further domain must explain, as a share of one factor's variance.
_PRICE = 0.24
_PLATEAU = 6


def choose_n_domains(
    given: int | None, profiles: Profiles, rng: np.random.Generator
) -> tuple[int, pd.DataFrame | None]:
    """The `given` number; or else the best one, with the evidence for each candidate.

    Candidates are judged on the unsmoothed factors, of which neither a rim of blended units nor a patch of smoothed
    noise explains much.
    """
    if given is not None:
        return int(given), None
    rng = rng.spawn(1)[0]  # The fit then runs as it would with this number given.
    rows = subsample(np.arange(len(profiles.own)), _MAX_UNITS, rng)
    own, views = profiles.own[rows], [temper(view[rows]) for view in profiles.steered]
    candidates = np.arange(2, np.clip(len(rows) // _UNITS_PER_DOMAIN, 2, _MOST) + 1)
    fine = [kmeans(view, min(_FINE_CLUSTERS, len(rows) // 3), rng) for view in views]

    def explained_by(k: int) -> float:
        fits = (
            fit_mixture(
                view, merge_clusters(view, labels, k), k, shrinkage=0.05, prior_power=profiles.prior_power, n_steps=8
            )
            for view, labels in zip(views, fine, strict=True)
        )
        return float(np.mean([explained_variance(own, fit.argmax(axis=1), k) for fit in fits]))

    explained = np.array(thread_map(explained_by, candidates))
    gains = np.diff(explained, prepend=0)
    # Where the gains end in a flat plateau, every domain that stands out from it is real, however faint.
    price = min(_PRICE, max(6 * gains[-_PLATEAU:].mean(), 0.12 * gains.max()))
    evidence = pd.DataFrame({"n_domains": candidates, "explained_variance": explained, "gain": gains})
    evidence["score"] = explained - price * (candidates - 1)
    return int(candidates[evidence["score"].argmax()]), evidence
