"""Where the units are, and which of them form a section."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from helpers import QUICK, ari, as_spatialdata, domains, others_may_warn
from spatialdata.models import Image2DModel, Labels2DModel, ShapesModel, TableModel
from spatialdata.transformations import Translation

import stdyer as st
from stdyer._input import Source, read_layout, read_tissue


def read(real, name):
    with others_may_warn():
        return ad.read_h5ad(real / f"{name}.h5ad")


def sections(data, **source):
    return read_tissue(data, Source(**source)).layout.section_names


@pytest.mark.parametrize(("column", "shuffled"), [("mouse", False), ("Bregma", True)])
@pytest.mark.parametrize(
    "files",
    [
        ["starmap_mpfc_BZ5", "starmap_mpfc_BZ9", "starmap_mpfc_BZ14"],
        ["dlpfc_151673", "dlpfc_151674"],
        ["her2st_H1", "her2st_G2", "her2st_E1"],
        ["baristaseq_visp_1", "baristaseq_visp_2"],
    ],
    ids=lambda files: files[0],
)
def test_real_sections_in_one_frame_are_found_under_any_name(real, files, column, shuffled):
    adata = ad.concat([read(real, name) for name in files], label=column, index_unique="-")
    if shuffled:
        adata.obs[column] = adata.obs[column].cat.codes * -0.05
        adata = adata[np.random.default_rng(0).permutation(adata.n_obs)]
    with pytest.raises(ValueError, match=f"'{column}'"):
        sections(adata)


def test_simulated_and_many_sections_are_found(real):
    adata = st.datasets.simulate(700, 3, n_sections=3)
    adata.obs["roi"] = adata.obs.pop("section")
    with pytest.raises(ValueError, match="library_key='roi'"):
        sections(adata)
    adata = read(real, "imc_diabetes_cohort_types")
    adata.obs = adata.obs.rename(columns={"section": "imageid", "donor": "case"})
    with pytest.raises(ValueError, match="library_key='imageid'"):
        sections(adata)


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize(
    "name",
    ["osmfish_sscortex", "starmap_mpfc_BZ5", "merfish_hypo_m0.09", "seqfish_embryo2", "codex_spleen_balbc1_types"],
)
def test_real_cell_types_are_not_sections(real, name, in_order):
    adata = read(real, name)
    column = "cell_type" if "cell_type" in adata.obs else "annotation"
    adata.obs["kind"] = adata.obs[column].astype(str)
    adata.obs["coarse"] = adata.obs["kind"] == adata.obs["kind"].mode()[0]
    assert sections(adata[np.argsort(adata.obs["kind"].to_numpy())] if in_order else adata) == ["all"]


def test_a_z_that_numbers_unrelated_sections_splits_them(published):
    adata = st.datasets.starmap_mpfc()
    adata.obs["mouse"] = adata.obs.pop("section")
    adata.obsm["spatial"] = np.column_stack([adata.obsm["spatial"], adata.obs["mouse"].cat.codes])
    assert ari(adata.obs["annotation"], domains(adata)) > 0.8
    assert adata.uns["domain"]["params"]["library_key"] == "mouse"
    adata.obs = adata.obs[[]]
    with pytest.raises(ValueError, match="third coordinate"):
        sections(adata)


def test_aligned_planes_stay_one_volume():
    adata = st.datasets.simulate(700, 4, n_sections=3, batch_effect=0)
    adata.obsm["spatial"] = np.column_stack([adata.obsm["spatial"], 10 * adata.obs["section"].cat.codes])
    assert sections(adata) == ["all"]


@pytest.mark.parametrize("place", ["X_spatial", ("x_centroid", "y_centroid"), ("X_position", "Y_position")])
def test_the_only_candidate_for_coordinates_is_used(adata, fitted, place, tmp_path):
    points = adata.obsm.pop("spatial")
    adata.obsm["X_umap"], adata.obs["umap_x"], adata.obs["umap_y"] = points[::-1], 1, 2
    adata.uns["spatial"] = {"a": {"images": {"hires": np.ones((9, 9, 3))}}, "is_single": True}
    if isinstance(place, str):
        adata.obsm[place] = points
    else:
        adata.obs[list(place)] = points
    np.testing.assert_array_equal(domains(adata), fitted.obs["domain"].cat.codes)
    with others_may_warn():
        adata.write_h5ad(tmp_path / "a.h5ad")
    back = ad.read_h5ad(tmp_path / "a.h5ad")
    assert len(st.pl.domains(back).images) == 1
    st.tl.svg_ig(back, max_units=5)
    st.model.StDyer.setup_anndata(adata)
    model = st.model.StDyer(adata, 4, **QUICK)
    model.train()
    np.testing.assert_array_equal(model.predict(back), fitted.obs["domain"].cat.codes)


def test_several_candidates_are_listed_and_columns_can_be_named(adata, fitted):
    adata.obs[["x", "y"]] = adata.obs[["min_x", "min_y"]] = adata.obsm.pop("spatial")
    with pytest.raises(KeyError, match=r"\('x', 'y'\), \('min_x', 'min_y'\)"):
        domains(adata)
    np.testing.assert_array_equal(domains(adata, spatial_key=["x", "y"]), fitted.obs["domain"].cat.codes)


@pytest.mark.parametrize("change", [lambda xy: xy * 0.2, lambda xy: xy + 500, lambda xy: xy[:, ::-1]])
def test_a_second_frame_is_not_taken_for_the_global_one(adata, change):
    adata.obsm["spatial_other"] = change(adata.obsm["spatial"])
    assert read_layout(adata, "spatial", None, None).spatial_key == "spatial"


@pytest.mark.parametrize("mark", [int, bool, str])
def test_glass_is_left_unlabelled(adata, fitted, mark, log):
    glass = st.datasets.simulate(500, 2, n_genes=80, depth=5, rng=1)
    glass.obsm["spatial"] += [300, 0]
    glass.obsm["spatial"][0] = np.nan
    both = ad.concat([glass[:250], adata, glass[250:]], index_unique="-")
    on_tissue = np.repeat([0, 1, 0], [250, 900, 250])
    both.obs["in_tissue"] = on_tissue.astype(mark)
    st.tl.spatial_domains(both, 4, **QUICK)
    assert "500 units with `in_tissue == 0`" in log()
    assert list(both.obs["domain"][250:1150]) == list(fitted.obs["domain"])
    assert both.obs["domain"][on_tissue == 0].isna().all()
    assert not both.obs["domain_confidence"][on_tissue == 0].any()
    for data in (both, fitted):
        st.tl.svg_ig(data, max_units=20)
    np.testing.assert_allclose(both.varm["svg_ig"], fitted.varm["svg_ig"], atol=1e-6)
    assert st.tl.domain_shapes(both)["n_units"].sum() == 900
    assert len(st.pl.domains(both).collections[0].get_offsets()) == 900
    assert st.metrics.evaluate(both, truth_key="truth").loc["pooled", "ari"] > 0.85
    st.pl.svg(both, n_genes=1), st.pl.composition(both)
    st.model.StDyer.setup_anndata(both, library_key="section")
    model = st.model.StDyer(both, 4, **QUICK)
    model.train()
    np.testing.assert_array_equal(model.predict(), both.obs["domain"].cat.codes)
    assert list(np.isnan(model.get_elbo(indices=[0, 300], return_mean=False))) == [True, False]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["s10", "s2", "s1"], ["s1", "s2", "s10"]),
        (pd.Categorical(["s10", "s2", "s1"]), ["s1", "s2", "s10"]),
        (["0.5", "-0.04", "-0.2"], ["-0.2", "-0.04", "0.5"]),
        (pd.Categorical(["s10", "s2", "s1"], ["s2", "s1", "s10"]), ["s2", "s1", "s10"]),
        (pd.Categorical(["s10", "s2", "s1"], ordered=True), ["s1", "s10", "s2"]),
    ],
)
def test_sections_come_in_natural_order_or_their_own(adata, column, expected):
    adata.obs["s"] = pd.Series(column).repeat(300).array
    assert sections(adata, library_key="s") == expected


@pytest.mark.parametrize(("gap", "n_sections"), [(0, 1), (200, 2), (-250, 2)])
def test_regions_are_one_section_where_they_adjoin(gap, n_sections):
    adata = st.datasets.simulate(900, 3, n_sections=2, n_genes=20)
    adata.obsm["spatial"][900:, 0] += 300 + gap
    assert len(sections(as_spatialdata(adata))) == n_sections
    assert len(sections(as_spatialdata(adata), library_key="section")) == 2


@pytest.mark.parametrize("fits", [True, False])
def test_a_large_raster_is_probed_or_streamed(adata, fits):
    blocks_read = []

    def note(block):
        blocks_read.append(block.size)
        return block

    steps = da.arange(4500, chunks=750) // 150
    pixels = (steps[:, None] * 30 + steps + 1).astype(np.uint16).map_blocks(note, meta=np.empty((0, 0), np.uint16))
    expected = (np.column_stack([np.arange(900) % 30, np.arange(900) // 30]) + 0.5) * 150
    if fits:
        adata.obsm["spatial"] = expected * 0.2125
    adata.obs["id"] = np.arange(900) + 1
    table = TableModel.parse(adata, region="S0", region_key="section", instance_key="id")
    sdata = sd.SpatialData(labels={"S0": Labels2DModel.parse(pixels, dims=("y", "x"))}, tables={"table": table})
    np.testing.assert_allclose(read_layout(sdata, "spatial", None, None).coords, expected, atol=1.5 * fits)
    assert len(blocks_read) == (9 if fits else 9 + 36)


def shade(ax):
    return [int(image.get_array().max()) for image in ax.images]


@pytest.mark.parametrize("apart", [0, 1000])
def test_each_section_is_drawn_on_its_own_image(apart):
    adata = st.datasets.simulate(400, 3, n_sections=3, n_genes=20)
    adata.obsm["spatial"][:, 0] += apart * adata.obs["section"].cat.codes.to_numpy(float)
    sdata = as_spatialdata(adata)
    for number in (1, 0):
        moved = {"global": Translation([apart * number, 0], ("x", "y"))}
        name = f"scan_{'ba'[number]}" if apart else f"S{number}_image"
        sdata[name] = Image2DModel.parse(np.full((1, 200, 200), number + 5), dims=tuple("cyx"), transformations=moved)
    assert [shade(ax) for ax in st.pl.domains(sdata, key="truth")] == [[5], [6], []]


def test_libraries_are_matched_through_any_column():
    adata = st.datasets.simulate(400, 3, n_sections=2, n_genes=20)
    adata.obs["library_id"] = np.repeat(["b", "a"], 400)
    adata.uns["spatial"] = {
        name: {"images": {"hires": np.full((9, 9), value)}} for name, value in {"a": 1, "b": 2}.items()
    }
    assert [shade(ax) for ax in st.pl.domains(adata, key="truth", library_key="section")] == [[2], [1]]


def test_outlines_from_other_coordinates_lie_where_the_units_are(adata):
    points = adata.obsm["spatial"]
    sdata = as_spatialdata(adata, scale=2.0)
    sdata["table"].obsm["turned"] = points @ [[0, 0.1], [-0.1, 0]] + 50
    sdata["table"].obsm["unrelated"] = points[np.argsort(points[:, 0])]
    st.tl.domain_shapes(sdata, key="truth", spatial_key="turned", shapes_added="outlines")
    outlines = sd.transform(sdata["outlines"], to_coordinate_system="global").set_index("domain").geometry
    cells = ShapesModel.parse(points, geometry=0, radius=1.0).geometry
    assert outlines[adata.obs["truth"].astype(str)].contains(cells, align=False).all()
    st.tl.domain_shapes(sdata, key="truth", spatial_key="unrelated", shapes_added="elsewhere")
    assert "unrelated" in sdata.coordinate_systems
