"""Other tools, from counts to labels. They need the extra `peers`.

Leiden runs once, with no search for its resolution, which favours the tools that use it.
"""

import numpy as np
import scanpy as sc
import squidpy as sq
from anndata import AnnData


def _prepared(adata: AnnData, log: bool = True) -> AnnData:
    adata = adata.copy()
    adata.X = adata.X.astype(np.float32)
    if adata.n_vars > 3000:
        sc.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=3000, subset=True)
    if log:
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
    return adata


def cellcharter(adata: AnnData, n_domains: int) -> np.ndarray:
    import cellcharter as cc

    adata = _prepared(adata)
    sc.pp.pca(adata, 10)
    sq.gr.spatial_neighbors_delaunay(adata)
    cc.gr.remove_long_links(adata)
    cc.gr.aggregate_neighbors(adata, n_layers=3, use_rep="X_pca")
    mixture = cc.tl.Cluster(n_domains, trainer_params={"accelerator": "cpu", "enable_progress_bar": False})
    mixture.fit(adata, use_rep="X_cellcharter")
    return np.asarray(mixture.predict(adata, use_rep="X_cellcharter"))


def nichepca(adata: AnnData, n_domains: int) -> np.ndarray:
    import nichepca as npc

    adata = _prepared(adata, log=False)
    npc.wf.nichepca(adata, knn=25, n_comps=30)
    sc.pp.neighbors(adata, use_rep="X_npca")
    sc.tl.leiden(adata, resolution=0.2, flavor="igraph", n_iterations=2)
    return adata.obs["leiden"].to_numpy()


def banksy(adata: AnnData, n_domains: int) -> np.ndarray:
    from banksy.cluster_methods import run_Leiden_partition
    from banksy.embed_banksy import generate_banksy_matrix
    from banksy.initialize_banksy import initialize_banksy
    from banksy_utils.umap_pca import pca_umap

    on_spots = adata.uns.get("on_spots", False)
    adata = _prepared(adata)
    adata.obs[["x", "y"]] = adata.obsm["spatial"]
    quiet = {"plt_edge_hist": False, "plt_nbr_weights": False, "plt_theta": False}
    state = initialize_banksy(adata, ("x", "y", "spatial"), 18 if on_spots else 15, **quiet)
    state, _ = generate_banksy_matrix(adata, state, [0.2 if on_spots else 0.8], max_m=1, verbose=False)
    pca_umap(state, [20], plt_remaining_var=False)
    results, _ = run_Leiden_partition(state, [0.5], match_labels=False)
    return results["labels"].iloc[0].dense
