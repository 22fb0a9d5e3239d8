"""The vendors' folders, through spatialdata-io, as AnnData with no more than a fit and a figure need."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import spatialdata_io
from anndata import AnnData
from spatialdata import SpatialData
from spatialdata.transformations import get_transformation

from stdyer._input import SCALE_KEY
from stdyer._keys import PIXELS_KEY
from stdyer._log import silenced

_BIN_MICRONS = 8


def read_folder(folder: Path, name: str) -> AnnData:
    """The output of any of the instruments, or the folder above Space Ranger's `outs`."""
    for place in (folder, folder / "outs"):
        for pattern, reader in _READERS.items():
            if any(place.glob(pattern)):
                # The readers warn of their own deprecations, and of the parts that are left out on purpose.
                with warnings.catch_warnings(), silenced("spatialdata._logging"), silenced("spatialdata_io._logging"):
                    warnings.simplefilter("ignore")
                    adata = reader(place, name)
                attrs = adata.uns.pop("spatialdata_attrs", {})
                adata.obs = adata.obs.drop(columns=attrs.get("region_key", []))
                adata.obs_names = adata.obs_names.astype(str).rename(None)
                adata.X, adata.obsm["spatial"] = sp.csr_matrix(adata.X), np.asarray(adata.obsm["spatial"], float)
                return adata
    raise ValueError(
        f"{folder} is neither a zarr store nor the output of Space Ranger, Xenium, MERSCOPE or CosMx: it has none of "
        f"{list(_READERS)}."
    )


def _table(sdata: SpatialData) -> AnnData:
    if not sdata.tables:
        raise ValueError("The folder lacks the counts or the positions of its units.")
    return next(iter(sdata.tables.values()))


def _with_small_images(sdata: SpatialData, name: str, factors_file: Path) -> AnnData:
    """Laid out as in squidpy."""
    images = {
        size: np.asarray(sdata[f"slide_{size}_image"].transpose("y", "x", "c"))
        for size in ("hires", "lowres")
        if f"slide_{size}_image" in sdata
    }
    adata = _table(sdata)
    adata.uns["spatial"] = {name: {"images": images, "scalefactors": json.loads(factors_file.read_text())}}
    return adata


def _visium(folder: Path, name: str) -> AnnData:
    sdata = spatialdata_io.visium(folder, dataset_id="slide")
    return _with_small_images(sdata, name, folder / "spatial" / "scalefactors_json.json")


def _visium_hd(folder: Path, name: str) -> AnnData:
    sizes = sorted(int(path.name[len("square_") : -len("um")]) for path in folder.glob("binned_outputs/square_*um"))
    size = min(sizes, key=lambda size: abs(np.log(size / _BIN_MICRONS)))
    options = {"bin_size": size, "bins_as_squares": False, "load_segmentations_only": False}
    sdata = spatialdata_io.visium_hd(folder, dataset_id=_hd_prefix(folder), **options)
    for key in list(sdata.images):
        sdata.images["slide" + key.removeprefix(_hd_prefix(folder))] = sdata.images.pop(key)
    factors = folder / "binned_outputs" / f"square_{size:03}um" / "spatial" / "scalefactors_json.json"
    return _with_small_images(sdata, name, factors)


def _hd_prefix(folder: Path) -> str:
    """Files that were downloaded from 10x begin with the name of the data set."""
    return next((path.name.removesuffix("_feature_slice.h5") for path in folder.glob("*_feature_slice.h5")), "slide")


def _xenium(folder: Path, _: str) -> AnnData:
    parts = ["cells_boundaries", "nucleus_boundaries", "cells_labels", "nucleus_labels", "transcripts"]
    parts += ["morphology_mip", "morphology_focus", "aligned_images"]
    sdata = spatialdata_io.xenium(folder, cells_as_circles=True, **dict.fromkeys(parts, False))
    to_pixels = get_transformation(sdata["cell_circles"]).to_affine_matrix(("x", "y"), ("x", "y"))
    return _in_microns(_table(sdata), to_pixels)


def _merscope(folder: Path, _: str) -> AnnData:
    sdata = spatialdata_io.merscope(folder, transcripts=False, cells_boundaries=False, mosaic_images=False)
    return _in_microns(_table(sdata), np.loadtxt(folder / "images" / "micron_to_mosaic_pixel_transform.csv"))


def _in_microns(adata: AnnData, to_pixels: np.ndarray) -> AnnData:
    adata.obsm[PIXELS_KEY] = np.asarray(adata.obsm["spatial"], float) @ to_pixels[:2, :2].T + to_pixels[:2, 2]
    adata.obs[SCALE_KEY] = np.float32(1)
    return adata


def _cosmx(folder: Path, _: str) -> AnnData:
    adata = _table(spatialdata_io.cosmx(folder, transcripts=False))
    adata.obsm["spatial"] = adata.obsm.pop("global")
    if {"Area", "Area.um2"} <= set(adata.obs):  # The size of a pixel differs between instruments.
        adata.obs[SCALE_KEY] = np.float32(np.sqrt(adata.obs["Area.um2"].sum() / adata.obs["Area"].sum()))
    return adata


_READERS: dict[str, Callable[[Path, str], AnnData]] = {
    "binned_outputs/square_*um": _visium_hd,
    "experiment.xenium": _xenium,
    "*filtered_feature_bc_matrix.h5": _visium,
    "cell_by_gene.csv": _merscope,
    "*_exprMat_file.csv": _cosmx,
}
