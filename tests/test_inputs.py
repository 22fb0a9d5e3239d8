import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
import squidpy as sq
from helpers import ari, domains, keys, others_may_warn
from hypothesis import given, settings
from hypothesis import strategies as strategy

import stdyer as st
from stdyer._input import _matrix, read_layout
from stdyer.train import Plan


@pytest.fixture(scope="module")
def clean(_fitted):
    return _fitted.obs["domain"].cat.codes.to_numpy()


def wide_indices(x):
    x = sp.csr_array(x)
    x.indices, x.indptr = x.indices.astype(np.int64), x.indptr.astype(np.int64)
    return x


def untidy(x):
    """Each count split over two entries, beside a stored zero."""
    data = np.column_stack([x.data - 1, np.ones(x.nnz), np.zeros(x.nnz)]).ravel()
    return sp.csr_matrix((data, np.repeat(x.indices, 3), 3 * x.indptr), x.shape)


CONTAINERS = {
    "csc": sp.csc_matrix,
    "dense": lambda x: x.toarray(),
    "uint8": lambda x: x.toarray().astype(np.uint8),
    "float16": lambda x: x.toarray().astype(np.float16),
    "int64": lambda x: x.astype(np.int64),
    "wide indices": wide_indices,
    "untidy": untidy,
    "dask dense": lambda x: da.from_array(x.toarray(), (200, 30)),
    "dask sparse": lambda x: da.from_array(x, (200, -1), asarray=False),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_give_the_same_labels(adata, clean, container, monkeypatch):
    monkeypatch.setattr(_matrix, "_CHUNK_ENTRIES", 1)
    monkeypatch.setattr(_matrix, "_MIN_CHUNK_ROWS", 250)
    adata = ad.AnnData(CONTAINERS[container](adata.X), obsm=dict(adata.obsm))
    np.testing.assert_array_equal(domains(adata), clean)


@pytest.mark.parametrize("container", [sp.csr_matrix, sp.csc_matrix, sp.csr_matrix.toarray])
@pytest.mark.parametrize("store", ["backed", "lazy"])
def test_data_on_disk_gives_the_same_labels(adata, clean, tmp_path, container, store):
    adata.X = container(adata.X)
    with others_may_warn():
        adata.write_h5ad(tmp_path / "a.h5ad")
        adata.write_zarr(tmp_path / "a.zarr")
        on_disk = (
            ad.read_h5ad(tmp_path / "a.h5ad", "r")
            if store == "backed"
            else ad.experimental.read_lazy(tmp_path / "a.zarr")
        )
    np.testing.assert_array_equal(domains(on_disk), clean)
    st.tl.svg_ig(on_disk, max_units=5)
    assert len(st.pl.domains(on_disk).get_legend().get_texts()) == 4
    if store == "backed":
        on_disk.file.close()


@settings(max_examples=4)
@given(seed=strategy.integers(0, 10**6), container=strategy.sampled_from(list(CONTAINERS)))
def test_the_order_of_genes_never_matters(_tissue, clean, seed, container):
    shuffled = _tissue[:, np.random.default_rng(seed).permutation(_tissue.n_vars)].copy()
    shuffled = ad.AnnData(CONTAINERS[container](shuffled.X), obsm=dict(shuffled.obsm))
    np.testing.assert_array_equal(domains(shuffled), clean)


@pytest.fixture(scope="module")
def across_seeds(_tissue, clean):
    return min(ari(clean, domains(_tissue.copy(), rng=seed)) for seed in (1, 2, 3))


@settings(max_examples=5)
@given(
    seed=strategy.integers(0, 10**6),
    angle=strategy.floats(0, 6.3),
    scale=strategy.sampled_from([1e-3, 1, 1e4]),
    mirror=strategy.sampled_from([1, -1]),
)
def test_row_order_and_frame_matter_no_more_than_the_seed(_tissue, clean, across_seeds, seed, angle, scale, mirror):
    rows = np.random.default_rng(seed).permutation(_tissue.n_obs)
    moved = _tissue[rows].copy()
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) * [1, mirror]
    moved.obsm["spatial"] = moved.obsm["spatial"] @ turn * scale
    assert ari(clean[rows], domains(moved)) > across_seeds - 0.02


def test_a_view_becomes_a_copy(adata, clean):
    before = keys(adata)
    with pytest.warns(ad.ImplicitModificationWarning):
        np.testing.assert_array_equal(domains(adata[np.arange(adata.n_obs)]), clean)
    assert keys(adata) == before


def test_duplicate_names(adata, clean):
    with others_may_warn():
        adata.obs_names, adata.var_names = ["cell"] * adata.n_obs, [f"g{g % 7}" for g in range(adata.n_vars)]
    np.testing.assert_array_equal(domains(adata), clean)
    st.tl.svg_ig(adata, max_units=20)
    assert adata.var["marker_of"].iloc[np.argsort(-adata.varm["svg_ig"][:, 0])[:3]].nunique(dropna=False) == 1


def test_only_the_named_inputs_are_read(adata, clean):
    adata.layers["counts"], adata.X = adata.X, np.full(adata.shape, np.nan, np.float32)
    adata.var["highly_variable"] = np.arange(adata.n_vars) < 3
    adata.obsm["X_pca"] = np.zeros((adata.n_obs, 5))
    adata.obs["_scvi_batch"], adata.uns["_scvi_uuid"] = 7, "theirs"
    np.testing.assert_array_equal(domains(adata, layer="counts"), clean)
    assert (adata.obs["_scvi_batch"] == 7).all()
    assert adata.uns["_scvi_uuid"] == "theirs"
    assert adata.var["highly_variable"].sum() == 3
    assert not adata.obsm["X_pca"].any()


@pytest.mark.parametrize(
    ("total", "base", "kind"),
    [
        (1e4, None, "normalized"),
        (1, None, "normalized"),
        (1e4, np.e, "logged"),
        (1e6, 2, "logged"),
        (None, np.e, "logged"),
    ],
)
def test_transformed_values_are_recognised(adata, clean, total, base, kind):
    if total:
        sc.pp.normalize_total(adata, target_sum=total)
    if base:
        adata.X = adata.X.log1p() / np.log(base)
    assert ari(clean, domains(adata)) > 0.97
    assert adata.uns["domain"]["params"]["input_kind"] == kind


@pytest.mark.parametrize("logged", [False, True])
def test_corrected_counts_are_read_at_their_own_depth(adata, clean, logged):
    """Removing ambient RNA leaves fractions, which may be as small as logged values."""
    adata.X.data = adata.X.data.clip(max=20) * np.random.default_rng(0).uniform(0.8, 1, adata.X.nnz)
    depth = np.median(np.asarray(adata.X.sum(axis=1)))
    if logged:
        sc.pp.normalize_total(adata, target_sum=1e4)
        adata.X = adata.X.log1p()
        adata.uns["log1p"] = True
    assert ari(clean, domains(adata)) > 0.9
    assert adata.uns["domain"]["params"]["input_kind"] == ("logged" if logged else "normalized")
    assert adata.uns["domain"]["model"]["features.genes.depth"] == pytest.approx(depth, rel=0.3)


@pytest.mark.parametrize("method", ["stdyer", "srdgn"])
def test_scaled_values_and_representations(adata, method):
    adata.X = sc.pp.scale(np.log1p(adata.X.toarray()))
    assert ari(adata.obs["truth"], domains(adata, method=method)) > 0.75
    assert adata.uns["domain"]["params"]["input_kind"] == "scaled"
    assert "detection" not in adata.uns["domain"]["history"]
    adata.obsm["pcs"] = pd.DataFrame(sc.pp.pca(adata.X, 15), adata.obs_names)
    assert ari(adata.obs["truth"], domains(adata, use_rep="pcs", method=method)) > 0.75
    with pytest.raises(ValueError, match="use_rep"):
        st.tl.svg_ig(adata)


def test_useless_genes_are_ignored(adata, clean):
    names = ["ERCC-00002", "NegControlProbe_1", "BLANK_0006", "Blank-3", "constant", "silent"]
    extra = 50.0 * (adata.obsm["spatial"][:, [0]] > 150) * np.ones(6)
    extra[:, 4:] = [5, 0]
    wider = ad.AnnData(sp.hstack([adata.X, extra], format="csr"), obsm=dict(adata.obsm))
    wider.var_names = ["ERCC1", *adata.var_names[1:], *names]
    np.testing.assert_array_equal(domains(wider), clean)


def test_empty_units_are_labelled_from_their_neighbours(adata):
    empty = np.arange(adata.n_obs) % 8 == 0
    adata.X = sp.csr_matrix(adata.X.multiply(~empty[:, None]))
    assert ari(adata.obs["truth"][empty], domains(adata)[empty]) > 0.7


@pytest.mark.parametrize(
    "options", [{"n_genes": 33_000, "depth": 600}, {"n_genes": 33}, {"n_genes": 100, "depth": 12}], ids=str
)
def test_few_many_and_sparse_genes(options):
    adata = st.datasets.simulate(900, 3, **options)
    assert ari(adata.obs["truth"], domains(adata, 3)) > 0.6


COORDINATES = {
    "frame": lambda xy, index: pd.DataFrame(xy, index, ["x", "y"]),
    "strings": lambda xy, index: xy.astype(str),
    "integers": lambda xy, index: (xy * 100).round().astype(np.uint16),
    "millimetres far away": lambda xy, index: xy / 1000 + 1e6,
}


@pytest.mark.parametrize("units", ["cells", "spots"])
@pytest.mark.parametrize("form", COORDINATES)
def test_forms_of_coordinates(form, units):
    adata = st.datasets.simulate(600, 3, n_genes=60, units=units)
    expected = domains(adata, 3)
    adata.obsm["spatial"] = COORDINATES[form](adata.obsm["spatial"], adata.obs_names)
    assert ari(expected, domains(adata, 3)) >= (1 if form in ("frame", "strings") else 0.95)


def test_the_third_coordinate_counts(adata):
    x, y = adata.obsm["spatial"].T
    adata.obsm["spatial"] = np.column_stack([x, np.random.default_rng(0).uniform(0, 20, len(x)), y])
    assert ari(adata.obs["truth"], domains(adata)) > 0.8


def test_shared_positions_and_stray_cells(adata):
    adata.obsm["spatial"] = (adata.obsm["spatial"] / 12).round()
    markers = adata[:, adata.var["marker_of"] == "D2"].X.sum(axis=1)
    stray = int(np.asarray(markers).argmax())
    adata.obsm["spatial"][stray] = 1e5
    labels = domains(adata)
    np.testing.assert_array_equal(domains(adata), labels)
    assert labels[stray] == np.bincount(labels[adata.obs["truth"] == "D2"]).argmax()


def test_the_users_graph_is_used_when_asked_for(adata, clean):
    with others_may_warn():
        sq.gr.spatial_neighbors_radius(adata, radius=13.0)
    degrees = np.asarray((adata.obsp["spatial_connectivities"] > 0).sum(axis=1))
    assert degrees.min() == 0
    np.testing.assert_array_equal(domains(adata), clean)
    assert ari(adata.obs["truth"], domains(adata, connectivity_key="spatial_connectivities")) > 0.7
    assert adata.uns["domain"]["params"]["n_neighbors"] == degrees.max()


def test_untidy_section_columns():
    adata = st.datasets.simulate(450, 4, n_sections=2, n_genes=80)
    sections = adata.obs.pop("section").cat.codes.to_numpy().astype(int)
    sections[:5] = 2
    adata.obs["s"] = sections
    expected = domains(adata, library_key="s")
    assert ari(adata.obs["truth"], expected) > 0.7
    for column in (sections.astype(str), pd.Categorical(sections, [7, 0, 1, 2])):
        adata.obs["s"] = column
        np.testing.assert_array_equal(domains(adata, library_key="s"), expected)


@pytest.mark.parametrize("shift", [0, 200])
def test_overlapping_sections_must_be_declared(shift):
    adata = st.datasets.simulate(900, 3, n_sections=2)
    adata.obs["Sample_ID"] = adata.obs.pop("section").astype(str)
    adata.obsm["spatial"][900:, 0] += shift
    with pytest.raises(ValueError, match=r"library_key='Sample_ID'.*library_key=False"):
        domains(adata)
    assert read_layout(adata, "spatial", False, None).section_names == ["all"]


@pytest.mark.parametrize("side", [30, 60, 150])
def test_fields_of_view_and_cell_types_are_not_sections(side):
    adata = st.datasets.simulate(4000, 3, n_genes=20)
    adata.obs["sample"] = (adata.obsm["spatial"] // side) @ [1, 1000]
    adata.obs["cell_type"] = adata.obs["leiden"] = np.arange(adata.n_obs) % 5
    assert read_layout(adata, "spatial", None, None).section_names == ["all"]


def _set(slot, key, value):
    def change(adata):
        getattr(adata, slot)[key] = value(adata)

    return change


def _poison(adata):
    adata.X.data[[3, 40]] = np.nan, np.inf


def _with_bad_rows(value):
    return _set("obsm", "spatial", lambda a: np.where(np.arange(900)[:, None] == 17, value, a.obsm["spatial"]))


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (_poison, {}, ValueError, "2 NaN or infinite"),
        (lambda a: a.X.data.fill(0), {}, ValueError, "All 72000 values"),
        (lambda a: a.obsm.pop("spatial"), {}, KeyError, "spatial_key='spatial'"),
        (_with_bad_rows(np.nan), {}, ValueError, r"'spatial'.*rows \[17\]"),
        (_with_bad_rows(np.array("n/a", object)), {}, ValueError, r"rows \[17\]"),
        (_set("obsm", "spatial", lambda a: np.ones((900, 2))), {}, ValueError, "one point"),
        (_set("obsm", "spatial", lambda a: np.ones((900, 5))), {}, ValueError, "2 or 3"),
        (_set("obsp", "g", lambda a: sp.csr_matrix((900, 900))), {"connectivity_key": "g"}, ValueError, "0 edges"),
        (_set("obs", "s", lambda a: [None, "a"] * 450), {"library_key": "s"}, ValueError, "missing for 450"),
        (None, {"layer": "counts"}, KeyError, "layer='counts'"),
        (None, {"library_key": "slide"}, KeyError, "library_key='slide'"),
        (None, {"n_domains": 1}, ValueError, "n_domains"),
        (None, {"n_domains": 2.5}, ValueError, "n_domains"),
        (None, {"n_domains": 901}, ValueError, "n_domains"),
        (None, {"n_neighbours": 6}, TypeError, "Did you mean `n_neighbors`"),
        (None, {"spatial_weight": 1}, TypeError, "not an option of StDyer"),
        (None, {"method": "srdgn", "dynamic_graph": "fixed"}, TypeError, "not an option of SRDGN"),
        (None, {"method": "other"}, ValueError, "method"),
        (None, {"refinement": "votes"}, ValueError, "refinement"),
        (None, {"learning_rate": -1}, ValueError, "learning_rate"),
        (None, {"radius": 1e5, "method": "srdgn"}, ValueError, "radius"),
        (None, {"radius": 1e-9}, ValueError, "radius"),
        (
            _set("obsp", "g", lambda a: sp.eye(900, k=1).tocsr()),
            {"connectivity_key": "g", "radius": 9},
            ValueError,
            "either",
        ),
        (None, {"stack": True}, ValueError, "several sections"),
        (None, {"key_added": "a/b"}, ValueError, "key_added"),
        (None, {"key_added": "spatial"}, ValueError, "would replace"),
        (None, {"accelerator": "abacus"}, ValueError, "accelerator"),
    ],
)
def test_mistakes_are_named_before_training(adata, monkeypatch, change, options, error, message):
    monkeypatch.setattr(Plan, "__init__", lambda *_: pytest.fail("training was reached"))
    if change:
        change(adata)
    before = keys(adata)
    with pytest.raises(error, match=message):
        domains(adata, **options)
    assert keys(adata) == before
