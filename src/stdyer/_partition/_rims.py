"""Rims: rings and bands of units whose neighbourhoods blend two distinct domains."""

import numpy as np
from scipy.optimize import nnls

from stdyer._mixture import squared_distances
from stdyer._utils import Array, group_means

from ._views import Views


def find_rims(views: Views, labels: Array, n_domains: int) -> Array:
    """Which domains are thin, and a mere blend of sides that single units can tell apart."""
    config, contacts = views.config, views.contacts(labels, n_domains)
    thickness = np.diag(contacts) / contacts.sum(axis=1).clip(1)
    profiles, own = (group_means(values, labels, n_domains) for values in (views.smooth, views.own))
    rims = np.bincount(labels, minlength=n_domains) == 0
    for domain in np.argsort(thickness)[: (thickness < config.rim_thickness).sum()]:
        sides = np.flatnonzero(~rims & (np.arange(n_domains) != domain))
        if len(sides) < 2:
            break
        # The heavy last row makes the shares add up to one.
        offsets = (profiles[sides] - profiles[domain]).T
        shares = nnls(np.vstack([offsets, np.full(len(sides), 100)]), np.append(np.zeros(len(offsets)), 100))[0]
        is_blend = ((offsets @ shares) ** 2).sum() < config.rim_residual * (offsets**2).sum(axis=0).min()
        blended = own[sides[shares > 0.03]]
        # At a lower contrast, a real thin layer between large spots looks the same.
        rims[domain] |= is_blend and squared_distances(blended, blended).max() > config.rim_contrast
    return rims & (np.bincount(labels, minlength=n_domains) > 0)
