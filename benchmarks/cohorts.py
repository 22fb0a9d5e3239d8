"""Joint fits, alignment, stacks and transfer on the panel's cohorts."""

from functools import partial
from itertools import pairwise, product
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from common import ari, in_workers, load, panel, parser, show
from scipy.spatial import KDTree

import stdyer as st


def cohort(folder: Path, job: tuple[str, int]) -> dict[str, float]:
    group, seed = job
    sections = panel(folder).query("group == @group")
    adata, annotation = load(folder, *sections.index)
    fit = partial(
        st.tl.spatial_domains, n_domains=int(sections["n_domains"].iloc[0]), library_key="section", rng=seed, copy=True
    )

    def score(fitted: ad.AnnData) -> float:
        return ari(annotation[fitted.obs_names], fitted.obs["domain"])

    def of_each(fitted: ad.AnnData) -> dict[str, float]:
        return {file: score(fitted[fitted.obs["section"] == file]) for file in sections.index}

    joint = fit(adata)
    scores = {"joint, pooled": score(joint), "uncorrected, pooled": score(fit(adata, batch_key=False))}
    scores["joint, mean section"] = np.mean(list(of_each(joint).values()))
    for file, in_joint in of_each(joint).items():
        held_out = adata.obs["section"] == file
        scores[f"{file}: in the joint fit"] = in_joint
        scores[f"{file}: transferred"] = score(
            st.tl.transfer_domains(adata[held_out], fit(adata[~held_out]), copy=True)
        )
        if group == "mpfc":
            for layers in pairwise(sorted(annotation.unique())):
                scores[f"{file}: cropped to {' and '.join(layers)}, pooled"] = score(
                    fit(adata[~held_out | annotation.isin(layers)])
                )
    if group == "dlpfc":
        st.pp.align_sections(adata, "section", rng=seed)
        stacked = fit(adata, spatial_key="spatial_aligned", stack=True)
        scores["stacked, mean section"] = np.mean(list(of_each(stacked).values()))
    return {f"{group} {name}": value for name, value in scores.items()}


def realign(folder: Path, job: tuple[str, int]) -> dict[str, float]:
    """The largest error, in spacings, for a copy that was cropped by a third, thinned, turned and shifted."""
    file, seed = job
    rng = np.random.default_rng(seed)
    whole = load(folder, file)[0]
    points = whole.obsm["spatial"].astype(float)
    height = points @ rng.normal(size=2)
    kept = height > np.quantile(height, 1 / 3)
    part = whole[kept].copy()
    part.X.data = rng.binomial(part.X.data.astype(int), 0.7).astype(part.X.dtype)
    angle = rng.uniform(0, 2 * np.pi)
    part.obsm["spatial"] = points[kept] @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]] + 5000
    both = ad.concat([whole, part], label="section", index_unique="+")
    st.pp.align_sections(both, "section", rng=seed)
    errors = np.linalg.norm(both.obsm["spatial_aligned"][whole.n_obs :] - points[kept], axis=1)
    return {f"{file}: alignment error": errors.max() / np.median(KDTree(points).query(points, [2])[0])}


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    runs = in_workers(partial(cohort, args.data), product(["dlpfc", "mpfc"], range(args.seeds)))
    files = ["dlpfc_151673", "merfish_hypo_m0.09", "her2st_H1"]
    runs += in_workers(partial(realign, args.data), product(files, range(args.seeds)))
    show("Over seeds", pd.DataFrame(runs).agg(["mean", "min", "max"]).T)
