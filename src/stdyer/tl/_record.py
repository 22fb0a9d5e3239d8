"""Putting a model's prediction into the user's data, and taking the model out again."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stdyer._input import Source
from stdyer._results import write_result
from stdyer.model import DomainModel
from stdyer.model._base import Prediction


def record_prediction(
    adata: AnnData,
    key: str,
    model: DomainModel,
    prediction: Prediction,
    source: Source,
    *,
    names: pd.Categorical | None = None,
    colors: Sequence[str] | None = None,
    **params: Any,
) -> None:
    """Write all fields of a result. The domains are numbered unless `names` are given."""
    n_domains = prediction.probabilities.shape[1]
    preparation = model._fit.preparation
    params |= {"method": model.method, "n_domains": n_domains, "input_kind": preparation.genes.kind}
    params |= asdict(source) | asdict(model.settings) | {"n_neighbors": preparation.n_neighbors}
    record = {
        "params": json.loads(json.dumps(params)),  # Turns tuples, which h5ad cannot hold, into lists.
        "history": pd.concat(model.history_.values(), axis=1),
        "model": model._to_arrays(),
    }
    if model.n_domains_evidence is not None:
        record["n_domains_evidence"] = model.n_domains_evidence
    if names is None:
        names = pd.Categorical.from_codes(np.arange(n_domains), [str(number) for number in range(n_domains)])
    colors = model._fit.colors.tolist() if colors is None else colors
    write_result(adata, key, **vars(prediction), names=names, colors=colors, record=record)


def recorded_source(record: dict[str, Any]) -> Source:
    """Where the inputs of a result were found."""
    values = {name: record["params"].get(name) for name in asdict(Source())}
    plain: dict[str, Any] = {name: bool(v) if isinstance(v, np.bool_) else v for name, v in values.items()}
    return Source(**plain)
