"""Everything that a model reads from the user's data."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from stdyer._utils import Array

from ._containers import Data, get_table, lookup
from ._layout import Layout, read_groups, read_layout
from ._matrix import Matrix


@dataclass(frozen=True)
class Source:
    """Where in the data each input is found; see :func:`stdyer.tl.spatial_domains`."""

    layer: str | None = None
    use_rep: str | None = None
    spatial_key: str = "spatial"
    library_key: str | Literal[False] | None = None
    batch_key: str | Literal[False] | None = None
    connectivity_key: str | None = None
    stack: bool = False


@dataclass(frozen=True)
class Tissue:
    """Checked input. It holds no annotation, so no model can see one."""

    source: Source
    matrix: Matrix
    layout: Layout
    batches: Array
    batch_names: list[str]
    user_graph: sp.csr_array | None

    @property
    def n_units(self) -> int:
        """The number of spots or cells."""
        return self.matrix.shape[0]


def read_tissue(data: Data, source: Source, table_key: str | None = None) -> Tissue:
    """Read and check what `source` names, without touching the matrix's values."""
    table = get_table(data, table_key)
    layout = read_layout(data, source.spatial_key, source.library_key, table_key)
    if source.stack and len(layout.section_names) < 2:
        raise ValueError("`stack=True` needs several sections. Name their column with `library_key`.")
    if source.batch_key is None:
        batches, batch_names = layout.sections, layout.section_names
    else:
        batches, batch_names = read_groups(table, source.batch_key, "batch_key")
    matrix = read_matrix(table, source.layer, source.use_rep)
    return Tissue(source, matrix, layout, batches, batch_names, _read_graph(table, source))


def read_matrix(adata: AnnData, layer: str | None, use_rep: str | None) -> Matrix:
    """The expression in `X` or a layer, or a representation in `obsm`."""
    if use_rep is not None:
        if layer is not None:
            raise ValueError(f"Got both `layer={layer!r}` and `use_rep={use_rep!r}`. Pass one of them.")
        return Matrix(lookup(adata.obsm, use_rep, "use_rep", "`obsm`"), f"`obsm[{use_rep!r}]`", genes=None)
    genes = np.asarray(adata.var_names, dtype=str)
    note = adata.uns.get("log1p")
    log_base = note.get("base") if isinstance(note, dict) else None
    if layer is None:
        return Matrix(adata.X, "`X`", genes, log_base)
    return Matrix(lookup(adata.layers, layer, "layer", "`layers`"), f"`layers[{layer!r}]`", genes, log_base)


def _read_graph(adata: AnnData, source: Source) -> sp.csr_array | None:
    key = source.connectivity_key
    if key is None:
        return None
    if source.stack:
        raise ValueError(f"Got both `connectivity_key={key!r}` and `stack=True`, which builds a graph. Pass one.")
    graph = lookup(adata.obsp, key, "connectivity_key", "`obsp`")
    return sp.csr_array(graph.compute() if hasattr(graph, "compute") else graph)
