"""The training units' factors, seen at several scales."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from stdyer._features import Features
from stdyer._graph import (
    Graph,
    WideMean,
    nearest_among,
    order_along_layers,
    positions_among,
    reached,
    window_mean,
    with_self,
)
from stdyer._mixture import one_hot, tied_gaussians
from stdyer._utils import Array, blocks, cross_count, group_means, thread_map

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
    beside
        The same means at a near neighbour of each unit, which shows where the borders run.
    narrow
        The means over the neighbourhood, also where the other views are wide.
    layered
        Means over neighbourhoods of several sizes that follow the layers.
    links
        Each unit's nearest among the training units.
    sides
        Each unit's kind of island, or 0.
    prior_power
        Overlapping neighbourhoods count evidence many times, so a mixture's weights must count more too.
    """

    config: PartitionConfig
    own: Array
    fine: Array
    smooth: Array
    beside: Array
    narrow: Array
    layered: list[Array]
    links: Array
    sides: Array
    prior_power: float
    is_wide: bool = False

    @classmethod
    def of(
        cls, features: Features, graph: Graph, units: Array, candidates: Array, n_nearest: int, config: PartitionConfig
    ) -> "Views":
        """The views of the ascending `units`, whose wider circles of neighbours are `candidates`."""
        factors = features.factors
        smooth = graph.smooth(factors, wanted=reached(with_self(units, candidates), len(factors)))
        coords = graph.layout.coords if graph.space is None else graph.space.coords

        def contrast(rows: slice) -> Array:
            steps = smooth.take(candidates[rows], axis=0) - smooth[units[rows], None]
            return np.einsum("ijk,ijk->ij", steps, steps)

        contrasts = np.concatenate(thread_map(contrast, blocks(len(units), 256)))
        along = order_along_layers(coords, units, candidates, contrasts, config.elongation)
        windows = [with_self(units, along[:, : max(1, round(scale * graph.width))]) for scale in config.scales]
        centre = factors[units].mean(axis=0)
        return cls(
            config,
            own=(factors[units] - centre) / features.projection.scale,
            fine=graph.mean(factors, units, n_nearest) - centre,
            smooth=smooth[units] - centre,
            beside=smooth[_beside(graph, units)] - centre,
            narrow=smooth[units] - centre,
            layered=[window_mean(factors, window) - centre for window in windows],
            links=nearest_among(coords[units], graph.layout.sections[units], config.n_links),
            sides=np.zeros(len(units), np.uint8) if graph.sides is None else graph.sides[units],
            prior_power=1 + config.prior_per_neighbor * min(graph.width, 18),
        )

    def widened(self, graph: Graph, units: Array, means: list[WideMean]) -> "Views":
        """With wide `means` in place of those over the neighbourhood. The first is the main one."""
        layered = [wide.around(graph, units) for wide in means]
        centre = layered[0].mean(axis=0)
        layered, beside = [view - centre for view in layered], means[0].around(graph, _beside(graph, units)) - centre
        return replace(self, smooth=layered[0], beside=beside, layered=layered, is_wide=True)

    def select(self, rows: Array) -> "Views":
        """The views of these ascending rows."""
        names = "own", "fine", "smooth", "beside", "narrow", "sides"
        arrays = {name: getattr(self, name).take(rows, axis=0) for name in names}
        links = positions_among(rows, len(self.own)).take(self.links.take(rows, axis=0))
        return replace(self, **arrays, layered=[view.take(rows, axis=0) for view in self.layered], links=links)

    def spaces(self, views: list[Array]) -> list[Array]:
        """Each of `views`, with few and with many factors."""
        n_factors = self.own.shape[1]
        widths = [min(max(2, round(share * n_factors)), n_factors) for share in self.config.factor_shares]
        return [self.shrink(view[:, :width]) for view in views for width in widths]

    @cached_property
    def _shrunk(self) -> tuple[Array, Array, Array]:
        """`smooth` and `beside` as the mixtures see them, and the scatter of the first."""
        smooth = self.shrink(self.smooth)
        return smooth, self.shrink(self.beside), smooth.T.astype(np.float64) @ smooth

    def contacts(self, labels: Array, n_domains: int) -> Array:
        """How often a unit of each domain has a neighbour in each, when both are labelled from their profiles."""
        smooth, beside, scatter = self._shrunk
        weights, biases = tied_gaussians(smooth, one_hot(labels, n_domains), 0.05, scatter).classifier()
        here, there = ((view @ weights.T + biases).argmax(axis=1) for view in (smooth, beside))
        return cross_count(here, there, (n_domains, n_domains))

    def shrink(self, points: Array) -> Array:
        """Pull extreme profiles in, so that one very distinct region does not claim several domains."""
        return points / np.einsum("ij,ij->i", points, points).clip(1e-12)[:, None] ** (self.config.norm_power / 2)

    def merits(self, labels: Array, n_domains: int) -> tuple[float, float, float]:
        """How tight the domains are, how much of the unsmoothed factors they explain, and how simple their map is.

        A rim of blended units is tight, but explains nothing that its two sides do not, and it falls into pieces.
        """
        smooth, _, scatter = self._shrunk
        spread = tied_gaussians(smooth, one_hot(labels, n_domains), scatter=scatter).covariance
        # A link to another domain is bent back to the unit, so that every row keeps its length.
        units = np.arange(len(labels) + 1, dtype=np.int32)
        ends = np.where((labels.take(self.links) == labels[:, None]) & (self.links >= 0), self.links, units[:-1, None])
        alike = sp.csr_array((np.ones(ends.size), ends.ravel(), units * ends.shape[1]), (len(labels),) * 2)
        pieces = np.bincount(connected_components(alike, directed=False)[1]) / len(labels)
        simplicity = float(pieces @ np.log(pieces))
        return -np.linalg.slogdet(spread)[1], explained_variance(self.own, labels, n_domains), simplicity


def _beside(graph: Graph, units: Array) -> Array:
    neighbors = graph.neighbors[units, min(5, graph.width - 1)]
    return np.where(neighbors < 0, units, neighbors)


def explained_variance(points: Array, labels: Array, n_domains: int) -> float:
    """The variance between domains, summed over the features."""
    shares = np.bincount(labels, minlength=n_domains) / len(labels)
    means = group_means(points, labels, n_domains)
    return shares @ ((means - shares @ means) ** 2).sum(axis=1)
