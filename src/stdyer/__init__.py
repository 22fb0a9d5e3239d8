"""Spatial domains in spatial transcriptomics."""

from importlib.metadata import version
from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from . import datasets, io, metrics, model, module, pl, pp, tl, train

__version__ = version("stdyer")
__all__ = ["datasets", "io", "metrics", "model", "module", "pl", "pp", "tl", "train"]

# scvi-tools and squidpy take seconds to import, so submodules load on first use.
__getattr__, __dir__, _ = lazy_loader.attach(__name__, submodules=__all__)
