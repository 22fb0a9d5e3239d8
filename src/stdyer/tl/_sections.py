"""Any labels on their sections, as the measurements of geometry read them."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from stdyer._input import Data, Layout, Scale, SpatialKey, get_labels, get_table, read_scale
from stdyer._outlines import Mosaic
from stdyer._results import result_layout
from stdyer._utils import Array, thread_map


@dataclass(frozen=True)
class Labelled:
    """The `labels` in a `table`, where they lie, and at what scale."""

    table: AnnData
    labels: pd.Categorical
    layout: Layout
    scale: Scale

    @classmethod
    def read(
        cls,
        data: Data,
        key: str,
        microns_per_unit: float | None,
        spatial_key: SpatialKey | None,
        library_key: str | Literal[False] | None,
        table_key: str | None,
    ) -> "Labelled":
        """By default with the coordinates and sections of their fit."""
        table = get_table(data, table_key)
        layout = result_layout(data, key, spatial_key, library_key, table_key)
        return cls(table, get_labels(table, key), layout, read_scale(table, layout, microns_per_unit))

    @property
    def names(self) -> list[str]:
        """Of the labels."""
        return [str(name) for name in self.labels.categories]

    def parted(self, groups: Array) -> "Labelled":
        """With each section divided among the `groups` of its units."""
        on_tissue = self.layout.sections >= 0
        pairs = self.layout.sections.astype(np.int64) * (groups.max() + 1) + groups
        found, sections = np.unique(pairs[on_tissue], return_inverse=True)
        whole, parts = found // (groups.max() + 1), np.full(len(groups), -1)
        parts[on_tissue] = sections
        layout = replace(self.layout, sections=parts, section_names=[self.layout.section_names[s] for s in whole])
        return replace(self, layout=layout, scale=replace(self.scale, factors=self.scale.factors[whole]))

    def mosaics(self, codes: Array | None = None) -> list[tuple[Array, Mosaic]]:
        """The rows of each section, and the mosaic of the labels or of other `codes`, in the coordinates' units."""
        codes = self.labels.codes if codes is None else codes
        return thread_map(lambda rows: (rows, Mosaic.of(self.layout.coords[rows, :2], codes[rows])), self.layout.rows())
