"""The genes behind each domain."""

import numpy as np
import pandas as pd

from stdyer import _state
from stdyer._features import GeneSpace
from stdyer._input import Data, copy_data, get_labels, get_table, read_tissue
from stdyer._log import logger
from stdyer._results import check_target, current_names, get_record
from stdyer._utils import Array, Seed, check_count, group_rows, subsample
from stdyer.train._runner import Runner

from ._record import recorded_source

_N_STEPS = 50


def svg_ig(
    data: Data,
    *,
    key: str = "domain",
    n_genes: int = 50,
    max_units: int = 200,
    table_key: str | None = None,
    key_added: str = "svg_ig",
    rng: Seed = 0,
    accelerator: str = "auto",
    copy: bool = False,
) -> Data | None:
    """Rank the genes that drive each domain, by integrated gradients.

    A gene's score is its share of the rise in the domain's probability, from the mean profile to the observed ones of
    a unit and its neighbours, averaged over the domain's units. A gene can support a domain by being absent; those
    that do so by being present are ranked first.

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
    table_key
        The table of a SpatialData that has several.
    key_added
        The name of the result.
    rng
        A seed or a generator.
    accelerator
        "cpu", "cuda", or "auto" for a CUDA GPU when there is one.
    copy
        Return a changed copy, and leave `data` as it is.

    Returns
    -------
    The copy if `copy`, else `None`. With `key_added="svg_ig"`, it writes:

    `uns["svg_ig"]`
        `names`, `scores` and `logfoldchanges` in the layout of :func:`scanpy.tl.rank_genes_groups`. `directions` is
        1 for a gene that is raised in the domain and -1 for one that is lowered. No test is made, so `pvals` and
        `pvals_adj`, which scanpy requires, are NaN. `output_change` is what each domain's scores add up to.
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
    record = get_record(table, key)
    source = recorded_source(record)
    if source.use_rep is not None:
        raise ValueError(
            f"The domains were fitted with `use_rep={source.use_rep!r}`, which has no link to the genes. Fit them on "
            "the expression, or use `scanpy.tl.rank_genes_groups`."
        )
    names, labels = current_names(table, key), get_labels(table, key)
    pipeline = _state.decode(record["model"], Runner(accelerator, 1).device)
    tissue = read_tissue(data, source, table_key)
    rng = np.random.default_rng(rng)
    domains = group_rows(labels.codes.astype(np.int32) + 1)[1:]
    members = [subsample(rows, max_units, rng) for rows in domains]
    found = pipeline.explain(tissue, members, names.codes == np.arange(len(members))[:, None], _N_STEPS)

    present = found.columns >= 0
    columns, scores = found.columns[present], found.scores[:, present].astype(np.float32)
    differences, fold_changes = _contrasts(found.z_scores, np.array(list(map(len, domains))), pipeline.features.genes)
    directions = np.where(differences[:, present] > 0, 1, -1).astype(np.int8)
    ranks = np.lexsort((-scores, ~((scores > 0) & (directions > 0))))[:, :n_genes]
    groups = [str(name) for name in labels.categories]

    def by_group(values: Array) -> np.recarray:
        ranked = np.take_along_axis(np.broadcast_to(values, scores.shape), ranks, axis=1)
        return np.rec.fromarrays(ranked, dtype=[(group, ranked.dtype) for group in groups])

    result = copy_data(data, table_key) if copy else data
    table = get_table(result, table_key)
    all_scores = np.zeros((table.n_vars, len(groups)), np.float32)
    all_scores[columns] = scores.T
    table.varm[key_added] = all_scores
    table.uns[key_added] = {
        "params": {
            "groupby": key,
            "reference": "rest",
            "method": "integrated_gradients",
            "use_raw": False,
            "layer": source.layer,
            "n_steps": _N_STEPS,
        },
        "names": by_group(np.asarray(table.var_names, dtype=object)[columns]),
        "scores": by_group(scores),
        "directions": by_group(directions),
        "logfoldchanges": by_group(fold_changes[:, present].astype(np.float32)),
        "pvals": by_group(np.array(np.nan)),
        "pvals_adj": by_group(np.array(np.nan)),
        "output_change": pd.DataFrame({"output_change": found.change}, groups),
    }
    logger.info(f"added uns[{key_added!r}] and varm[{key_added!r}]")
    return result if copy else None


def _contrasts(z_scores: Array, sizes: Array, genes: GeneSpace) -> tuple[Array, Array]:
    """Each domain against the other units: the difference in z-scores, and scanpy's log2 fold change."""
    rest = (sizes @ z_scores - sizes[:, None] * z_scores) / (sizes.sum() - sizes[:, None]).clip(1)
    if genes.kind == "scaled":
        return z_scores - rest, np.full_like(rest, np.nan)
    inside, outside = (np.expm1((z * genes.std + genes.mean).clip(0)) + 1e-9 for z in (z_scores, rest))
    return z_scores - rest, np.log2(inside / outside)
