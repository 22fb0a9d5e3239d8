"""What a fit or a transfer found out about the batches, the domains and the units."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from stdyer._features import Features
from stdyer._log import logger, warn
from stdyer._utils import Array, cross_count, group_means, group_rows, subsample

# A domain is private where one batch has this much of it, with all batches taken as equally large.
_PRIVATE_SHARE = 0.95
_DOUBTFUL_TRUST = 0.6
_LOW_AGREEMENT = 0.35
_MIN_UNITS = 20
_MAX_UNITS = 20_000
_N_SHOWN = 5


def diagnose(features: Features, labels: Array, trust: Array, names: list[str]) -> dict[str, Any]:
    """The tables of `uns[key]["diagnostics"]`. `trust` is that of each unit's label under its batch's shift."""
    tissue = features.tissue
    batch_names = np.array(tissue.batch_names)
    counts = cross_count(labels, tissue.batches, (len(names), len(batch_names)))
    first = [rows[0] for rows in group_rows(tissue.batches)]
    kinds = features.reader.kinds
    batches = {
        "batch": batch_names,
        "n_units": counts.sum(axis=0),
        "input_kind": [kinds.kinds[0 if kinds.codes is None else kinds.codes[row]].name for row in first],
        "shift": np.linalg.norm(features.shifts, axis=1) / np.linalg.norm(features.projection.scale),
        "uncertainty": features.uncertainty,
        "trust": np.bincount(tissue.batches, trust) / counts.sum(axis=0),
    }
    shares = counts / counts.sum(axis=0)
    private = (shares.max(axis=1) > _PRIVATE_SHARE * shares.sum(axis=1)) & (len(batch_names) > 1)
    agreement = _marker_agreement(features, labels, len(names))
    lowest = np.nan_to_num(agreement, nan=np.inf).argmin(axis=1)
    lowest_agreement = agreement[np.arange(len(names)), lowest]
    domains = {
        "domain": names,
        "n_units": counts.sum(axis=1),
        "private_to": np.where(private, batch_names[shares.argmax(axis=1)], ""),
        "marker_agreement": lowest_agreement,
        "differs_in": np.where(lowest_agreement < _LOW_AGREEMENT, batch_names[lowest], ""),
    }
    return {
        "batches": pd.DataFrame(batches).rename(index=str),
        "domains": pd.DataFrame(domains).rename(index=str),
        "units": {"off_tissue": tissue.n_rows - len(tissue.rows), "without_counts": int(features.empty.sum())},
    }


def recount(diagnostics: dict[str, Any], labels: Array, names: list[str]) -> dict[str, Any]:
    """The diagnostics of another cut. Its domains are only counted, since the genes are not read again."""
    domains = pd.DataFrame({"domain": names, "n_units": np.bincount(labels, minlength=len(names))})
    return diagnostics | {"domains": domains.rename(index=str)}


def report(diagnostics: dict[str, Any], is_restricted: bool) -> None:
    """Tell the user what they can act on."""
    batches = diagnostics["batches"]
    if (n_off := diagnostics["units"]["off_tissue"]) and not is_restricted:
        logger.info(f"{n_off} units with `in_tissue == 0` are left unlabelled")
    if batches["input_kind"].nunique() > 1:
        kinds = batches.groupby("input_kind")["batch"].agg(lambda own: _some([repr(name) for name in own]))
        logger.info("the values are " + "; ".join(f"{kind} in {own}" for kind, own in kinds.items()))
    for finding, advice in doubts(diagnostics):
        warn(f"{finding} {advice}".strip())


def doubts(diagnostics: dict[str, Any]) -> list[tuple[str, str]]:
    """Each finding that needs a look, in plain words, and what a user of the functions can do about it."""
    batches, domains, found = diagnostics["batches"], diagnostics["domains"], []
    if len(doubtful := batches[batches["trust"] < _DOUBTFUL_TRUST]):
        finding = (
            f"The batch effect of {_some([repr(name) for name in doubtful['batch']])} cannot be told from biology, as "
            "there is little variety of tissue in them. Their confidence is lowered."
        )
        found.append((finding, "If several were processed together, name those groups with `batch_key`."))
    for column, problem, meaning in (
        ("private_to", "comes almost entirely from", "That is its own biology, or a batch effect: check the markers."),
        ("differs_in", "lacks its usual markers in", "It may be other tissue there: try more domains."),
    ):
        rows = domains[domains[column] != ""] if column in domains else domains[:0]
        if cases := [f"domain {row['domain']} {problem} batch {row[column]!r}" for _, row in rows.iterrows()]:
            found.append((f"In this cohort, {_some(cases)}. {meaning}", ""))
    return found


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _N_SHOWN} more" if len(items) > _N_SHOWN else ""
    return ", ".join(items[:_N_SHOWN]) + more


def _marker_agreement(features: Features, labels: Array, n_domains: int) -> Array:
    """Domains by batches: how much of what marks a domain in the other batches is there. NaN where that is unclear.

    It is the slope of the domain's corrected genes in this batch on those in the others, so 1 is full agreement.
    """
    n_batches = len(features.shifts)
    agreement = np.full((n_domains, n_batches), np.nan)
    if n_batches == 1:
        return agreement
    units = subsample(np.flatnonzero(~features.empty), _MAX_UNITS, np.random.default_rng(0))
    genes = features.genes(units)
    origin = group_means(genes.values, genes.batches, n_batches) - genes.centres
    origin = np.average(origin, axis=0, weights=np.bincount(genes.batches, minlength=n_batches))
    for domain, members in enumerate(group_rows(labels[units], n_domains)):
        values, batches = genes.values[members], genes.batches[members]
        sizes = np.bincount(batches, minlength=n_batches)
        judged = (sizes >= _MIN_UNITS) & (len(members) - sizes >= _MIN_UNITS)
        if not judged.any():
            continue
        raw = group_means(values, batches, n_batches)
        variance = (sp.csr_array(values).power(2).sum() - sizes @ (raw**2).sum(axis=1)) / len(members)
        means = raw - genes.centres - origin
        n_others = (len(members) - sizes)[judged]
        others = (sizes @ means - sizes[judged, None] * means[judged]) / n_others[:, None]
        signal = (others**2).sum(axis=1) - variance / n_others
        # A domain that hardly stands out from the mean tissue has no markers to lose.
        clear = signal > np.maximum(variance / n_others, 0.02 * variance)
        agreement[domain, judged] = np.where(clear, (means[judged] * others).sum(axis=1) / signal.clip(1e-12), np.nan)
    return agreement
