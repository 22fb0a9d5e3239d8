"""Files in and out: vendors' folders, labels for other programs, and the report."""

import lazy_loader

# The readers and the report have heavy imports of their own.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
