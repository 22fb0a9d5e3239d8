"""Cohorts from files, labels to and from other programs, and the commands around them."""

import json
import shutil

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import shapely
from helpers import ari, keys, others_may_warn
from hypothesis import given
from hypothesis import strategies as strategy

import stdyer as st

NAMES = ["=1+1", "Tumör; “grade” 2", "a,b", "</script><b>"]
QUICKLY = ["--setting", "steps_per_round=10"]


@pytest.fixture
def named(fitted):
    fitted.obs["domain"] = fitted.obs["domain"].cat.rename_categories(NAMES)
    fitted.obs_names = [f"AAC{number}-1" for number in range(fitted.n_obs)]
    return fitted


@pytest.fixture
def sections(tmp_path):
    """Six files whose units have the same names, and their sample sheet."""
    whole = st.datasets.simulate(300, 3, n_sections=6, n_genes=60, pattern="blobs", batch_effect=0.1)
    for number, rows in enumerate(np.split(np.arange(1800), 6)):
        part = ad.AnnData(whole.X[rows], var=whole.var, obsm={"spatial": whole.obsm["spatial"][rows]})
        part.obs["truth"] = whole.obs["truth"].to_numpy()[rows]
        with others_may_warn():
            part.write_h5ad(tmp_path / f"0{number}.h5ad")
    sheet = {"donor": list("abcdef"), "file": [f"0{n}" for n in range(6)], "group": ["ill", "well"] * 3}
    pd.DataFrame(sheet | {"age": [31.5, 40, 52, 47, 38, 61]}).to_csv(tmp_path / "sheet.csv", index=False)
    return sorted(tmp_path.glob("0*.h5ad"))


@pytest.mark.parametrize("format", ["table", "loupe", "xenium", "qupath"])
def test_labels_come_back_as_they_went(named, tmp_path, format):
    path = tmp_path / ("labels.geojson" if format == "qupath" else "labels.csv")
    st.io.write_labels(named, path, format=format)
    assert list(named.obs[st.io.read_labels(named, path)]) == list(named.obs["domain"])
    if format == "qupath":
        first = json.loads(path.read_text())["features"][0]["properties"]
        assert (first["objectType"], first["classification"]["name"]) == ("annotation", "=1+1")
    else:
        cells = pd.read_csv(path)
        headers = {"loupe": ["Barcode", "domain"], "xenium": ["cell_id", "group", "color"]}
        assert list(cells) == headers.get(format, ["id", "domain", "confidence", "section", "x", "y"])
        assert set(cells.iloc[:, 1]) == {"'=1+1", *NAMES[1:]}
    with pytest.raises(FileExistsError):
        st.io.write_labels(named, path, format=format)


@given(
    encoding=strategy.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    delimiter=strategy.sampled_from(",;\t"),
    above=strategy.sampled_from(["", "My labels\n\n", "#Selection name: a, b\n"]),
    newline=strategy.sampled_from(["\n", "\r\n", "\r"]),
    header=strategy.booleans(),
)
def test_a_spreadsheets_file_reads_like_a_clean_one(tmp_path_factory, encoding, delimiter, above, newline, header):
    adata, path = ad.AnnData(obs=pd.DataFrame(index=list("wxyz"))), tmp_path_factory.mktemp("a") / "a.csv"
    cells = pd.DataFrame({"cell": ["z", "x ", "w", ""], "name": [NAMES[1], "007", "a,b", ""], "": ""})
    text = above + cells.to_csv(sep=delimiter, index=False, header=header, lineterminator="\n")
    path.write_text(text, encoding, newline=newline)
    st.io.read_labels(adata, path)
    assert list(adata.obs["drawn"].astype(object)) == ["a,b", "007", np.nan, NAMES[1]]


def test_doubtful_files_are_refused_and_change_nothing(named, tmp_path):
    path, before = tmp_path / "a.csv", keys(named)
    for text, message in (
        ("id,name\nAAC1-1,a\nTTT-1,b", r"1 of the 2 names .* such as \['TTT-1'\]"),
        ("id,name\n1E+15,a", r"\['1E\+15'\]. The data's look like \['AAC0-1'"),
        ("id,name\nAAC1-1,a\nAAC1-1,b", "different labels"),
        ("id,one,two\nAAC1-1,a,b", "with `column`"),
        ("", "not a table"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            st.io.read_labels(named, path)
    assert keys(named) == before
    path.write_text("id,name\nAAC1-1,a\nTTT-1,b")
    with pytest.warns(UserWarning, match="domain_old1"):
        st.io.read_labels(named, path, skip_unknown=True, key_added="domain")
    assert (named.obs["domain"].count(), "domain_probabilities" in named.obsm) == (1, False)


def test_of_nested_regions_the_inner_one_counts(adata, tmp_path):
    def write(*regions):
        features = [{"geometry": shape.__geo_interface__, "properties": own} for own, shape in regions]
        (tmp_path / "a.geojson").write_text(json.dumps(features))
        return tmp_path / "a.geojson"

    inner, outer = shapely.box(50, 50, 100, 100), shapely.box(0, 0, 200, 200)
    stroke = {"name": "stroke"}, shapely.LineString([(250, 0), (250, 300)])
    path = write(({"classification": {"names": ["in", "ner"]}}, inner), ({"name": "outer"}, outer), ({}, outer), stroke)
    labels, (x, y) = adata.obs[st.io.read_labels(adata, path)], adata.obsm["spatial"].T
    assert list(labels == "in: ner") == list((np.abs(x - 75) < 25) & (np.abs(y - 75) < 25))
    assert list(labels.isin(["in: ner", "outer"])) == list((x < 200) & (y < 200))
    assert ((labels == "stroke").sum() > 20, np.abs(x[labels == "stroke"] - 250).max() < 15) == (True, True)
    with pytest.raises(ValueError, match="image's pixels"):
        st.io.read_labels(adata, write(({"name": "far"}, shapely.box(-9, -9, -5, -5))))


def test_several_files_become_a_cohort(sections, tmp_path):
    cohort = st.io.read(sections, samples=tmp_path / "sheet.csv")
    assert cohort.obs_names.is_unique
    assert cohort.obs.iloc[300][["section", "unit_id", "donor", "group", "age"]].tolist() == [
        "01",
        "0",
        "b",
        "well",
        40,
    ]
    excel = pd.read_csv(tmp_path / "sheet.csv")  # It loses the zeros before the numbers.
    excel.to_csv(tmp_path / "excel.csv", sep=";", decimal=",", encoding="utf-8-sig", index=False)
    pd.testing.assert_frame_equal(st.io.read(sections, samples=tmp_path / "excel.csv").obs, cohort.obs)
    with pytest.raises(ValueError, match=r"no row for the sections \['05'\]"):
        st.io.read(sections, samples=excel[:5])
    with pytest.raises(ValueError, match="listed twice"):
        st.io.read(sections * 2)
    with pytest.raises(ValueError, match="neither a zarr store nor"):
        st.io.read(tmp_path)

    st.io.write_labels(cohort, tmp_path / "one.csv", format="loupe", key="truth", section="02", library_key="section")
    with pytest.raises(ValueError, match="several sections"):
        st.io.read_labels(cohort, tmp_path / "one.csv")
    st.io.read_labels(cohort, tmp_path / "one.csv", section="02")
    assert list(cohort.obs["drawn"].notna()) == list(cohort.obs["section"] == "02")


def test_an_atlas_is_fitted_on_some_sections_and_transferred_to_the_rest(stdyer, sections, capsys):
    assert stdyer("run", *sections[:2], "-o", "fit.h5ad", "--n-domains", 3, *QUICKLY) == 0
    assert capsys.readouterr().out.splitlines()[0] == "domain\tunits\tconfidence"
    for path in sections[2:]:
        assert (
            stdyer("transfer", path, "--reference", "fit.h5ad", "-o", f"d{path.name}", "--table", f"{path.stem}.csv")
            == 0
        )
    labels = pd.concat(pd.read_csv(f"{path.stem}.csv") for path in sections[2:])["domain"]
    assert ari(st.io.read(sections[2:]).obs["truth"], labels) > 0.75


def test_a_cohort_goes_from_files_to_tests(stdyer, sections, capsys):
    options = ["--samples", "sheet.csv", "--marker-table", "genes.csv", "--n-domains", 3, *QUICKLY]
    assert stdyer("run", *sections, "-o", "fit.zarr", *options) == 0
    assert list(pd.read_csv("genes.csv"))[:3] == ["domain", "gene", "score"]
    assert stdyer("cut", "fit.zarr", "--n-domains", 5, "-o", "cut.h5ad", "--table", "cut.csv") == 0
    assert pd.read_csv("cut.csv")["domain_5"].nunique() == 5
    capsys.readouterr()
    design = ["--condition", "group", "--sample-key", "donor", "--covariates", "age"]
    assert stdyer("compare", "cut.h5ad", *design, "--plot", "tests.png") == 0
    out, err = capsys.readouterr()
    assert out.startswith("domain,measure,contrast,effect,low,high,pvalue,padj\n0,share,well vs ill,")
    assert (err.count("Warning:"), "fit with --batch-key False" in err) == (1, True)
    assert "--sample-key nobody is not in" in stdyer(
        "compare", "cut.h5ad", "--condition", "group", "--sample-key", "nobody"
    )
    assert stdyer("report", "cut.h5ad", "-o", "cut.html", "--key", "domain_5") == 0
    assert (stdyer("--version"), capsys.readouterr().out) == (0, f"{st.__version__}\n")


def test_a_space_ranger_folder_runs_as_it_stands(stdyer, published, tmp_path):
    shutil.copytree(published / "muscle_Vis5A", tmp_path / "muscle" / "outs")
    assert stdyer("run", "muscle", "-o", "out.h5ad", "--table", "labels.csv", "--report", "report.html") == 0
    with others_may_warn():
        adata = ad.read_h5ad("out.h5ad")
    assert list(pd.read_csv("labels.csv", dtype=str)["domain"]) == list(adata.obs["domain"])
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()
    ax = st.pl.domains(adata)
    assert (len(ax.images), len(ax.patches), len(ax.collections)) == (1, adata.obs["domain"].nunique(), 0)
    assert ax.artists[0].txt_label.get_text() in ("500 µm", "1 mm")
