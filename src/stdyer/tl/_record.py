"""Putting a prediction into the user's data."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
from anndata import AnnData

from stdyer import _state
from stdyer._colors import further_colors
from stdyer._diagnostics import diagnose, report
from stdyer._features import Features
from stdyer._input import (
    get_labels,
    spread,
)
from stdyer._mixture import one_hot
from stdyer._prediction import Prediction
from stdyer._results import category_colors, stored_colors, write_result
from stdyer._utils import Array

from ._restriction import Rest

if TYPE_CHECKING:
    from stdyer._pipeline import Pipeline


def new_record(
    pipeline: "Pipeline", features: Features, prediction: Prediction, names: list[str], colors: list[str], **params: Any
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


def guide_colors(adata: AnnData, labels_key: str, pipeline: "Pipeline") -> list[str]:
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
