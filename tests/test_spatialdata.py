import numpy as np
import pandas as pd
import pytest
import spatialdata as sd
from helpers import QUICK, ari, as_spatialdata, domains, others_may_warn
from spatialdata.models import Labels2DModel, TableModel
from spatialdata.transformations import Translation

import stdyer as st
from stdyer._input import read_layout


@pytest.fixture
def cohort():
    return st.datasets.simulate(450, 4, n_sections=2, n_genes=80)


def test_a_filtered_reordered_table_gets_its_own_coordinates(cohort):
    sdata = as_spatialdata(cohort, scale=3.0)
    rows = np.random.default_rng(0).permutation(900)[:800]
    sdata["table"] = sdata["table"][rows].copy()
    plain = cohort[rows].copy()
    np.testing.assert_allclose(read_layout(sdata, "spatial", None, None).coords, plain.obsm["spatial"])
    st.tl.spatial_domains(sdata, 4, **QUICK)
    np.testing.assert_array_equal(sdata["table"].obs["domain"].cat.codes, domains(plain, library_key="section"))
    assert "spatial" not in sdata["table"].obsm


def test_a_labels_image_gives_centroids(adata):
    image = np.arange(1, 901).reshape(30, 30).repeat(2, axis=0).repeat(2, axis=1)
    labels = Labels2DModel.parse(image, dims=("y", "x"), transformations={"um": Translation([100, 0], ("x", "y"))})
    adata.obs["id"] = ids = np.random.default_rng(0).permutation(900) + 1
    table = TableModel.parse(adata, region="S0", region_key="section", instance_key="id")
    layout = read_layout(sd.SpatialData(labels={"S0": labels}, tables={"table": table}), "spatial", None, None)
    np.testing.assert_allclose(layout.coords, np.column_stack([(ids - 1) % 30 * 2 + 101, (ids - 1) // 30 * 2 + 1]))


def test_several_tables_need_a_key(cohort):
    sdata = as_spatialdata(cohort)
    sdata["other"] = sdata["table"].copy()
    with pytest.raises(ValueError, match=r"\['table', 'other'\].*table_key"):
        st.tl.spatial_domains(sdata, 4)
    result = st.tl.spatial_domains(sdata, 4, table_key="other", copy=True, **QUICK)
    assert ["domain" in data[name].obs for data in (sdata, result) for name in sdata.tables] == [False] * 3 + [True]


def test_every_function_takes_a_spatialdata(tmp_path):
    sdata = as_spatialdata(st.datasets.simulate(600, 5, pattern="blobs", n_sections=2, n_genes=80))
    st.pp.align_sections(sdata)
    st.tl.spatial_domains(sdata, 5, **QUICK)
    st.tl.svg_ig(sdata, max_units=10)
    st.tl.transfer_domains(sdata, sdata, key_added="again")
    st.tl.domain_shapes(sdata, shapes_added="outline")
    with others_may_warn():
        sdata.write(tmp_path / "a.zarr")
        back = sd.read_zarr(tmp_path / "a.zarr")
    assert len(back["outline_S1"]) == 5
    assert st.metrics.evaluate(back, truth_key="again")["ari"].min() == 1
    assert (len(st.pl.domains(back)), len(st.pl.svg(back, n_genes=1)), len(st.pl.history(back))) == (2, 5, 4)
    assert len(st.pl.composition(back).patches) == 10


def test_outlines_never_replace_another_element(adata):
    sdata = as_spatialdata(adata)
    with pytest.raises(ValueError, match="already has"):
        st.tl.domain_shapes(sdata, key="truth", shapes_added="S0")
    assert len(sdata["S0"]) == 900


def test_the_merfish_store(published):
    with others_may_warn():
        import spatialdata_plot  # noqa: F401

        sdata = sd.read_zarr(published / "merfish.zarr")
    st.tl.spatial_domains(sdata, 6)
    st.tl.domain_shapes(sdata, shapes_added="outlines")
    cells = sdata["cells"].loc[sdata["table"].obs["cell_id"]].geometry
    layers = pd.Series(np.nan, cells.index)
    for number, layer in enumerate(sdata["anatomical"].geometry):
        layers[cells.within(layer)] = number
    assert ari(layers, sdata["table"].obs["domain"]) > 0.45
    assert len(st.pl.domains(sdata).images) == 1
    with others_may_warn():
        assert sdata.pl.render_shapes("outlines", color="domain").pl.show(return_ax=True, show=False).collections


def test_a_space_ranger_folder_needs_no_preparation(published):
    with others_may_warn():
        import spatialdata_io

        sdata = spatialdata_io.visium(published / "muscle_Vis5A", dataset_id="muscle")
    assert sdata["table"].n_vars == 33_217
    st.tl.spatial_domains(sdata)
    st.tl.svg_ig(sdata)
    top = {gene for row in sdata["table"].uns["svg_ig"]["names"] for gene in row}
    assert {"Myh4", "Spp1"} <= top
    assert len(st.pl.domains(sdata).images) == 1
