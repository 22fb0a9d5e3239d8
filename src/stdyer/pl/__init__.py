"""Plots. They only draw: each takes `ax`, returns its axes and leaves the data alone."""

from ._charts import composition, history, n_domains
from ._domains import domains
from ._findings import comparison, gradient
from ._svg import svg
from ._tree import domain_tree

__all__ = ["comparison", "composition", "domain_tree", "domains", "gradient", "history", "n_domains", "svg"]
