"""Tools: domains, their genes, their geometry, and tests between conditions."""

import lazy_loader

# Only the functions that run a network wait for PyTorch and scvi-tools to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
