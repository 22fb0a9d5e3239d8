"""The third stage, which decides most of the result: the labels that the network is taught."""

from ._config import PaperConfig, PartitionConfig
from ._consensus import Partition, cluster_factors
from ._guided import GuideConfig, follow_guide
from ._levels import join_domains
from ._n_domains import choose_n_domains
from ._papers import cluster_communities, cluster_embedding, principal_components
from ._scale import choose_width
from ._views import Views, explained_variance

__all__ = [
    "GuideConfig",
    "PaperConfig",
    "Partition",
    "PartitionConfig",
    "Views",
    "choose_n_domains",
    "choose_width",
    "cluster_communities",
    "cluster_embedding",
    "cluster_factors",
    "explained_variance",
    "follow_guide",
    "join_domains",
    "principal_components",
]
