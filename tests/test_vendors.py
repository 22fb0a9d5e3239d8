"""What the ecosystem's readers return for the vendors' folders. Each folder holds the same simulated tissue."""

import json

import geopandas
import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
import spatialdata as sd
import spatialdata_io
import squidpy as sq
import tifffile
import zarr
from helpers import QUICK, ari, others_may_warn
from PIL import Image
from spatialdata_io.readers.xenium import cell_id_str_from_prefix_suffix_uint32

import stdyer as st
from stdyer._input import get_table, read_layout

SIDE, PITCH = 30, 8


@pytest.fixture(scope="module")
def tissue():
    """Units on a square grid, PITCH pixels apart, so that each can own a square of a raster."""
    adata = st.datasets.simulate(SIDE**2, 4, n_genes=80)
    order = np.argsort(adata.obsm["spatial"][:, 1] + 1000 * adata.obs["truth"].cat.codes.to_numpy(float))
    adata = adata[order].copy()
    adata.obsm["spatial"] = (np.column_stack(np.divmod(np.arange(SIDE**2), SIDE)[::-1]) + 0.5) * PITCH
    return adata


def raster():
    return np.arange(1, SIDE**2 + 1, dtype=np.uint32).reshape(SIDE, SIDE).repeat(PITCH, 0).repeat(PITCH, 1)


def write_10x(path, adata, barcodes):
    with h5py.File(path, "w") as file:
        file.attrs["library_ids"] = np.array([b"sample"])
        matrix = file.create_group("matrix")
        arrays = {"data": adata.X.data.astype(np.int32), "indices": adata.X.indices, "indptr": adata.X.indptr}
        arrays |= {"shape": adata.shape[::-1], "barcodes": np.array(barcodes, "S")}
        features = {"id": adata.var_names, "name": adata.var_names, "feature_type": "Gene Expression", "genome": "x"}
        arrays |= {f"features/{k}": np.broadcast_to(np.array(v, "S"), adata.n_vars) for k, v in features.items()}
        for name, values in arrays.items():
            matrix[name] = values


def read(reader, *arguments, **options):
    with others_may_warn():
        return reader(*arguments, **options)


def check(data, tissue, coords=None, n_images=None, rows=slice(None)):
    """One section, the right domains, and the units where the vendor has them."""
    st.tl.spatial_domains(data, 4, **QUICK)
    layout = read_layout(data, "spatial", None, None)
    assert len(layout.section_names) == 1
    assert ari(tissue.obs["truth"][rows], get_table(data, None).obs["domain"][rows]) > 0.85
    np.testing.assert_allclose(
        layout.coords[rows], (tissue.obsm["spatial"] if coords is None else coords)[rows], atol=0.1
    )
    if n_images is not None:
        assert len(st.pl.domains(data).images) == n_images


def check_read(folder, tissue, microns_per_pixel, n_images=0):
    """`io.read` gives the units, their scale, and outlines in the image's pixels that come back as the same labels."""
    adata = st.io.read(folder)
    st.tl.spatial_domains(adata, 4, **QUICK)
    assert ari(tissue.obs["truth"], adata.obs["domain"]) > 0.85
    assert len(st.pl.domains(adata).images) == n_images
    found, side = st.tl.domain_instances(adata), SIDE * PITCH * (microns_per_pixel or 1)
    assert set(found["unit"]) == {"µm" if microns_per_pixel else "coordinate units"}
    assert found["area"].sum() == pytest.approx(side**2, rel=0.15)
    st.io.write_labels(adata, folder / "domains.geojson")
    assert shapely.from_geojson((folder / "domains.geojson").read_text()).bounds[2] == pytest.approx(
        SIDE * PITCH, abs=PITCH
    )
    assert list(adata.obs[st.io.read_labels(adata, folder / "domains.geojson")]) == list(adata.obs["domain"])
    with others_may_warn():
        adata.write_h5ad(folder / "copy.h5ad")


@pytest.mark.parametrize("options", [{}, {"cells_labels": False}, {"cells_as_circles": True}], ids=str)
def test_xenium(tissue, tmp_path, options):
    microns, ids = tissue.obsm["spatial"] * 0.2125, np.arange(1, tissue.n_obs + 1)
    prefixes = np.column_stack([ids, np.ones_like(ids)]).astype(np.uint32)
    names = cell_id_str_from_prefix_suffix_uint32(*prefixes.T)
    (tmp_path / "experiment.xenium").write_text(
        json.dumps({"analysis_sw_version": "xenium-1.5.0", "pixel_size": 0.2125})
    )
    write_10x(tmp_path / "cell_feature_matrix.h5", tissue, names)
    cells = pd.DataFrame({"cell_id": names, "x_centroid": microns[:, 0], "y_centroid": microns[:, 1], "cell_area": 3.0})
    cells.to_parquet(tmp_path / "cells.parquet")
    corners = (microns[:, None] + 0.5 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]])).reshape(-1, 2)
    boundaries = {"cell_id": np.repeat(names, 5), "vertex_x": corners[:, 0], "vertex_y": corners[:, 1]}
    pd.DataFrame(boundaries).to_parquet(tmp_path / "cell_boundaries.parquet")
    with others_may_warn(), zarr.storage.ZipStore(tmp_path / "cells.zarr.zip", mode="w") as store:
        root = zarr.open_group(store, mode="w", zarr_format=2)
        root.create_array("cell_summary", data=microns, attributes={"column_names": ["x", "y"]})
        for name, values in {"cell_id": prefixes, "seg_mask_value": ids, "masks/1": raster()}.items():
            root.create_array(name, data=values)
    absent = ["nucleus_labels", "nucleus_boundaries", "transcripts", "morphology_mip", "morphology_focus"]
    sdata = read(spatialdata_io.xenium, tmp_path, **dict.fromkeys(absent, False), **options)
    check(sdata, tissue)
    st.tl.domain_shapes(sdata, shapes_added="outlines")
    assert sd.get_extent(sdata["outlines"])["x"][1] == pytest.approx(SIDE * PITCH, abs=2 * PITCH)
    if not options:
        check_read(tmp_path, tissue, 0.2125)


@pytest.fixture
def cosmx(tissue, tmp_path):
    field = SIDE * PITCH // 3
    corner = tissue.obsm["spatial"] // field * field
    fov, local = (corner // field @ [1, 3] + 1).astype(int), tissue.obsm["spatial"] - corner
    ids = pd.DataFrame({"fov": fov, "cell_ID": (local // PITCH @ [1, SIDE // 3] + 1).astype(int)})
    ids.join(tissue.to_df().reset_index(drop=True)).to_csv(tmp_path / "a_exprMat_file.csv", index=False)
    positions = {
        f"Center{a}_{k}_px": v[:, i]
        for k, v in {"local": local, "global": local + corner}.items()
        for i, a in enumerate("XY")
    }
    ids.assign(**positions).to_csv(tmp_path / "a_metadata_file.csv", index=False)
    pd.DataFrame({"fov": range(1, 10)}).to_csv(tmp_path / "a_fov_positions_file.csv", index=False)
    labels = (
        np.arange(1, (SIDE // 3) ** 2 + 1, dtype=np.uint16).reshape(SIDE // 3, -1).repeat(PITCH, 0).repeat(PITCH, 1)
    )
    for folder, pixels in {
        "CellLabels": labels[::-1],
        "CellComposite": np.full((field, field, 3), 200, np.uint8),
    }.items():
        (tmp_path / folder).mkdir()
        for number in range(1, 10):
            tifffile.imwrite(tmp_path / folder / f"{folder}_F{number:03}.tif", pixels)
    return tmp_path


def test_cosmx(tissue, cosmx):
    sdata = read(spatialdata_io.cosmx, cosmx, transcripts=False)
    check(sdata["table"].copy(), tissue)
    check(sdata, tissue, n_images=9)
    files = {"counts_file": "a_exprMat_file.csv", "meta_file": "a_metadata_file.csv"}
    adata = read(sq.read.nanostring, cosmx, **files)
    check(adata, tissue, n_images=0)
    assert adata.uns["domain"]["params"]["spatial_key"] == "spatial_fov"
    check_read(cosmx, tissue, None)


def test_merscope(tissue, tmp_path):
    microns, ids = tissue.obsm["spatial"] / 2, np.arange(tissue.n_obs) + 10**15
    (tmp_path / "images").mkdir()
    np.savetxt(tmp_path / "images" / "micron_to_mosaic_pixel_transform.csv", np.diag([2, 2, 1]))
    tissue.to_df().set_axis(pd.Index(ids, name="cell")).to_csv(tmp_path / "cell_by_gene.csv")
    pd.DataFrame(microns, pd.Index(ids, name="EntityID"), ["center_x", "center_y"]).to_csv(
        tmp_path / "cell_metadata.csv"
    )
    square, bow_tie = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]), np.array([[-1, -1], [1, 1], [1, -1], [-1, 1]])
    rings = microns[:, None] + np.where(np.arange(tissue.n_obs)[:, None, None] % 50 == 0, bow_tie, square)
    cells = {"EntityID": ids, "ZIndex": 0, "Geometry": shapely.multipolygons(shapely.polygons(rings)[:, None])}
    geopandas.GeoDataFrame(cells, geometry="Geometry").to_parquet(tmp_path / "cell_boundaries.parquet")
    sdata = read(spatialdata_io.merscope, tmp_path, transcripts=False, mosaic_images=False)
    assert len(next(iter(sdata.shapes.values()))) == tissue.n_obs - 18
    check(sdata, tissue)
    check(
        read(sq.read.vizgen, tmp_path, counts_file="cell_by_gene.csv", meta_file="cell_metadata.csv"), tissue, microns
    )
    check_read(tmp_path, tissue, 0.5)


def space_ranger(folder, tissue):
    """The raw matrix and the images. The first column of spots lies on glass."""
    (folder / "spatial").mkdir(parents=True)
    (x, y), barcodes = tissue.obsm["spatial"].T.astype(int), [f"{name}-1" for name in tissue.obs_names]
    write_10x(folder / "raw_feature_bc_matrix.h5", tissue, barcodes)
    scales = {"tissue_hires_scalef": 0.5, "tissue_lowres_scalef": 0.25, "spot_diameter_fullres": PITCH}
    (folder / "spatial" / "scalefactors_json.json").write_text(
        json.dumps(scales | {"bin_size_um": 8.0, "microns_per_pixel": 1.0})
    )
    for name, side in {"hires": 120, "lowres": 60}.items():
        Image.new("RGB", (side, side), "white").save(folder / "spatial" / f"tissue_{name}_image.png")
    columns = {
        "barcode": barcodes,
        "in_tissue": (x > PITCH).astype(int),
        "array_row": y // PITCH,
        "array_col": x // PITCH,
    }
    return pd.DataFrame(columns | {"pxl_row_in_fullres": y, "pxl_col_in_fullres": x})


@pytest.mark.parametrize("reader", [spatialdata_io.visium, sq.read.visium], ids=["spatialdata-io", "squidpy"])
def test_visium(tissue, tmp_path, reader):
    spots = space_ranger(tmp_path, tissue)
    spots.to_csv(tmp_path / "spatial" / "tissue_positions.csv", index=False)
    options = {"dataset_id": "a"} if reader is spatialdata_io.visium else {}
    data = read(reader, tmp_path, counts_file="raw_feature_bc_matrix.h5", **options)
    check(data, tissue, n_images=1, rows=spots["in_tissue"].to_numpy(bool))
    assert get_table(data, None).obs["domain"].isna().sum() == SIDE


def test_visium_hd(tissue, tmp_path):
    folder = tmp_path / "binned_outputs" / "square_008um"
    bins = space_ranger(folder, tissue)
    bins.to_parquet(folder / "spatial" / "tissue_positions.parquet")
    with h5py.File(tmp_path / "feature_slice.h5", "w") as file:
        file.attrs["metadata_json"] = json.dumps({"hd_layout_json": json.dumps({"file_format": "1.0"})})
    sdata = read(spatialdata_io.visium_hd, tmp_path, dataset_id="a", filtered_counts_file=False)
    check(sdata, tissue, n_images=1, rows=bins["in_tissue"].to_numpy(bool))
    write_10x(folder / "filtered_feature_bc_matrix.h5", tissue, bins.iloc[:, 0])
    adata = st.io.read(tmp_path)
    assert (adata.n_obs, list(adata.uns["spatial"])) == (tissue.n_obs, [tmp_path.name])
    check(adata, tissue, n_images=1, rows=bins["in_tissue"].to_numpy(bool))
    assert set(st.tl.domain_instances(adata)["unit"]) == {"µm"}
