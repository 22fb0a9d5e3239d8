"""Plots. They only draw: each takes `ax`, returns its axes and leaves the data alone."""

from ._charts import composition, history, n_domains
from ._domains import domains
from ._svg import svg
from ._tree import domain_tree

__all__ = ["composition", "domain_tree", "domains", "history", "n_domains", "svg"]
