"""Guided fits under several ways of labelling, scored on the units that were not labelled."""

import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import ari, by_group, in_workers, load, panel, parser, show, source
from scipy.spatial import KDTree
from sklearn.metrics import f1_score
from sklearn.semi_supervised import LabelSpreading

import stdyer as st
from stdyer._input import Source, read_tissue
from stdyer._mixture import fit_mixture, one_hot, tied_gaussians
from stdyer._preparation import prepare

WAYS = ["scattered", "wrong", "patch", "stroke", "unequal", "other"]


def draw(way: str, truth: np.ndarray, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Codes for a few units, and -1 for the others. No domain has more than half of its units labelled."""
    codes = np.full(len(truth), -1)
    for domain in range(truth.max() + 1):
        members = np.flatnonzero(truth == domain)
        order, size = rng.permutation(members), 10
        if way in ("patch", "stroke"):
            offsets, size = points[members] - points[order[0]], 20
            if way == "stroke":  # Twelve times longer than wide, towards another unit of the domain.
                along = points[order[1]] - points[order[0]] + 1e-9
                offsets = offsets[:, :2] @ np.array([along[:2] / 12, [-along[1], along[0]]]).T
            order = members[KDTree(offsets).query(np.zeros(offsets.shape[1]), range(1, min(20, len(members)) + 1))[1]]
        elif way == "unequal":
            size = int(rng.choice([3, 10, 300]))
        codes[order[: min(size, len(members) // 2)]] = domain
    if way == "wrong":
        wrong = rng.permutation(np.flatnonzero(codes >= 0))[: round(0.1 * (codes >= 0).sum())]
        codes[wrong] = (codes[wrong] + rng.integers(1, truth.max() + 1, len(wrong))) % (truth.max() + 1)
    return codes


def peers(adata: Any, codes: np.ndarray) -> dict[str, np.ndarray]:
    """On the factors after 1, 4 and 16 passes of the neighbour mean."""
    tissue = read_tissue(adata, Source(**source(adata)))
    prepared = prepare(tissue, st.model.StDyerSettings(), np.random.default_rng(0))
    passes = [prepared.features.factors]
    for _ in range(16):
        passes.append(prepared.graph.smooth(passes[-1]))
    points, known, k = np.hstack([passes[n] for n in (1, 4, 16)]), codes >= 0, codes.max() + 1
    weights, biases = tied_gaussians(points[known], one_hot(codes[known], k), shrinkage=0.3).classifier()
    held = 1e3 * one_hot(codes + 1, k + 1)[:, 1:]
    first = (points @ weights.T + biases + held).argmax(axis=1)
    return {
        "discriminant and EM": fit_mixture(points, first, k, shrinkage=0.1, n_steps=5, prior=held).argmax(axis=1),
        "label spreading": LabelSpreading("knn", n_neighbors=15, alpha=0.9, max_iter=100)
        .fit(points, codes)
        .transduction_,
    }


def section(folder: Path, with_peers: bool, job: tuple[str, str, int]) -> list[dict[str, Any]]:
    way, file, seed = job
    adata, annotation = load(folder, file)
    truth = pd.factorize(annotation, sort=True)[0]
    codes = draw(way, truth, np.asarray(adata.obsm["spatial"], float), np.random.default_rng(seed))
    if way == "other":  # Every second domain goes under one name.
        truth, codes = (np.where(values % 2, values, 0) for values in (truth, codes))
    adata.obs["drawn"] = codes
    started = time.perf_counter()
    st.tl.spatial_domains(adata, labels_key="drawn", rng=seed, progress=False, **source(adata))
    found, seconds = {"": adata.obs["domain"]}, time.perf_counter() - started
    if with_peers:
        found |= peers(adata, np.unique(codes, return_inverse=True)[1] - 1)
    unseen = pd.Series(truth).where((truth >= 0) & (codes < 0))
    return [
        {"variant": f"{way} {name}".strip(), "file": file, "ari": ari(unseen, labels), "seconds": seconds}
        for name, labels in found.items()
    ]


def cohort(folder: Path, job: tuple[str, int]) -> list[dict[str, Any]]:
    """A section, labelled from the others of its group; and in `mpfc`, each layer left out of the labels."""
    file, seed = job
    sections = panel(folder)
    group, k = sections["group"][file], int(sections["n_domains"][file])
    adata, annotation = load(folder, *sections.index[sections["group"] == group])
    own = (adata.obs["section"] == file).to_numpy()
    fit = partial(st.tl.spatial_domains, library_key="section", rng=seed, progress=False, copy=True)
    transfer = partial(st.tl.transfer_domains, adata[own], library_key="section", key_added="domain", copy=True)
    found = {"transfer of an unguided fit": transfer(fit(adata[~own], k))}
    adata.obs["drawn"] = annotation.where(~own)
    found["transfer of the annotation"] = transfer(adata[~own], key="drawn")
    found["joint fit with the others' annotation"] = fit(adata, labels_key="drawn")[own]
    scores = {name: ari(annotation[own], result.obs["domain"]) for name, result in found.items()}
    alone, truth = adata[own].copy(), pd.factorize(annotation[own], sort=True)[0]
    for layer in range(k if group == "mpfc" else 0):
        codes = draw("scattered", truth, alone.obsm["spatial"], np.random.default_rng(seed))
        alone.obs["drawn"] = pd.Series([f"L{code}" for code in codes], alone.obs_names).where(
            (codes >= 0) & (codes != layer)
        )
        labels = fit(alone, k, labels_key="drawn").obs["domain"]
        scores[f"F1 of layer {layer}, left out"] = f1_score(truth == layer, labels == "0")
    return [{"group": group, "case": name, "score": score} for name, score in scores.items()]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--ways", nargs="*", default=WAYS, choices=WAYS)
    arguments.add_argument("--peers", action="store_true", help="run a discriminant and label spreading too")
    arguments.add_argument("--cohorts", action="store_true", help="label whole sections from the others")
    args = arguments.parse_args()
    sections = panel(args.data)
    if args.ways:
        jobs = product(args.ways, sections.index, range(args.seeds))
        runs = pd.DataFrame([run for own in in_workers(partial(section, args.data, args.peers), jobs) for run in own])
        for name, own in sections.groupby("panel"):
            show(f"ARI, {name} panel", by_group(runs[runs["file"].isin(own.index)], "ari", own["group"]))
        show("Mean seconds", runs.groupby("variant", sort=False)["seconds"].mean())
    if args.cohorts:
        jobs = product(sections.index[sections["group"].isin(["mpfc", "dlpfc"])], range(args.seeds))
        runs = pd.DataFrame([run for own in in_workers(partial(cohort, args.data), jobs) for run in own])
        show("Cohorts", runs.pivot_table("score", "case", "group"))


if __name__ == "__main__":
    main()
