"""The diagnostics and the methods of a report, in plain words."""

import json

import numpy as np

from stdyer._diagnostics import doubts
from stdyer._input import get_column
from stdyer._keys import Keys
from stdyer._results import fit_record
from stdyer._settings import SRDGNSettings, StDyerSettings
from stdyer._state import current
from stdyer.tl._sections import Labelled

_UNSURE = 0.5
_PAPERS = {
    "stdyer": "stDyer (Xu, Xu, Wang, Zhou and Zhang, Genome Biology 26, 34, 2025; doi:10.1186/s13059-025-03503-y)",
    "srdgn": "SR-DGN (Zhang et al., BMC Genomics, 2024; doi:10.1186/s12864-024-11072-w)",
}


def findings(labelled: Labelled, key: str) -> list[str]:
    """What a reader should know before trusting the map."""
    table, labels, found = labelled.table, labelled.labels, []
    if Keys(key).confidence in table.obs.columns:
        unsure = (get_column(table, Keys(key).confidence, "key") < _UNSURE).groupby(labels, observed=True)
        share = unsure.sum().sum() / unsure.size().sum()
        found.append(
            f"{share:.0%} of the cells or spots have a confidence below {_UNSURE}. That is usual along borders; "
            "colour the map by confidence to see where they lie."
        )
        found += [f"Most of domain {name} is uncertain." for name in unsure.mean().loc[lambda own: own > 0.5].index]
    if n_missing := int((labels.codes < 0).sum()):
        found.append(f"{n_missing:,} cells or spots have no domain, and are not shown.")
    record = fit_record(table, key)
    if record is not None and "diagnostics" in record:
        if n_empty := record["diagnostics"]["units"]["without_counts"]:
            found.append(f"{n_empty:,} cells or spots have no counts, and take the domain of their neighbours.")
        found += [finding for finding, _ in doubts(record["diagnostics"])]
    return found


def methods(labelled: Labelled, key: str) -> str:
    """A paragraph for a paper."""
    record = fit_record(labelled.table, key)
    if record is None:
        return f"The labels are those of the column “{key}”. They were not made by stdyer."
    params, model = record["params"], current(record["model"])
    method, settings = str(model["method"]), json.loads(str(model["settings"]))
    defaults = SRDGNSettings() if method == "srdgn" else StDyerSettings()
    changed = [
        f"{name} = {value}"
        for name, value in settings.items()
        if not np.array_equal(value, getattr(defaults, name, value))
    ]
    n_features, n_factors = model["features.projection.weights"].shape
    features = (
        f"{n_features:,} genes"
        if params.get("use_rep") is None
        else f"the {n_features} features of “{params['use_rep']}”"
    )
    wide = (
        f", within a wider view of about {round(4 * np.pi * params['width'] ** 2, -1):.0f} cells or spots"
        if params.get("width")
        else ""
    )
    sentences = [
        f"Spatial domains were found with stdyer {model['stdyer_version']}, an implementation of {_PAPERS[method]}.",
        f"It reduced {features} to {n_factors} spatial factors, and viewed each cell or spot with up to "
        f"{params['n_neighbors']} neighbours{wide}.",
    ]
    if np.abs(model["features.batches.shifts"]).max() > 1e-4:
        sentences.append(
            f"Technical differences between {len(model['features.batches.shifts'])} batches were corrected."
        )
    n_fitted = len(model["outputs"])
    if "labels_key" in params:
        sentences.append(f"The fit of {n_fitted} domains was guided by the labels in “{params['labels_key']}”.")
    else:
        chosen = "chosen from the data" if "n_domains_evidence" in record else "set in advance"
        sentences.append(f"The number of domains, {n_fitted}, was {chosen}.")
    sentences += [f"Its tree was then cut into {params['n_domains']}."] * int(params["n_domains"] != n_fitted)
    sentences += ["The model was fitted on a reference, and applied to this tissue."] * bool(params.get("transferred"))
    seed = "" if params.get("rng") is None else f", and the random seed was {params['rng']}"
    return " ".join([*sentences, f"The settings were {', '.join(changed) or 'the defaults'}{seed}."])
