"""The constants of the features."""

from dataclasses import dataclass

from stdyer._utils import Config


@dataclass(frozen=True)
class FeatureConfig(Config):
    """How genes are chosen, scaled and reduced."""

    # Bins on a grid are summed until they have about this many counts.
    min_counts: float = 400.0
    min_detections: int = 3
    max_z_score: float = 10.0
    max_components: int = 100
    # With fewer units for each component, chance agreement between neighbours outranks the real one.
    units_per_component: int = 30
    agreement_power: float = 0.75
    # The share of a model's genes that new data must have, and of a factor that they must retain to restore it.
    min_gene_overlap: float = 0.5
    min_retained: float = 0.2
