from ._labels import read_labels, write_labels
from ._read import read
from ._report import write_report

__all__ = ["read", "read_labels", "write_labels", "write_report"]
