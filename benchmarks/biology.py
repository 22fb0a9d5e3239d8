"""Known markers among the top genes, against a Wilcoxon test; completeness; pseudotime; and the outlines' coverage."""

import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import scanpy as sc
import shapely
from common import in_workers, load, panel, parser, show, source

import stdyer as st

MARKERS = {"WM": ["MBP", "PLP1", "MOBP"], "5": ["PCP4", "TMSB10"], "2": ["HPCAL1"]}


def markers(folder: Path, job: tuple[str, int]) -> dict[str, Any]:
    file, seed = job
    adata, annotation = load(folder, file)
    started = time.perf_counter()
    st.tl.spatial_domains(adata, 7, rng=seed, progress=False)
    fitted = time.perf_counter()
    st.tl.svg_ig(adata, rng=seed)
    run = {"file": file, "time over the fit's": (time.perf_counter() - fitted) / (fitted - started)}
    run["completeness error"] = abs(
        adata.varm["svg_ig"].sum(axis=0) / adata.uns["svg_ig"]["output_change"].iloc[:, 0] - 1
    ).max()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.tl.rank_genes_groups(adata, "domain", method="wilcoxon", n_genes=50, key_added="wilcoxon")
    overlap = pd.crosstab(adata.obs["domain"], annotation)
    for method in ("svg_ig", "wilcoxon"):
        found = {}
        for layer, genes in MARKERS.items():
            (column,) = (name for name in overlap if name.endswith(layer))
            found |= {gene: gene in adata.uns[method]["names"][overlap[column].idxmax()] for gene in genes}
        run[f"{method} of 6"] = sum(found.values())
    return run


def pseudotime(folder: Path, job: tuple[str, float, int]) -> dict[str, Any]:
    """The rank correlation of cortical depth with diffusion pseudotime, rooted in the white matter."""
    file, kl_weight, seed = job
    adata, annotation = load(folder, file)
    st.tl.spatial_domains(adata, 7, kl_weight=kl_weight, rng=seed, progress=False)
    height = annotation.map({name: -rank for rank, name in enumerate(sorted(annotation.dropna().unique()))})
    white = (annotation == "WM").to_numpy()
    embedding = adata.obsm["X_domain"]
    adata.uns["iroot"] = int(((embedding - embedding[white].mean(axis=0)) ** 2).sum(axis=1).argmin())
    sc.pp.neighbors(adata, use_rep="X_domain")
    sc.tl.diffmap(adata)
    sc.tl.dpt(adata)
    return {"kl_weight": kl_weight, "spearman": adata.obs["dpt_pseudotime"].corr(height.astype(float), "spearman")}


def coverage(folder: Path, file: str) -> float:
    adata = load(folder, file)[0]
    st.tl.spatial_domains(adata, int(panel(folder)["n_domains"][file]), progress=False, **source(adata))
    own = st.tl.domain_shapes(adata).set_index("domain").geometry[adata.obs["domain"].astype(str)].to_numpy()
    return shapely.intersects_xy(own, adata.obsm["spatial"]).mean()


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    sections = panel(args.data).query("panel == 'first'")
    cortex = sections.query("group == 'dlpfc'").index
    runs = in_workers(partial(markers, args.data), product(cortex, range(args.seeds)))
    show("Markers", pd.DataFrame(runs).groupby("file").agg(["mean", "min", "max"]).T)
    weights = [st.model.StDyerSettings().kl_weight, st.model.StDyerSettings.paper["kl_weight"]]
    runs = in_workers(partial(pseudotime, args.data), product(cortex, weights, range(args.seeds)))
    show("Pseudotime against depth", pd.DataFrame(runs).groupby("kl_weight").agg(["mean", "min", "max"]))
    shares = in_workers(partial(coverage, args.data), sections.index)
    show("Share of units inside their own outline", pd.Series(shares, sections.index))
