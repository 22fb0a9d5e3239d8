"""AnnData or SpatialData in; a checked matrix, coordinates and sections out."""

from ._containers import Data, copy_data, get_column, get_labels, get_table, positions
from ._coordinates import SpatialKey
from ._elements import fit_affine, place_units, regions_of
from ._guide import Guide, read_labels
from ._images import Image, find_images
from ._layout import Layout, UndeclaredSectionsError, on_tissue, read_groups, read_layout, spread
from ._matrix import Matrix, Survey
from ._pooling import pool_bins
from ._tissue import Source, Tissue, read_matrix, read_raw, read_tissue
from ._units import SCALE_KEY, Scale, read_scale

__all__ = [
    "SCALE_KEY",
    "Data",
    "Guide",
    "Image",
    "Layout",
    "Matrix",
    "Scale",
    "Source",
    "SpatialKey",
    "Survey",
    "Tissue",
    "UndeclaredSectionsError",
    "copy_data",
    "find_images",
    "fit_affine",
    "get_column",
    "get_labels",
    "get_table",
    "on_tissue",
    "place_units",
    "pool_bins",
    "positions",
    "read_groups",
    "read_labels",
    "read_layout",
    "read_matrix",
    "read_raw",
    "read_scale",
    "read_tissue",
    "regions_of",
    "spread",
]
