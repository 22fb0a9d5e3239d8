"""Putting a prediction into the user's data, and taking it and its model out again."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from stdyer import _state
from stdyer._colors import further_colors
from stdyer._diagnostics import diagnose, report
from stdyer._features import Features
from stdyer._input import (
    Data,
    Matrix,
    Source,
    Tissue,
    UndeclaredSectionsError,
    get_column,
    get_labels,
    read_tissue,
    spread,
)
from stdyer._keys import Keys
from stdyer._mixture import one_hot
from stdyer._pipeline import Pipeline
from stdyer._prediction import Prediction
from stdyer._results import Names, category_colors, get_record, stored_colors, write_result
from stdyer._tree import Tree
from stdyer._utils import Array
from stdyer.train._runner import Runner

from ._restriction import Rest

# The share of labels on which a model may differ from its own result, once the data is cropped or normalised.
_MAX_DISAGREEMENT = 0.25


def new_record(
    pipeline: Pipeline, features: Features, prediction: Prediction, names: list[str], colors: list[str], **params: Any
) -> dict[str, Any]:
    """What is stored in `uns`. `names` and `colors` belong to the columns of the prediction."""
    tissue, labels = features.tissue, prediction.labels
    params |= {"method": pipeline.network.method, "n_domains": len(names), "input_kind": pipeline.features.genes.kind}
    params |= asdict(tissue.source) | asdict(pipeline.settings) | {"n_obs": tissue.n_rows}
    params |= {"n_neighbors": pipeline.neighborhood.size, "width": pipeline.neighborhood.width}
    nodes = np.argmax(prediction.columns == np.arange(len(names))[:, None], axis=1)
    trust = pipeline.confidence.trust(features)[tissue.batches, pipeline.tree.domains[nodes][labels]]
    diagnostics = diagnose(features, labels, trust, names)
    report(diagnostics, "restrict_to" in params)
    record = {
        "params": json.loads(json.dumps(params)),  # Turns tuples, which h5ad cannot hold, into lists.
        "domains": np.array(names),
        "colors": np.array(colors),
        "columns": prediction.columns,
        "diagnostics": diagnostics,
        "history": pipeline.network.history,
        "model": _state.encode(pipeline),
    }
    return record if pipeline.evidence is None else record | {"n_domains_evidence": pipeline.evidence}


def guide_colors(adata: AnnData, labels_key: str, pipeline: Pipeline) -> list[str]:
    """The colours of a guided fit: the user's own for their names, if they have any."""
    if not stored_colors(adata, labels_key):
        return pipeline.colors.tolist()
    own = dict(zip(map(str, get_labels(adata, labels_key).categories), category_colors(adata, labels_key), strict=True))
    spare = further_colors(list(own.values()))
    return [own[name] if name in own else next(spare) for name in pipeline.names]


def write_prediction(
    adata: AnnData, key: str, prediction: Prediction, rows: Array, record: dict[str, Any], rest: Rest | None = None
) -> None:
    """Write all fields of a result. The `prediction` is for these `rows`, and the `rest` keep the labels they have."""
    fields = {name: getattr(prediction, name) for name in ("probabilities", "confidence", "embedding", "splits")}
    if len(rows) < adata.n_obs:
        fields = {name: spread(values, rows, adata.n_obs, 0) for name, values in fields.items()}
    if rest is not None:
        kept = one_hot(rest.labels.codes + 1, len(rest.colors) + 1)[:, 1:]
        fields["probabilities"] = np.hstack([fields["probabilities"], kept])
        fields["confidence"] = fields["confidence"] + rest.confidence
        spare = further_colors([*rest.colors, *record["colors"]])
        colors = [next(spare) if color in rest.colors else color for color in record["colors"]]
        names = [*record["domains"], *map(str, rest.labels.categories)]
        record = record | {"domains": np.array(names), "colors": np.array([*colors, *rest.colors])}
    write_result(adata, key, **fields, record=record)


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

    def pipeline(self, accelerator: str) -> Pipeline:
        """The model."""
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
