"""The genes behind each domain."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stdyer._docs import shared
from stdyer._features import Expression, GeneSpace, holds_expression
from stdyer._input import Data, Matrix, copy_data, get_table, read_matrix, read_raw
from stdyer._log import logger
from stdyer._results import check_target, clear_for, is_markers, stamp
from stdyer._utils import Array, Seed, check_count, group_rows, subsample

from ._fitted import Fitted

# A few corrected labels hardly change what marks a domain.
_MAX_MOVED = 0.1
_N_STEPS = 25


@shared
def svg_ig(
    data: Data,
    *,
    key: str = "domain",
    n_genes: int = 50,
    max_units: int = 200,
    layer: str | None = None,
    table_key: str | None = None,
    key_added: str = "svg_ig",
    rng: Seed = 0,
    accelerator: str = "auto",
    copy: bool = False,
) -> Data | None:
    """Rank the genes that drive each domain, by integrated gradients.

    A gene's score is its share of the rise in the domain's probability, from the profiles of the other domains to
    the observed ones of a unit and its neighbours, averaged over the domain's units. A gene can support a domain by
    being absent; those that do so by being present are ranked first.

    Parameters
    ----------
    data
        Data with a result of :func:`spatial_domains`, and the expression that it was fitted on.
    key
        The name of that result. Its domains may have been renamed or merged.
    n_genes
        Genes to list for each domain.
    max_units
        A larger domain is explained on a random sample of this size.
    layer
        Where the expression is now. By default where the fit read it; if that was scaled since, in a layer or `raw`.
    {table_key}
    {key_added}
    {rng}
    {accelerator}
    {copy}

    Returns
    -------
    The copy if `copy`, else `None`. With `key_added="svg_ig"`, it writes:

    `uns["svg_ig"]`
        `names`, `scores`, `logfoldchanges`, `pts` and `pts_rest` in the layout of
        :func:`scanpy.tl.rank_genes_groups`. The last three compare the domain with all other units, on the normalised
        and logged expression without batch correction. Files cannot hold `pts` where a name has a "/", so `shares`
        and `shares_rest` give the same in the layout of `names`. `directions` is 1 for a gene that is raised in the
        domain and -1 for one that is lowered. No test is made, so `pvals` and `pvals_adj`, which scanpy requires, are
        NaN. `output_change` is what each domain's scores add up to.
    `varm["svg_ig"]`
        float32, genes by domains in category order: all scores, and 0 for genes that the model does not use.

    Examples
    --------
    >>> import stdyer as st
    >>> adata = st.datasets.simulate(600, 3)
    >>> st.tl.spatial_domains(adata, 3)
    >>> st.tl.svg_ig(adata)
    >>> adata.var["marker_of"][adata.uns["svg_ig"]["names"]["0"][:5]].nunique()
    1
    """
    check_count("n_genes", n_genes, 1)
    check_count("max_units", max_units, 1)
    table = get_table(data, table_key)
    check_target(table, key_added, [key])
    fitted = Fitted.read(table, key)
    if fitted.source.use_rep is not None:
        raise ValueError(
            f"The domains were fitted with `use_rep={fitted.source.use_rep!r}`, which has no link to the genes. Fit "
            "them on the expression, or use `scanpy.tl.rank_genes_groups`."
        )
    fitted.names.check_follow_model(key, _MAX_MOVED)
    pipeline = fitted.pipeline(accelerator)
    matrix, place = _find_expression(table, pipeline.features.genes, layer or fitted.source.layer, layer is None)
    tissue = fitted.tissue(data, table_key, matrix)
    graph, features = pipeline.transform(tissue)
    # After `restrict_to`, the model knows only some of the categories.
    explained = np.unique(fitted.codes[fitted.codes >= 0])
    groups = [fitted.names.categories[code] for code in explained]
    codes = pd.Index(explained).get_indexer(fitted.names.labels.codes[tissue.rows])
    rng = np.random.default_rng(rng)
    members = [subsample(own, max_units, rng) for own in group_rows(codes + 1)[1:]]
    units = features.tissue.of_rows(np.arange(features.tissue.n_units))
    found = pipeline.explain(
        graph, features, [units[own] for own in members], fitted.codes == explained[:, None], _N_STEPS
    )
    sample = np.concatenate(members)
    fitted.check_one_fit(key, tissue.rows[sample], found.nodes, tissue.batches[sample])

    present = features.reader.columns >= 0
    columns, scores = features.reader.columns[present], found.scores[:, present].astype(np.float32)
    contrasts = _contrasts(Expression.of(tissue.matrix, tissue.parts), columns, codes, len(groups))
    ranks = np.lexsort((-scores, ~((scores > 0) & contrasts.pop("is_raised"))))[:, :n_genes]
    genes = np.asarray(matrix.genes, dtype=object)[columns]

    def by_group(values: Array) -> np.recarray:
        ranked = np.take_along_axis(np.broadcast_to(values, scores.shape), ranks, axis=1)
        return np.rec.fromarrays(ranked, dtype=[(group, ranked.dtype) for group in groups])

    ranked = {"names": genes, "scores": scores, **contrasts, "pvals": np.array(np.nan), "pvals_adj": np.array(np.nan)}
    markers = {
        "params": {"groupby": key, "reference": "rest", "method": "integrated_gradients", "n_steps": _N_STEPS} | place,
        **{name: by_group(values) for name, values in ranked.items()},
        "output_change": pd.DataFrame({"output_change": found.change}, groups),
        "made_from": stamp(table, key),
    }
    if not any("/" in group or group in ("", ".", "_index") for group in groups):
        listed = np.unique(ranks)[~pd.Index(genes[np.unique(ranks)]).duplicated()]
        for name, shares in {"pts": contrasts["shares"], "pts_rest": contrasts["shares_rest"]}.items():
            markers[name] = pd.DataFrame(shares.T[listed], genes[listed], groups)
    all_scores = np.zeros((matrix.shape[1], len(groups)), np.float32)
    all_scores[columns] = scores.T
    if place["use_raw"]:
        all_scores = (
            pd.DataFrame(all_scores, matrix.genes)
            .groupby(level=0)
            .first()
            .reindex(table.var_names, fill_value=0)
            .to_numpy()
        )

    result = copy_data(data, table_key) if copy else data
    table = get_table(result, table_key)
    clear_for(table, key_added, lambda name: [("uns", name), ("varm", name)], is_markers(table.uns.get(key_added)))
    table.varm[key_added], table.uns[key_added] = all_scores, markers
    logger.info(f"added uns[{key_added!r}] and varm[{key_added!r}]")
    return result if copy else None


def _find_expression(
    table: AnnData, genes: GeneSpace, first: str | None, may_search: bool
) -> tuple[Matrix, dict[str, Any]]:
    """The matrix that the model can read, by preference the layer `first`, and its place in scanpy's words."""
    places: list[dict[str, Any]] = [{"layer": first, "use_raw": False}]
    if may_search and genes.kind != "scaled":
        others = [name for name in [*table.layers, None] if name != first]
        places += [
            {"layer": name, "use_raw": False}
            for name in sorted(set(others), key=lambda n: ("count" not in str(n), str(n)))
        ]
        places += [{"layer": None, "use_raw": True}] * (table.raw is not None)
        places = [place for place in places if place["layer"] is None or place["layer"] in table.layers]
        if table.X is None:
            places = [place for place in places if place["layer"] or place["use_raw"]]
    for place in places:
        matrix = read_raw(table) if place["use_raw"] else read_matrix(table, place["layer"], None)
        fits = genes.kind == "scaled" or holds_expression(matrix)
        # After a choice of variable genes, only `raw` may still have the model's.
        if fits and (place is places[-1] or np.isin(genes.names, np.asarray(matrix.genes)).mean() >= 0.5):
            if place is not places[0]:
                logger.info(f"the expression is read from {matrix.origin}")
            return matrix, place
    raise ValueError(
        "The data no longer has the genes of the fit as counts, or as normalised or logged values. Put them back, in "
        "`X` or in a layer that `layer` names."
    )


def _contrasts(expression: Expression, columns: Array, codes: Array, n_groups: int) -> dict[str, Array]:
    """Each group against the other units, groups by genes."""
    sizes, totals, detected = expression.sums(columns, codes, n_groups)
    n_inside = sizes[:, None].clip(1)
    n_rest = (sizes.sum() - sizes)[:, None].clip(1)
    inside, rest = totals / n_inside, (totals.sum(axis=0) - totals) / n_rest
    fold_changes = np.full_like(inside, np.nan)
    if expression.kinds.main.is_expression:
        # As in scanpy, but no mean is taken to be below one count in the smaller group, which could not show less.
        floor = np.log(2) / np.minimum(n_inside, n_rest)
        fold_changes = np.log2(np.maximum(np.expm1(inside), floor) / np.maximum(np.expm1(rest), floor))
    # A gene also scores for being absent, where a small domain that it marks is among the baselines.
    others = (inside.sum(axis=0) - inside) / max(1, n_groups - 1)
    return {
        "is_raised": inside > np.maximum(rest, others),
        "directions": np.where(inside > rest, 1, -1).astype(np.int8),
        "logfoldchanges": fold_changes.astype(np.float32),
        "shares": (detected / n_inside).astype(np.float32),
        "shares_rest": ((detected.sum(axis=0) - detected) / n_rest).astype(np.float32),
    }
