"""From features to labels: mixtures, their consensus, the number of domains, refinement and confidence."""

from ._confidence import ConfidenceModel
from ._consensus import Consensus, Profiles, Start, small_domain_share, start_labels
from ._mixture import fit_mixture, kmeans, squared_distances, tied_gaussians
from ._n_domains import choose_n_domains
from ._refine import Refinement, fill_empty_domains, refine

__all__ = [
    "ConfidenceModel",
    "Consensus",
    "Profiles",
    "Refinement",
    "Start",
    "choose_n_domains",
    "fill_empty_domains",
    "fit_mixture",
    "kmeans",
    "refine",
    "small_domain_share",
    "squared_distances",
    "start_labels",
    "tied_gaussians",
]
