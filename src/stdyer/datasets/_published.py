"""Published data, downloaded once and checked against its checksum."""

import json
import warnings
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pooch
import rdata
import scanpy as sc
import scipy.sparse as sp
from matplotlib.image import imread

_HOST = "https://raw.githubusercontent.com"
_OSMFISH = "linnarsson-lab/osmFISH_celltype_analysis/54d52fb20e900fe754cda52e82ceb934b41cf386"
_BASS = "zhengli09/BASS-Analysis/81dfe7353093823eed68f403d9c4033031b73de4"
_SPICY = "SydneyBioX/spicyR/80db1daf0ff953ff4957901511ea04b0383bbf00"
_MUSCLE = "mckellardw/scMuscle/052c04c83e82350166f1e02a1dbc80372a18a6a7/visium_data/Vis5A_2dpi"

# The name in the cache, the path on the host, and the SHA-256.
_FILES = {
    "osmFISH_SScortex_mouse_all_cells.loom": (
        f"{_OSMFISH}/osmFISH_SScortex_mouse_all_cells.loom",
        "6153b56b300280e0cbd2eb45377eea4a5e85606bed739c96eb02feee5f53bc63",
    ),
    "diabetesData.rda": (
        f"{_SPICY}/data/diabetesData.rda",
        "352e7cfd559394361fe276e6d2cf52890296dfbdd978729a8e7c9b732b9f8df9",
    ),
    "starmap_mpfc.RData": (
        f"{_BASS}/data/starmap_mpfc.RData",
        "6766a908c810b344ef5c26f91143c29f981c78b39b12a6db71d1d2f44df9fdd5",
    ),
    "muscle_Vis5A/filtered_feature_bc_matrix.h5": (
        f"{_MUSCLE}/Vis5A_filtered_feature_bc_matrix.h5",
        "ef21fc3499feb0bbc3663b27bc6d6a98818ab1105ed2ddc2cdb0eab5a5e845e4",
    ),
    "muscle_Vis5A/spatial/scalefactors_json.json": (
        f"{_MUSCLE}/spatial/scalefactors_json.json",
        "c6b3d6caefb7d3a69ae12db255a44f4911eaa44e1ebb0946b0d23afa0a3ffb77",
    ),
    "muscle_Vis5A/spatial/tissue_lowres_image.png": (
        f"{_MUSCLE}/spatial/tissue_lowres_image.png",
        "caa68b6c38795a569aa52581b4292b8430994a3458112608a939ccdddd97b9ee",
    ),
    "muscle_Vis5A/spatial/tissue_positions_list.csv": (
        f"{_MUSCLE}/spatial/tissue_positions_list.csv",
        "3a70640481ce74f2afc4de881c7928f103477d2452a3fe3530fd2696f28922b9",
    ),
}


def _fetch(name: str) -> Path:
    cache = pooch.create(
        pooch.os_cache("stdyer"),
        base_url="",
        registry={name: _FILES[name][1]},
        urls={name: f"{_HOST}/{_FILES[name][0]}"},
        env="STDYER_DATA_DIR",
    )
    return Path(cache.fetch(name))


def osmfish() -> ad.AnnData:
    """Mouse somatosensory cortex by osmFISH: 4,839 cells and 33 genes (1 MB).

    Data and labels are by Codeluppi et al. (2018). Downloads are kept in the user's cache folder, or in the one that
    the environment variable `STDYER_DATA_DIR` names.

    Returns
    -------
    Counts in `X`, positions in `obsm["spatial"]`, and the authors' `obs["annotation"]` and `obs["cell_type"]`.
    """
    with h5py.File(_fetch("osmFISH_SScortex_mouse_all_cells.loom")) as loom:
        cells = {name: values[:][loom["col_attrs/Valid"][:] == 1] for name, values in loom["col_attrs"].items()}
        counts = loom["matrix"][:].T[loom["col_attrs/Valid"][:] == 1]
        genes = loom["row_attrs/Gene"][:].astype(str)
    obs = {"annotation": cells["Region"].astype(str), "cell_type": cells["ClusterName"].astype(str)}
    return ad.AnnData(
        sp.csr_matrix(counts, dtype=np.float32),
        obs=pd.DataFrame(obs, cells["CellID"].astype(str), dtype="category"),
        var=pd.DataFrame(index=genes),
        obsm={"spatial": np.column_stack([cells["X"], cells["Y"]])},
    )


def starmap_mpfc() -> ad.AnnData:
    """Three samples of mouse prefrontal cortex by STARmap, with a strong batch effect: 3,190 cells and 166 genes.

    The data is by Wang et al. (2018), and the labels are by Li and Zhou (2022).

    Returns
    -------
    Counts in `X`, positions in `obsm["spatial"]`, the samples in `obs["section"]`, and the published
    `obs["annotation"]` and `obs["cell_type"]`.
    """
    published = rdata.read_rda(_fetch("starmap_mpfc.RData"))
    sections = {}
    for name, counts in published["starmap_cnts"].items():
        cells = published["starmap_info"][name]
        layers = pd.Categorical.from_codes(cells["z"].to_numpy(int) - 1, ["L1", "L2/3", "L5", "L6"])
        sections[str(name).split("_")[1]] = ad.AnnData(
            sp.csr_matrix(counts.to_numpy().T, dtype=np.float32),
            obs=pd.DataFrame({"annotation": layers, "cell_type": cells["c"].to_numpy(str)}, cells.index.to_numpy(str)),
            var=pd.DataFrame(index=counts["dim_0"].to_numpy().astype(str)),
            obsm={"spatial": cells[["x", "y"]].to_numpy(float)},
        )
    adata = ad.concat(sections, label="section", index_unique="_")
    adata.obs["cell_type"] = adata.obs["cell_type"].astype("category")
    return adata


def diabetes() -> ad.AnnData:
    """Human pancreas in type 1 diabetes by imaging mass cytometry: 253,777 typed cells, 120 images, 12 donors.

    The data and the cell types are by Damond et al. (2019), in the subset that comes with spicyR.

    Returns
    -------
    No expression, so pass `use_rep="cell_type"`. Positions in µm in `obsm["spatial"]`, and in `obs` the `section`,
    `donor`, `condition`, `cell_type`, and the `part` of the pancreas.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing constructor for R class")
        published = rdata.read_rda(_fetch("diabetesData.rda"))["diabetesData"].colData.listData
    names = {"section": "imageID", "donor": "case", "condition": "stage", "cell_type": "cellType", "part": "part"}
    obs = pd.DataFrame({name: pd.Categorical(published[theirs]) for name, theirs in names.items()})
    obs = obs.apply(lambda column: column.cat.rename_categories(str)).set_axis(published["imageCellID"].astype(object))
    obs["microns_per_unit"] = np.float32(1)
    return ad.AnnData(obs=obs, obsm={"spatial": np.column_stack([published["x"], published["y"]])})


def visium_muscle() -> ad.AnnData:
    """Injured mouse muscle by Visium, with all 33,217 genes and a low-resolution image (3 MB).

    The data is by McKellar et al. (2021).

    Returns
    -------
    Counts in `X`, positions in `obsm["spatial"]`, and the image in `uns["spatial"]`, laid out as squidpy does.
    """
    with ad.settings.override(check_uniqueness=False):
        adata = sc.read_10x_h5(_fetch("muscle_Vis5A/filtered_feature_bc_matrix.h5"))
    adata.var_names_make_unique()
    spots = pd.read_csv(_fetch("muscle_Vis5A/spatial/tissue_positions_list.csv"), header=None, index_col=0)
    adata.obsm["spatial"] = spots.loc[adata.obs_names, [5, 4]].to_numpy(float)
    adata.uns["spatial"] = {
        "Vis5A": {
            "images": {"lowres": imread(_fetch("muscle_Vis5A/spatial/tissue_lowres_image.png"))},
            "scalefactors": json.loads(_fetch("muscle_Vis5A/spatial/scalefactors_json.json").read_text()),
        }
    }
    return adata
