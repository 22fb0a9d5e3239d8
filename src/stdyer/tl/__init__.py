"""Tools: domains, their genes and their outlines."""

from ._cut_domains import cut_domains
from ._domain_shapes import domain_shapes
from ._spatial_domains import spatial_domains
from ._svg_ig import svg_ig
from ._transfer_domains import transfer_domains

__all__ = ["cut_domains", "domain_shapes", "spatial_domains", "svg_ig", "transfer_domains"]
