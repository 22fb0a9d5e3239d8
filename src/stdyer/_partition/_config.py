"""The constants of the partition. Prediction depends on none of them."""

from dataclasses import dataclass

from stdyer._utils import Config


@dataclass(frozen=True)
class PartitionConfig(Config):
    """How the units are viewed, how mixtures are fitted and ranked, and how their number is chosen."""

    scales: tuple[float, ...] = (2 / 3, 1, 4 / 3)
    elongation: float = 1.0
    factor_shares: tuple[float, ...] = (0.35, 0.5, 0.7, 1.0)
    norm_power: float = 0.4
    n_links: int = 6

    shrinkages: tuple[float, ...] = (0.03, 0.15)
    prior_per_neighbor: float = 1 / 12
    merit_weights: tuple[float, ...] = (1, 0.7, 0.7)
    kept_share: float = 0.3
    # Mixtures agree if even their least alike domains overlap this much.
    settled_overlap: float = 0.95
    # A domain is small below this share of the mean size.
    small_share: float = 0.16

    # The wide views to try, as standard deviations in spacings of the units: from 100 units to 3,200.
    widths: tuple[float, ...] = (2.8, 4.0, 5.6, 8.0, 11.0, 16.0)
    wide_scales: tuple[float, ...] = (1, 0.8, 1.25)
    max_window_share: float = 0.1
    # A wider view must keep this share of the explained variance, and leave at most this share of the borders.
    min_explained: float = 0.73
    max_border: float = 0.75
    min_border: float = 0.01
    wide_say: float = 0.5

    # A rim's units have less than this share of their neighbours in it, and its sides lie this squared distance apart.
    rim_thickness: float = 0.7
    rim_contrast: float = 30.0
    rim_residual: float = 0.3
    rim_attempts: int = 3

    max_refitted: int = 30
    min_domain_units: int = 15
    # As shares of the largest gain: one that is still large, and one that is never worth a domain.
    unspent: float = 0.15
    least_gain: float = 0.12
    choice_units: int = 8000
    join_units: int = 3000
    n_fine_clusters: int = 64
    # What a further domain must explain, as a share of one factor's variance.
    price: float = 0.24


@dataclass(frozen=True)
class PaperConfig(Config):
    """The starts of the stDyer paper, with the values of its authors' released settings."""

    mixture_components: int = 20
    community_components: int = 50
    community_neighbors: int = 8
    min_jaccard: float = 0.15
    resolution: float = 2.0
    niche_size: int = 30
    sample_size: int = 5000
