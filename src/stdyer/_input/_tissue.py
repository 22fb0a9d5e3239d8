"""Everything that a model reads from the user's data."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from stdyer._utils import Array

from ._containers import Data, get_labels, get_table, lookup
from ._coordinates import SpatialKey
from ._layout import Layout, read_groups, read_layout, spread
from ._matrix import Matrix

_MAX_CATEGORIES = 5000


@dataclass(frozen=True)
class Source:
    """Where in the data each input is found; see :func:`stdyer.tl.spatial_domains`."""

    layer: str | None = None
    use_rep: str | None = None
    spatial_key: SpatialKey = "spatial"
    library_key: str | Literal[False] | None = None
    batch_key: str | Literal[False] | None = None
    connectivity_key: str | None = None
    stack: bool = False

    def __post_init__(self) -> None:
        # Values come from users and from files, in types that JSON does not take.
        if not isinstance(self.spatial_key, str):
            object.__setattr__(self, "spatial_key", tuple(map(str, self.spatial_key)))
        for name in ("library_key", "batch_key", "stack"):
            if isinstance(value := getattr(self, name), np.generic):
                object.__setattr__(self, name, value.item())


@dataclass(frozen=True)
class Tissue:
    """Checked input. It holds no annotation, so no model can see one.

    Its units are the `rows`, out of `n_rows`, that lie on the tissue; or, where bins are summed, `pools` has the unit
    of each of those rows. `source` says where the inputs were found.
    """

    source: Source
    matrix: Matrix
    layout: Layout
    batches: Array
    batch_names: list[str]
    user_graph: sp.csr_array | None
    rows: Array
    n_rows: int
    pools: Array | None = None

    @property
    def n_units(self) -> int:
        """The number of spots or cells."""
        return self.matrix.shape[0]

    @property
    def parts(self) -> Array:
        """The groups of units that may have been prepared apart: the sections, or the batches if there are more."""
        return max(self.layout.sections, self.batches, key=np.max)

    def of_rows(self, values: Any) -> Any:
        """The units' `values`, for each of `rows`."""
        return values if self.pools is None else values[self.pools]

    def spread(self, values: Array, fill: float) -> Array:
        """The units' `values` in all rows of the user's table."""
        values = self.of_rows(values)
        return values if len(self.rows) == self.n_rows else spread(values, self.rows, self.n_rows, fill)

    def units(self, rows: Array) -> Array:
        """The unit in each of these rows of the user's table, or -1."""
        return self.spread(np.arange(self.n_units), -1)[rows]

    def select(self, inside: Array) -> "Tissue":
        """The part in the rows of the user's table that are `inside`."""
        units = np.flatnonzero(inside[self.rows])
        (sections, section_codes), (batches, batch_codes) = (
            np.unique(codes[units], return_inverse=True) for codes in (self.layout.sections, self.batches)
        )
        names = [self.layout.section_names[section] for section in sections]
        return replace(
            self,
            matrix=self.matrix.select(units),
            layout=replace(self.layout.select(units), sections=section_codes, section_names=names, systems=None),
            batches=batch_codes,
            batch_names=[self.batch_names[batch] for batch in batches],
            user_graph=None if self.user_graph is None else self.user_graph[units][:, units],
            rows=self.rows[units],
        )


def read_tissue(
    data: Data, source: Source, table_key: str | None = None, *, matrix: Matrix | None = None, keep: Array | None = None
) -> Tissue:
    """Read and check what `source` names, or another `matrix`. Units off the tissue are left out, but for `keep`."""
    table = get_table(data, table_key)
    values = matrix or read_matrix(table, source.layer, source.use_rep)
    layout = read_layout(data, source.spatial_key, source.library_key, table_key, keep=keep, matrix=values)
    if source.stack and len(layout.section_names) < 2:
        raise ValueError("`stack=True` needs several sections. Name their column with `library_key`.")
    graph = _read_graph(table, source)
    rows = np.flatnonzero(layout.sections >= 0)
    if len(rows) < table.n_obs:
        values, layout = values.select(rows), layout.select(rows)
        graph = None if graph is None else graph[rows][:, rows]
    if source.batch_key is None:
        batches, batch_names = layout.sections, layout.section_names
    else:
        batches, batch_names = read_groups(table, source.batch_key, "batch_key", rows)
    found = replace(source, spatial_key=layout.spatial_key, library_key=layout.library_key)
    return Tissue(found, values, layout, batches, batch_names, graph, rows, table.n_obs)


def read_matrix(adata: AnnData, layer: str | None, use_rep: str | None) -> Matrix:
    """The expression in `X` or a layer, or a representation in `obsm` or `obs`."""
    if use_rep is not None:
        if layer is not None:
            raise ValueError(f"Got both `layer={layer!r}` and `use_rep={use_rep!r}`. Pass one of them.")
        if use_rep in adata.obs.columns and use_rep not in adata.obsm:
            labels = get_labels(adata, use_rep, "use_rep")
            if not 2 <= len(labels.categories) <= min(_MAX_CATEGORIES, adata.n_obs / 2):
                raise ValueError(
                    f"`use_rep={use_rep!r}` must have from 2 to {_MAX_CATEGORIES} categories that units share, such as "
                    f"cell types, but has {len(labels.categories)} values."
                )
            return Matrix.of_categories(labels, f"`obs[{use_rep!r}]`")
        return Matrix(lookup(adata.obsm, use_rep, "use_rep", "`obsm`"), f"`obsm[{use_rep!r}]`", genes=None)
    genes = np.asarray(adata.var_names, dtype=str)
    note = adata.uns.get("log1p")
    log_base = note.get("base") if isinstance(note, dict) else None
    if layer is None:
        return Matrix(adata.X, "`X`", genes, log_base)
    return Matrix(lookup(adata.layers, layer, "layer", "`layers`"), f"`layers[{layer!r}]`", genes, log_base)


def read_raw(adata: AnnData) -> Matrix:
    """The expression in `raw`, which has its own genes."""
    return Matrix(adata.raw.X, "`raw`", np.asarray(adata.raw.var_names, dtype=str))


def _read_graph(adata: AnnData, source: Source) -> sp.csr_array | None:
    key = source.connectivity_key
    if key is None:
        return None
    if source.stack:
        raise ValueError(f"Got both `connectivity_key={key!r}` and `stack=True`, which builds a graph. Pass one.")
    graph = lookup(adata.obsp, key, "connectivity_key", "`obsp`")
    return sp.csr_array(graph.compute() if hasattr(graph, "compute") else graph)
