"""Choosing the scale at which domains are told apart."""

from collections.abc import Callable
from itertools import product

import numpy as np

from stdyer._utils import Array, subsample, thread_map

from ._consensus import Recipe, fit_candidate
from ._views import Views, explained_variance


def choose_width(
    views: Views, widened: Callable[[float], Views], n_domains: int, section_size: float, rng: np.random.Generator
) -> float:
    """The width of the view, in spacings of the units, or 0 for the neighbourhood's own.

    The view grows for as long as it has speckle to remove, which shortens the borders. It stops before it smears real
    structures, which shows in how much of the single units the domains explain.
    """
    config = views.config
    # A view must stay small beside a mean domain, or it would round off the domains themselves.
    widths = [w for w in config.widths if 4 * np.pi * w**2 <= config.max_window_share * section_size / n_domains]
    if not widths:
        return 0.0
    n_domains = int(np.clip(n_domains - views.sides.max(), 2, config.max_refitted))
    # Islands keep their shores at any width.
    rows = subsample(np.flatnonzero(views.sides == 0), config.choice_units, rng)

    def assess(views: Views) -> Array:
        views = views.select(rows)
        spaces = views.spaces([views.smooth])[1:]
        recipes = list(product(spaces, [np.mean(config.shrinkages)], (False, True)))

        def measure(job: tuple[Recipe, np.random.Generator]) -> tuple[float, float]:
            labels = fit_candidate(views, job[0], n_domains, job[1])
            border = 1 - np.trace(views.contacts(labels, n_domains)) / len(labels)
            return explained_variance(views.own, labels, n_domains), border + config.min_border

        return np.mean(thread_map(measure, zip(recipes, rng.spawn(len(recipes)), strict=True)), axis=0)

    best, (at_first, before) = 0.0, assess(views)
    for width in widths:
        explained, border = assess(widened(width))
        if explained < config.min_explained * at_first or border > config.max_border * before:
            break
        best, before = width, border
    return best
