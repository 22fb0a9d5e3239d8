"""A fitted pipeline as plain arrays, in `uns` or in a file."""

import lazy_loader

# The parts of a model can be read without PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
