"""Tests between conditions."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from statsmodels.stats.multitest import multipletests

from stdyer._docs import shared
from stdyer._input import Data, SpatialKey, UndeclaredSectionsError, get_column, get_labels, positions, read_groups
from stdyer._log import warn
from stdyer._results import fit_record
from stdyer._statistics import Design
from stdyer._utils import Array, cross_count, varying

from ._geometry import MIN_UNITS, measure_contacts, measure_instances
from ._sections import Labelled

MEASURES = ("share", "instance_size", "instance_number", "contact")


@shared
def compare_domains(
    data: Data,
    condition_key: str,
    *,
    sample_key: str,
    reference: str | None = None,
    covariates: str | Sequence[str] = (),
    measures: str | Sequence[str] = MEASURES,
    key: str = "domain",
    spatial_key: SpatialKey | None = None,
    library_key: str | Literal[False] | None = None,
    table_key: str | None = None,
) -> pd.DataFrame:
    """Test which domains differ between conditions, with donors as the replicates.

    A donor's sections are pooled. If donors are in several conditions, the design is paired, and each is compared
    with itself. The tests are moderated t-tests of a linear model on the log scale, as in limma.

    Parameters
    ----------
    {data}
    condition_key
        The column of `obs` with two or more conditions.
    sample_key
        The column of `obs` that names the donors.
    reference
        The condition that the others are compared with. By default the first category.
    covariates
        Columns of `obs` to adjust for, such as age or sex.
    measures
        Some of these: the domain's "share" of the units; its median "instance_size" and its "instance_number" for each
        area of tissue, as in :func:`domain_instances`; and each "contact", as the ratio of :func:`domain_contacts`.
    {any_key}
    {layout_keys}

    Returns
    -------
    One row for each `domain`, `measure` and `contrast` that can be tested. A contact's measure is called "contact with"
    the other domain. `effect` is the log2 fold change, and `low` and `high` bound its 95% interval. `padj` is the
    `pvalue` after Benjamini and Hochberg's correction, among all tests of the same one of `measures`.

    Examples
    --------
    >>> import stdyer as st
    >>> adata = st.datasets.simulate(300, 3, pattern="blobs", n_sections=6)
    >>> adata.obs["group"] = adata.obs["section"].isin(["S0", "S1", "S2"]).map({True: "ill", False: "healthy"})
    >>> tests = st.tl.compare_domains(adata, "group", sample_key="section", key="truth", measures="share")
    >>> list(tests["contrast"].unique())
    ['ill vs healthy']
    """
    measures = [MEASURES[position] for position in positions(measures, list(MEASURES), "measures")]
    try:
        labelled = Labelled.read(data, key, None, spatial_key, library_key, table_key)
    except UndeclaredSectionsError as error:
        labelled = Labelled.read(data, key, None, spatial_key, error.column, table_key)
    table, sections = labelled.table, labelled.layout.sections
    rows = np.flatnonzero(sections >= 0)
    samples, sample_names = read_groups(table, sample_key, "sample_key", rows)
    conditions, names = read_groups(table, condition_key, "condition_key", rows)
    if len(names) < 2:
        raise ValueError(f"`obs[{condition_key!r}]` has only the condition {names[0]!r}, and at least two are needed.")
    # Donors side by side in one undivided frame are sections of their own.
    is_divided = len(labelled.layout.section_names) > 1
    pieces, piece_names = (sections[rows], labelled.layout.section_names) if is_divided else (samples, sample_names)
    if len(mixed := varying(conditions, pieces)):
        raise ValueError(
            f"`obs[{condition_key!r}]` varies within the section {piece_names[mixed[0]]!r}. A condition belongs to "
            "whole sections; if those are separate pieces of tissue, name them with `library_key`."
        )

    pairs, replicate = np.unique(samples.astype(np.int64) * len(names) + conditions, return_inverse=True)
    replicates = pd.DataFrame(np.column_stack(np.divmod(pairs, len(names))), columns=["sample", "condition"])
    donors = [sample_names[sample] for sample in replicates["sample"]]
    adjusted = {
        name: _of_replicates(labelled, name, rows, replicate, donors) for name in np.atleast_1d(covariates).tolist()
    }
    first = 0 if reference is None else positions(reference, names, "reference")[0]
    design = Design.of(replicates, names, first, pd.DataFrame(adjusted))

    groups = np.zeros(len(sections), int)
    groups[rows] = replicate
    values = _measure(labelled.parted(groups), groups, measures)
    tests = [own for name in measures if len(own := design.test(values[name]))]
    if not tests:
        raise ValueError(f"No measure of `obs[{key!r}]` varies among enough donors to be tested.")
    _warn_of_absorption(labelled, key, rows, conditions)
    found = pd.concat([own.assign(padj=multipletests(own["pvalue"], method="fdr_bh")[1]) for own in tests])
    labels = pd.DataFrame(found.pop("column").tolist(), columns=["domain", "measure"])
    return pd.concat([labels, found.reset_index(drop=True)], axis=1)


def _of_replicates(labelled: Labelled, name: str, rows: Array, replicate: Array, donors: list[str]) -> pd.Series:
    column = get_column(labelled.table, name, "covariates").iloc[rows]
    grouped = column.groupby(replicate)
    for bad, problem in ((column.isna().groupby(replicate).any(), "is missing"), (grouped.nunique() > 1, "varies")):
        if bad.any():
            raise ValueError(f"The covariate {name!r} {problem} in the donor {donors[bad.argmax()]!r}. Give one value.")
    return grouped.first()


def _measure(labelled: Labelled, replicate: Array, measures: list[str]) -> dict[str, pd.DataFrame]:
    """For each measure, replicates by pairs of a domain and the measure's name."""
    names, codes = labelled.names, labelled.labels.codes
    counts = pd.DataFrame(cross_count(replicate, codes, (replicate.max() + 1, len(names))))
    values = {"share": counts.div(counts.sum(axis=1), axis=0)}
    if measures != ["share"]:
        instances, contacts, areas = [], [], np.zeros(len(counts))
        for (rows, mosaic), scale in zip(labelled.mosaics(), labelled.scale.factors, strict=True):
            owner = replicate[rows[0]]
            instances.append(measure_instances(mosaic, scale, MIN_UNITS).assign(replicate=owner))
            contacts.append(measure_contacts(mosaic, scale, len(names)).assign(replicate=owner))
            areas[owner] += mosaic.areas[mosaic.labels >= 0].sum() * scale**2
        sizes = pd.concat(instances).groupby(["replicate", "domain"])["area"]
        values["instance_size"] = sizes.median().unstack().reindex(counts.index)
        numbers = sizes.size().unstack().reindex(index=counts.index, columns=counts.columns).fillna(0)
        values["instance_number"] = numbers.div(areas, axis=0)
        pooled = pd.concat(contacts).groupby(["replicate", "domain", "other"]).sum()
        ratios = (pooled["length"] / pooled["expected"]).unstack(["domain", "other"]).reindex(counts.index)
        # A contact that few donors have at all is a matter of chance.
        ratios = ratios.loc[:, (ratios > 0).mean() >= 0.25].sort_index(axis=1)
        contact_names = [(names[domain], f"contact with {names[other]}") for domain, other in ratios.columns]
        values["contact"] = ratios.set_axis(pd.Index(contact_names, tupleize_cols=False), axis=1)
    for name in set(values) - {"contact"}:
        values[name].columns = pd.Index([(names[code], name) for code in values[name]], tupleize_cols=False)
    return values


def _warn_of_absorption(labelled: Labelled, key: str, rows: Array, conditions: Array) -> None:
    """Where every batch has one condition, a shift that the condition causes is removed with the batch's."""
    record = fit_record(labelled.table, key)
    if record is None or record["params"].get("batch_key") not in (None, *labelled.table.obs):
        return
    shifts = record["diagnostics"]["batches"]["shift"] if "diagnostics" in record else [1]
    batch_key = record["params"].get("batch_key")
    batches = (labelled.layout.sections if batch_key is None else get_labels(labelled.table, batch_key).codes)[rows]
    if np.max(shifts) > 0.01 and not len(varying(conditions, batches)):
        warn(
            "The fit corrected batches, and each batch has a single condition. A change that affects a whole sample "
            "evenly was removed with its batch effect, so a missing difference proves little. To check, fit with "
            "`batch_key=False`, or with batches that span the conditions."
        )
