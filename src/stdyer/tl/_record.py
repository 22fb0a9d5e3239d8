"""Putting a prediction into the user's data, and taking the model out again."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from anndata import AnnData

from stdyer import _state
from stdyer._diagnostics import diagnose, report
from stdyer._input import Data, Matrix, Source, Tissue, UndeclaredSectionsError, read_tissue
from stdyer._pipeline import Pipeline, Prediction
from stdyer._results import Names, get_record, write_result
from stdyer._utils import Array
from stdyer.train._runner import Runner

# The share of labels on which a model may differ from its own result, once the data is cropped or normalised.
_MAX_DISAGREEMENT = 0.25


def new_record(
    pipeline: Pipeline, prediction: Prediction, names: list[str], colors: list[str], **params: Any
) -> dict[str, Any]:
    """What is stored in `uns`. `names` and `colors` belong to the columns of the prediction."""
    tissue = prediction.features.tissue
    params |= {"method": pipeline.network.method, "n_domains": len(names), "input_kind": pipeline.features.genes.kind}
    params |= asdict(tissue.source) | asdict(pipeline.settings)
    params |= {"n_neighbors": pipeline.neighborhood.size, "n_obs": tissue.n_rows}
    diagnostics = diagnose(prediction.features, prediction.labels, prediction.trust, names)
    report(diagnostics)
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


def write_prediction(adata: AnnData, key: str, prediction: Prediction, record: dict[str, Any]) -> None:
    """Write all fields of a result."""
    fields = {name: prediction.in_rows(name) for name in ("probabilities", "confidence", "embedding")}
    write_result(adata, key, **fields, record=record)


@dataclass(frozen=True)
class Fitted:
    """A stored result. `columns` says which column of its probabilities each of the model's domains went into."""

    record: dict[str, Any]
    pipeline: Pipeline
    names: Names
    columns: Array

    @classmethod
    def read(cls, adata: AnnData, key: str, accelerator: str) -> "Fitted":
        """The result under `key`."""
        record, names = get_record(adata, key), Names.of(adata, key)
        pipeline = _state.decode(record["model"], Runner(accelerator, 1).device)
        columns = np.asarray(record.get("columns", np.arange(len(pipeline.outputs))))
        if columns.max() + 1 != len(names.of_column):
            raise _different_fits(key)
        return cls(record, pipeline, names, columns)

    @property
    def codes(self) -> Array:
        """The current category of each of the model's domains, or -1."""
        return self.names.of_column[self.columns]

    @property
    def source(self) -> Source:
        """Where the inputs of the result were found."""
        return Source(**{name: self.record["params"].get(name) for name in asdict(Source())})

    def tissue(self, data: Data, table_key: str | None, matrix: Matrix | None = None) -> Tissue:
        """The labelled tissue. Sections that were joined to the fitted ones are told apart as the data suggests."""
        keep = self.names.labels.codes >= 0
        try:
            return read_tissue(data, self.source, table_key, matrix=matrix, keep=keep)
        except UndeclaredSectionsError as error:
            return read_tissue(
                data, replace(self.source, library_key=error.column), table_key, matrix=matrix, keep=keep
            )

    def check_one_fit(self, key: str, rows: Array, domains: Array, batches: Array) -> None:
        """Refuse labels unless the model's `domains` for these `rows` bear them out, in each of their `batches`."""
        codes = self.names.labels.codes[rows]
        known = codes >= 0
        sizes = np.bincount(batches[known])
        differing = np.bincount(batches[known], (self.codes[domains] != codes)[known])
        # A few units prove nothing, so they are allowed their chance.
        if (differing > _MAX_DISAGREEMENT * sizes + 2 * np.sqrt(sizes)).any():
            raise _different_fits(key)


def _different_fits(key: str) -> ValueError:
    return ValueError(
        f"The model in `uns[{key!r}]` does not give the labels in `obs[{key!r}]`. They come from different fits, as "
        "after concatenating fitted objects, or the expression was replaced. Fit the data as it is now."
    )
