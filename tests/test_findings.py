"""Geometry on shapes with known answers, and tests between conditions."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import QUICK, as_spatialdata, keys, others_may_warn
from hypothesis import given
from hypothesis import strategies as strategy
from scipy import ndimage, stats

import stdyer as st
from stdyer._statistics import Design


def tissue(paint, kind="cells", side=100):
    """One unit for each square of side 1, labelled by `paint(x, y)`."""
    points = np.mgrid[:side, :side].reshape(2, -1).T + 0.5
    if kind == "cells":
        points = np.random.default_rng(0).random((side**2, 2)) * side
    labels = pd.Categorical(paint(*points.T))
    return ad.AnnData(obs=pd.DataFrame({"domain": labels}, np.arange(side**2).astype(str)), obsm={"spatial": points})


def target(x, y):
    radius = np.hypot(x - 50, y - 50)
    return np.select([radius < 15, radius < 30], ["disc", "ring"], "rest")


@pytest.mark.parametrize("kind", ["cells", "grid"])
def test_a_disc_in_a_ring(kind):
    adata = tissue(target, kind)
    found = st.tl.domain_instances(adata, microns_per_unit=2)
    assert list(found.index) == ["disc_0", "rest_0", "ring_0"]
    assert (list(found["at_edge"]), set(found["unit"])) == ([False, True, False], {"µm"})
    round_ones = found.loc[["disc_0", "ring_0"]]
    np.testing.assert_allclose(round_ones["area"], np.pi * np.array([30**2, 60**2 - 30**2]), rtol=0.03)
    np.testing.assert_allclose(round_ones["perimeter"], 2 * np.pi * np.array([30, 90]), rtol=0.08)
    np.testing.assert_allclose(round_ones["elongation"], 1, atol=0.05)
    np.testing.assert_allclose(found.area * 4, found["area"])
    assert [len(polygon.interiors) for polygon in round_ones.geometry] == [0, 1]
    assert list(adata.obs["domain_instance"].str[:-2]) == list(adata.obs["domain"])

    contacts = st.tl.domain_contacts(adata).set_index(["domain", "other"])
    np.testing.assert_allclose(contacts["length"], 2 * np.pi * np.array([0, 15, 30]), rtol=0.08)
    disc, ring = np.pi * 15**2, np.pi * (30**2 - 15**2)
    products = np.array([disc * (1e4 - disc - ring), disc * ring, ring * (1e4 - disc - ring)])
    np.testing.assert_allclose(contacts["expected"], contacts["length"].sum() * products / products.sum(), rtol=0.06)
    assert set(contacts["unit"]) == {"coordinate units"}

    radius = np.linalg.norm(adata.obsm["spatial"] - 50, axis=1)
    for domain, expected in (("ring", np.abs(radius - 22.5) - 7.5), (["disc", "ring"], radius - 30)):
        st.tl.distance_to_domain(adata, domain, key_added="away")
        assert np.abs(adata.obs["away"] - expected).max() < 2


def test_stripes_and_the_edge_of_the_tissue():
    adata = tissue(lambda x, y: np.where(x // 20 % 2, "odd", "even"), "grid")
    odd = st.tl.domain_instances(adata).query("domain == 'odd'")
    assert (len(odd), odd["at_edge"].all(), set(odd["n_units"])) == (2, True, {2000})
    np.testing.assert_allclose(odd["elongation"], 5, rtol=0.03)
    assert st.tl.domain_contacts(adata)["length"].item() == pytest.approx(400, rel=0.03)
    st.tl.distance_to_domain(adata, "even")
    assert adata.obs["distance_to_even"].iloc[0] == pytest.approx(-19.5, abs=0.1)


def test_a_hole_is_no_edge_and_a_gap_is_no_contact():
    adata = tissue(target, "grid")
    adata = adata[adata.obs["domain"] != "disc"].copy()
    ring = st.tl.domain_instances(adata).loc["ring_0"]
    assert (ring["at_edge"], len(ring.geometry.interiors)) == (False, 1)
    adata = tissue(target, "grid")
    adata = adata[adata.obs["domain"] != "ring"].copy()
    assert st.tl.domain_contacts(adata)["length"].item() == 0
    st.tl.distance_to_domain(adata, "disc")
    assert adata.obs["distance_to_disc"].min() == pytest.approx(14.5, abs=1)


@given(seed=strategy.integers(0, 1000), blur=strategy.sampled_from([0.3, 1, 2.5]))
def test_instances_on_a_grid_are_its_four_connected_pieces(seed, blur):
    """So pieces that touch at a corner are separate, and specks are left out."""
    image = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(30, 30)), blur) > 0
    adata = tissue(lambda x, y: np.where(image.ravel(), "a", "b"), "grid", 30)
    found = st.tl.domain_instances(adata, min_units=3)
    sizes = np.bincount(ndimage.label(image)[0].ravel())[1:]
    assert list(found.query("domain == 'a'")["n_units"]) == sorted(sizes[sizes >= 3], reverse=True)
    inner = found[~found["at_edge"]]
    np.testing.assert_allclose(inner["area"], inner["n_units"], rtol=0.01)
    known = adata.obs["domain_instance"].notna()
    polygons = found.geometry[adata.obs["domain_instance"][known]].to_numpy()
    assert shapely.contains_xy(polygons, *adata.obsm["spatial"][known].T).all()
    assert found.is_valid.all()


def test_sections_are_measured_apart_in_any_container(tmp_path):
    adata = st.datasets.simulate(900, 3, n_sections=2, rare_share=0.1)
    sdata = as_spatialdata(adata)
    expected = st.tl.domain_instances(adata, key="truth", library_key="section")
    np.testing.assert_allclose(st.tl.domain_instances(sdata, key="truth")["area"], expected["area"])
    st.tl.distance_to_domain(sdata, "D2", key="truth")
    assert list(sdata["table"].obs["distance_to_D2"].isna()) == list(adata.obs["section"] == "S1")
    with others_may_warn():
        adata.write_h5ad(tmp_path / "a.h5ad")


def test_measurements_give_way_to_a_new_fit_and_spare_the_users_columns(fitted):
    fitted.obs["distance_to_0"] = 7.0
    with pytest.warns(UserWarning, match="distance_to_0_old1"):
        st.tl.distance_to_domain(fitted, 0)
    st.tl.domain_instances(fitted)
    st.tl.spatial_domains(fitted, 3, **QUICK)
    assert not {"domain_instance", "distance_to_0"} & {*fitted.obs, *fitted.uns}
    assert (fitted.obs["distance_to_0_old1"] == 7).all()
    with pytest.raises(KeyError, match="`domain` must be some of"):
        st.tl.distance_to_domain(fitted, "tumour")


def test_the_scale_is_read_from_the_data(published):
    muscle = st.datasets.visium_muscle()
    muscle.obs["domain"] = "all"
    found = st.tl.domain_instances(muscle, min_units=1)
    assert set(found["unit"]) == {"µm"}
    assert found["area"].sum() / muscle.n_obs == pytest.approx(100**2 * np.sqrt(0.75), rel=0.1)
    cells = tissue(target)
    cells.obs["cell_area"], cells.obs["control_probe_counts"] = 0.4, 0
    cells.obsm["pixels"] = cells.obsm["spatial"] / 0.2125
    assert st.tl.domain_instances(cells, spatial_key="pixels")["area"].iloc[0] == pytest.approx(np.pi * 15**2, rel=0.03)
    cells.obsm["spatial"] = cells.obsm["pixels"]
    assert set(st.tl.domain_contacts(cells)["unit"]) == {"coordinate units"}


def test_a_gradient_shows_the_mean_and_the_interval_of_the_samples():
    parts = {str(n): tissue(target, "grid") for n in range(3)}
    adata = ad.concat(parts, label="section", index_unique="-")
    adata.obs["level"] = np.linalg.norm(adata.obsm["spatial"] - 50, axis=1) + adata.obs["section"].astype(int)
    first, second = st.pl.gradient(
        adata, "disc", ["level", "domain"], library_key="section", max_distance=10, n_bins=10
    )
    x, y = first.lines[0].get_data()
    np.testing.assert_allclose(y, x + 15 + 1, atol=0.7)
    band = first.collections[0].get_paths()[0].vertices
    assert np.ptp(band[band[:, 0] == x[3], 1]) == pytest.approx(2 * stats.t.ppf(0.975, 2) / np.sqrt(3), rel=0.01)
    np.testing.assert_allclose(second.lines[0].get_ydata(), x < 0)


def test_a_gradient_reads_genes(adata):
    gene = adata.var_names[adata.var["marker_of"] == "D0"][0]
    x, y = st.pl.gradient(adata, "D0", gene, key="truth")[0].lines[0].get_data()
    assert y[x < 0].min() > y[x > 0].max()


def cohort(shares, conditions, donors=None, n_units=400):
    """A section for each row of `shares`, in bands."""
    points = np.mgrid[:20, : n_units // 20].reshape(2, -1).T.astype(float)
    edges = np.cumsum(shares, axis=1) / np.sum(shares, axis=1, keepdims=True) * n_units
    obs = pd.DataFrame({"domain": np.concatenate([np.searchsorted(own, np.arange(n_units) + 0.5) for own in edges])})
    for name, values in {
        "section": range(len(shares)),
        "donor": donors or range(len(shares)),
        "group": conditions,
    }.items():
        obs[name] = np.repeat(np.array(values).astype(str), n_units)
    return ad.AnnData(obs=obs.rename(index=str), obsm={"spatial": np.tile(points, (len(shares), 1))})


def compare(adata, **options):
    return st.tl.compare_domains(adata, "group", **{"sample_key": "donor", "library_key": "section"} | options)


def logged_shares(adata, by):
    shares = pd.crosstab([adata.obs[name] for name in by], adata.obs["domain"], normalize="index")[0]
    return np.log2(shares + 0.02 * shares.mean())


def test_with_two_domains_the_tests_are_students():
    shares = np.random.default_rng(0).lognormal(0, 0.4, (8, 2))
    adata = cohort(shares, list("aaaabbbb"))
    found, values = compare(adata, measures="share").iloc[0], logged_shares(adata, ["group", "donor"])
    expected = stats.ttest_ind(values["b"], values["a"])
    np.testing.assert_allclose(
        found[["low", "high", "pvalue"]].astype(float), [*expected.confidence_interval(), expected.pvalue]
    )
    assert compare(adata, measures="share", reference="b")["effect"][0] == pytest.approx(-found["effect"])

    paired = cohort(shares, list("aaaabbbb"), list("wxyzwxyz"))
    assert compare(paired, measures="share")["pvalue"][0] == pytest.approx(
        stats.ttest_rel(values["b"], values["a"]).pvalue
    )

    # More sections of the same donors add no evidence.
    twice = cohort(np.tile(shares, (2, 1)), list("aaaabbbb") * 2, list(range(8)) * 2)
    assert compare(twice, measures="share", library_key=None)["pvalue"][0] == pytest.approx(found["pvalue"])


def test_a_covariate_explains_a_difference_away():
    age = np.array([20, 30, 40, 50, 45, 55, 65, 75, 33, 66])
    shares = np.column_stack([np.exp(age / 30 + np.random.default_rng(0).normal(0, 0.03, 10)), np.full(10, 30)])
    adata = cohort(shares, list("aaaabbbbcc"))
    adata.obs["age"] = np.repeat(age, 400)
    plain, adjusted = (compare(adata, covariates=names).iloc[0] for names in ([], "age"))
    assert (plain["contrast"], plain["effect"] > 0.8, abs(adjusted["effect"]) < 0.15) == ("b vs a", True, True)
    axes = st.pl.comparison(compare(adata))
    assert [axis.get_title() for axis in axes][:2] == ["share of the units", "size of instances"]
    points = st.pl.composition(adata, condition_key="group", sample_key="donor").collections[0].get_offsets()
    np.testing.assert_allclose(points[::2, 1], (shares[:, 0] / shares.sum(axis=1))[:4], atol=0.003)


def test_designs_that_cannot_be_tested_are_refused_by_name():
    adata = cohort(np.random.default_rng(0).lognormal(0, 0.4, (6, 3)), list("aaabbb"))
    obs = adata.obs
    obs["same"], obs["noise"], obs["lone"] = obs["group"] + "!", np.arange(adata.n_obs) / 7, obs["donor"] == "0"
    obs["half"], obs["pair"] = np.arange(adata.n_obs) % 400 < 200, obs["donor"].replace("3", "0")
    before = keys(adata)
    for condition, options, message in (
        ("lone", {}, "'True' has 1 donor"),
        ("half", {}, "varies within the section '0'"),
        ("group", {"covariates": "same"}, "'same' is confounded"),
        ("group", {"covariates": "noise"}, "'noise' varies in the donor '0'"),
        ("group", {"sample_key": "pair"}, "paired, but only 1"),
    ):
        with pytest.raises(ValueError, match=message):
            st.tl.compare_domains(adata, condition, **{"sample_key": "donor", "library_key": "section"} | options)
    assert keys(adata) == before


def test_the_error_rate_and_the_power():
    rng, replicates = np.random.default_rng(0), pd.DataFrame({"sample": range(12), "condition": [0, 1] * 6})
    design, null, planted = Design.of(replicates, ["a", "b"], 0, pd.DataFrame()), [], []
    for _ in range(100):
        values = pd.DataFrame(rng.lognormal(0, [0.3, 0.1, 0.3, 0.6, 1.0], (12, 5)))
        values.iloc[1::2, 0] *= 2
        pvalues = design.test(values)["pvalue"]
        planted.append(pvalues[0]), null.extend(pvalues[1:])
    assert np.mean(np.array(null) < 0.05) < 0.075
    assert np.mean(np.array(planted) < 0.05) > 0.85


def test_a_correction_that_could_absorb_the_difference_is_named():
    adata = st.datasets.simulate(300, 3, n_sections=4, n_genes=60, pattern="blobs")
    adata.obs["group"] = adata.obs["section"].isin(["S0", "S1"])
    st.tl.spatial_domains(adata, 3, library_key="section", **QUICK)
    with pytest.warns(UserWarning, match="each batch has a single condition"):
        compare(adata, sample_key="section")
    st.tl.spatial_domains(adata, 3, library_key="section", batch_key=False, **QUICK)
    compare(adata, sample_key="section")


def test_the_beta_cells_are_lost_in_long_standing_diabetes(published):
    adata = st.datasets.diabetes()
    st.tl.spatial_domains(adata, use_rep="cell_type", library_key="section")
    beta = (adata.obs["cell_type"] == "beta").groupby(adata.obs["domain"], observed=True).mean().idxmax()
    tests = st.tl.compare_domains(adata, "condition", sample_key="donor").set_index(["domain", "measure", "contrast"])
    found = tests.loc[beta, "share", "Long-duration vs Non-diabetic"]
    assert found["high"] < -1
    assert found["padj"] < 0.05
