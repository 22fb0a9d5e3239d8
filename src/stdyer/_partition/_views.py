"""The training units' factors, seen at several scales."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from stdyer._features import Features
from stdyer._graph import Graph, nearest_among, order_along_layers, window_mean, with_self
from stdyer._mixture import one_hot, tied_gaussians
from stdyer._utils import Array, blocks, group_means

from ._config import PartitionConfig


@dataclass(frozen=True)
class Views:
    """What the mixtures are fitted to and judged on.

    Attributes
    ----------
    own
        Each unit's own factors, standardised.
    fine
        The factors' means over the nearest few units.
    smooth
        Their means over the neighbourhood.
    layered
        Means over neighbourhoods of several sizes that follow the layers.
    links
        Each unit's nearest among the training units.
    prior_power
        Overlapping neighbourhoods count evidence many times, so a mixture's weights must count more too.
    """

    config: PartitionConfig
    own: Array
    fine: Array
    smooth: Array
    layered: list[Array]
    links: Array
    prior_power: float

    @classmethod
    def of(
        cls, features: Features, graph: Graph, units: Array, candidates: Array, n_nearest: int, config: PartitionConfig
    ) -> "Views":
        """The views of the ascending `units`, whose wider circles of neighbours are `candidates`."""
        factors, smooth = features.factors, graph.smooth(features.factors)
        coords = graph.layout.coords if graph.space is None else graph.space.coords
        contrast = [
            ((smooth[candidates[b]] - smooth[units[b], None]) ** 2).sum(axis=2) for b in blocks(len(units), 2048)
        ]
        along = order_along_layers(coords, units, candidates, np.concatenate(contrast), config.elongation)
        size = graph.width * (config.stack_scale if features.tissue.source.stack else 1)
        windows = [with_self(units, along[:, : max(1, round(scale * size))]) for scale in config.scales]
        centre = factors[units].mean(axis=0)
        return cls(
            config,
            own=(factors[units] - centre) / features.projection.scale,
            fine=graph.mean(factors, units, n_nearest) - centre,
            smooth=smooth[units] - centre,
            layered=[window_mean(factors, window) - centre for window in windows],
            links=nearest_among(coords[units], graph.layout.sections[units], config.n_links),
            prior_power=1 + config.prior_per_neighbor * min(graph.width, 18),
        )

    def shrink(self, points: Array) -> Array:
        """Pull extreme profiles in, so that one very distinct region does not claim several domains."""
        return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-6) ** self.config.norm_power

    def merits(self, labels: Array, n_domains: int) -> tuple[float, float, float]:
        """How tight the domains are, how much of the unsmoothed factors they explain, and how simple their map is.

        A rim of blended units is tight, but explains nothing that its two sides do not, and it falls into pieces.
        """
        spread = tied_gaussians(self.shrink(self.smooth), one_hot(labels, n_domains)).covariance
        units, slots = np.nonzero((labels[self.links] == labels[:, None]) & (self.links >= 0))
        alike = sp.coo_array((np.ones(len(units)), (units, self.links[units, slots])), (len(labels), len(labels)))
        pieces = np.bincount(connected_components(alike, directed=False)[1]) / len(labels)
        simplicity = float(pieces @ np.log(pieces))
        return -np.linalg.slogdet(spread)[1], explained_variance(self.own, labels, n_domains), simplicity


def explained_variance(points: Array, labels: Array, n_domains: int) -> float:
    """The variance between domains, summed over the features."""
    shares = np.bincount(labels, minlength=n_domains) / len(labels)
    means = group_means(points, labels, n_domains)
    return shares @ ((means - shares @ means) ** 2).sum(axis=1)
