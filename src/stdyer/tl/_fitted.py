"""A stored result, and the model in it."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from stdyer import _state
from stdyer._input import (
    Data,
    Matrix,
    Source,
    Tissue,
    UndeclaredSectionsError,
    get_column,
    read_tissue,
)
from stdyer._keys import Keys
from stdyer._prediction import Prediction
from stdyer._results import Names, get_record
from stdyer._tree import Tree
from stdyer._utils import Array

from ._restriction import Rest

if TYPE_CHECKING:
    from stdyer._pipeline import Pipeline

# The share of labels on which a model may differ from its own result, once the data is cropped or normalised.
_MAX_DISAGREEMENT = 0.25


@dataclass(frozen=True)
class Fitted:
    """A stored result. `columns` says which column of its probabilities each node of its cut went into."""

    record: dict[str, Any]
    tree: Tree
    names: Names
    columns: Array

    @classmethod
    def read(cls, adata: AnnData, key: str) -> "Fitted":
        """The result under `key`."""
        record, names = get_record(adata, key), Names.of(adata, key)
        tree = _state.decode_tree(record["model"])
        columns = np.asarray(record.get("columns", tree.domains[: tree.n_fitted]))
        if len(record.get("domains", columns)) != len(names.of_column):
            raise _different_fits(key)
        return cls(record, tree, names, columns)

    def pipeline(self, accelerator: str) -> "Pipeline":
        """The model."""
        from stdyer.train._runner import Runner  # Cuts and reports need no network, and so no scvi-tools.

        return _state.decode(self.record["model"], Runner(accelerator, 1).device)

    @property
    def codes(self) -> Array:
        """The current category of each node, or -1."""
        return self.names.of_column[self.columns]

    @property
    def source(self) -> Source:
        """Where the inputs of the result were found."""
        return Source(**{name: self.record["params"].get(name) for name in asdict(Source())})

    @property
    def inputs(self) -> list[object]:
        """The names of the fields that the result was made from."""
        source = self.source
        return [source.use_rep, source.spatial_key, source.library_key, source.batch_key]

    @property
    def restriction(self) -> dict[str, Any] | None:
        """The column and the labels inside which it was fitted, if any."""
        return self.record["params"].get("restrict_to")

    @property
    def is_guided(self) -> bool:
        """Whether its model learnt the user's names."""
        return "labels_key" in self.record["params"]

    @property
    def prefix(self) -> str:
        """What the numbers of its domains begin with."""
        return "" if self.restriction is None else str(self.restriction["prefix"])

    @property
    def inside(self) -> Array:
        """The units that the model labelled."""
        return self.names.unit_columns <= self.columns.max()

    def rest(self, adata: AnnData, key: str) -> Rest | None:
        """The labels that were kept outside the restriction."""
        return None if self.restriction is None else Rest.of(adata, key, self.inside)

    def prediction(self, adata: AnnData, key: str) -> tuple[Array, Prediction]:
        """The rows that the model labelled, and its results for them."""
        keys, rows = Keys(key), np.flatnonzero(self.inside)
        chosen = slice(None) if len(rows) == adata.n_obs else rows
        probabilities = np.asarray(adata.obsm[keys.probabilities])[chosen, : self.columns.max() + 1]
        if keys.splits in adata.obsm:
            stored = adata.obsm[keys.splits]
            splits = sp.csr_array(stored.compute() if hasattr(stored, "compute") else stored)
            splits = splits if len(rows) == adata.n_obs else splits[rows]
        elif len(self.tree.parents) == self.tree.n_fitted == probabilities.shape[1]:
            splits = self.tree.descend(probabilities, None)  # Format 1 has no splits below its domains.
        else:
            raise KeyError(f"`obsm[{keys.splits!r}]` is gone, so the result cannot be cut. Fit the data again.")
        confidence = get_column(adata, keys.confidence, "key").to_numpy(np.float32)[chosen]
        return rows, Prediction(
            probabilities, confidence, np.asarray(adata.obsm[keys.embedding])[chosen], splits, self.columns
        )

    def tissue(self, data: Data, table_key: str | None, matrix: Matrix | None = None) -> Tissue:
        """The labelled tissue. Sections that were joined to the fitted ones are told apart as the data suggests."""
        options: dict[str, Any] = {"matrix": matrix, "keep": self.inside}
        try:
            tissue = read_tissue(data, self.source, table_key, **options)
        except UndeclaredSectionsError as error:
            tissue = read_tissue(data, replace(self.source, library_key=error.column), table_key, **options)
        return tissue if self.restriction is None else tissue.select(self.inside)

    def check_one_fit(self, key: str, rows: Array, nodes: Array, batches: Array) -> None:
        """Refuse labels unless the model's `nodes` for these `rows` bear them out, in each of their `batches`."""
        if self.is_guided and not self.record["params"].get("transferred"):
            return  # Its labels also follow the places of the user's, which the model does not hold.
        codes, holders = self.names.unit_columns[rows], self.tree.cut(min(len(self.columns), self.tree.n_fitted))
        known = codes <= self.columns.max()
        # Fine splits may shift when the data is cropped, so only the fitted domains are compared.
        possible = np.zeros((len(holders), len(self.names.of_column) + 1), bool)
        possible[holders[: len(self.columns)], self.columns] = True
        sizes = np.bincount(batches[known])
        differing = np.bincount(batches[known], ~possible[holders[nodes], codes][known])
        # A few units prove nothing, so they are allowed their chance.
        if (differing > _MAX_DISAGREEMENT * sizes + 2 * np.sqrt(sizes)).any():
            raise _different_fits(key)


def _different_fits(key: str) -> ValueError:
    return ValueError(
        f"The model in `uns[{key!r}]` does not give the labels in `obs[{key!r}]`. They come from different fits, as "
        "after concatenating fitted objects, or the expression was replaced. Fit the data as it is now."
    )
