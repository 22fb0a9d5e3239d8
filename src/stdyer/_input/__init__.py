"""AnnData or SpatialData in; a checked matrix, coordinates and sections out."""

from ._containers import Data, copy_data, get_column, get_labels, get_table
from ._images import Image, find_image
from ._layout import Layout, read_groups, read_layout
from ._matrix import Matrix, Survey
from ._tissue import Source, Tissue, read_matrix, read_tissue

__all__ = [
    "Data",
    "Image",
    "Layout",
    "Matrix",
    "Source",
    "Survey",
    "Tissue",
    "copy_data",
    "find_image",
    "get_column",
    "get_labels",
    "get_table",
    "read_groups",
    "read_layout",
    "read_matrix",
    "read_tissue",
]
