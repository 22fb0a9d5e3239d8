from ._compare_domains import compare_domains
from ._cut_domains import cut_domains
from ._domain_shapes import domain_shapes
from ._geometry import distance_to_domain, domain_contacts, domain_instances
from ._spatial_domains import spatial_domains
from ._svg_ig import svg_ig
from ._transfer_domains import transfer_domains

__all__ = [
    "compare_domains",
    "cut_domains",
    "distance_to_domain",
    "domain_contacts",
    "domain_instances",
    "domain_shapes",
    "spatial_domains",
    "svg_ig",
    "transfer_domains",
]
