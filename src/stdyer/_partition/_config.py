"""The constants of the partition. Prediction depends on none of them."""

from dataclasses import dataclass

from stdyer._utils import Config


@dataclass(frozen=True)
class PartitionConfig(Config):
    """How the units are viewed, how mixtures are fitted and ranked, and how their number is chosen."""

    scales: tuple[float, ...] = (2 / 3, 1, 4 / 3)
    # Sections never line up exactly, which already blurs the layers of a stack.
    stack_scale: float = 0.75
    elongation: float = 1.0
    factor_shares: tuple[float, ...] = (0.35, 0.5, 0.7, 1.0)
    norm_power: float = 0.4
    n_links: int = 6

    shrinkages: tuple[float, ...] = (0.03, 0.15)
    prior_per_neighbor: float = 1 / 12
    merit_weights: tuple[float, ...] = (1, 0.7, 0.7)
    kept_share: float = 0.3
    # A domain is small below this share of the mean size, and distinct beyond this squared distance from the others.
    small_share: float = 0.16
    distinct: float = 4.0

    max_chosen: int = 30
    min_domain_units: int = 15
    choice_units: int = 8000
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
