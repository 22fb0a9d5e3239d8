"""Choosing the scale at which domains are told apart."""

from collections.abc import Callable
from itertools import product

import numpy as np

from stdyer._utils import subsample, thread_map

from ._consensus import Recipe, fit_candidate
from ._views import Views, explained_variance


def choose_width(
    views: Views, widened: Callable[[float], Views], n_domains: int, section_size: float, rng: np.random.Generator
) -> float:
    """The width of the view, in spacings of the units, at which the map is worth most; 0 for the neighbourhood's own.

    A wider view always shortens the borders and explains less of the single units. Where it only removes speckle, it
    shortens them a lot for little. Where it smears real structures, it pays dearly.
    """
    config = views.config
    # A view must stay small beside a mean domain, or it would round off the domains themselves.
    widths = [w for w in config.widths if 4 * np.pi * w**2 <= config.max_window_share * section_size / n_domains]
    if not widths:
        return 0.0
    # Many domains always speckle somewhere, which would speak for a wide view in any tissue.
    n_domains = min(n_domains, config.max_scale_domains)
    rows = subsample(np.arange(len(views.own)), config.choice_units, rng)

    def worth(views: Views) -> float:
        views = views.select(rows)
        spaces = views.spaces([views.smooth])[1:]
        recipes = list(product(spaces, [np.mean(config.shrinkages)], (False, True)))

        def measure(job: tuple[Recipe, np.random.Generator]) -> float:
            labels = fit_candidate(views, job[0], n_domains, job[1])
            border = 1 - np.trace(views.contacts(labels, n_domains)) / len(labels)
            explained = explained_variance(views.own, labels, n_domains)
            return np.log(explained + 1e-9) - config.border_price * np.log(border + config.min_border)

        return float(np.mean(thread_map(measure, zip(recipes, rng.spawn(len(recipes)), strict=True))))

    best, most = 0.0, worth(views) + config.wide_margin
    for width in widths:
        if (found := worth(widened(width))) <= most:
            break
        best, most = width, found
    return best
