"""Tools: domains, their genes and their outlines."""

from ._domain_shapes import domain_shapes
from ._spatial_domains import spatial_domains
from ._svg_ig import svg_ig
from ._transfer_domains import transfer_domains

__all__ = ["domain_shapes", "spatial_domains", "svg_ig", "transfer_domains"]
