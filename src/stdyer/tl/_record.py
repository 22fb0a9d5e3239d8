"""Putting a model's prediction into the user's data, and taking the model out again."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stdyer import _state
from stdyer._input import Source
from stdyer._pipeline import Pipeline, Prediction
from stdyer._results import write_result


def record_prediction(
    adata: AnnData,
    key: str,
    pipeline: Pipeline,
    prediction: Prediction,
    source: Source,
    *,
    names: pd.Categorical | None = None,
    colors: Sequence[str] | None = None,
    **params: Any,
) -> None:
    """Write all fields of a result. The domains are numbered unless `names` are given."""
    n_domains = prediction.probabilities.shape[1]
    params |= {"method": pipeline.network.method, "n_domains": n_domains, "input_kind": pipeline.features.genes.kind}
    params |= asdict(source) | asdict(pipeline.settings) | {"n_neighbors": pipeline.neighborhood.size}
    record = {
        "params": json.loads(json.dumps(params)),  # Turns tuples, which h5ad cannot hold, into lists.
        "history": pipeline.network.history,
        "model": _state.encode(pipeline),
    }
    if pipeline.evidence is not None:
        record["n_domains_evidence"] = pipeline.evidence
    if names is None:
        names = pd.Categorical.from_codes(np.arange(n_domains), [str(number) for number in range(n_domains)])
    colors = pipeline.colors.tolist() if colors is None else colors
    write_result(adata, key, **vars(prediction), names=names, colors=colors, record=record)


def recorded_source(record: dict[str, Any]) -> Source:
    """Where the inputs of a result were found."""
    values = {name: record["params"].get(name) for name in asdict(Source())}
    plain: dict[str, Any] = {name: bool(v) if isinstance(v, np.bool_) else v for name, v in values.items()}
    return Source(**plain)
