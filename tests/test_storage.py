import json
import zipfile
from dataclasses import fields, is_dataclass
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from helpers import QUICK, others_may_warn

import stdyer as st
from stdyer import _state
from stdyer._confidence import ConfidenceConfig
from stdyer._features import FeatureConfig
from stdyer._graph import GraphConfig
from stdyer._input import Source, read_tissue
from stdyer._networks import StDyerNetwork
from stdyer._pipeline import Pipeline
from stdyer._preparation import Constants
from stdyer._refine import RefineConfig
from stdyer._state._migrations import MIGRATIONS
from stdyer._state._schema import FORMAT, SCHEMA
from stdyer.train._runner import Runner

GOLDEN = Path(__file__).parent / "golden" / "format_1"


each_format = pytest.mark.parametrize(
    "released", [GOLDEN.with_name(f"format_{n}") for n in range(1, FORMAT + 1)], ids=lambda folder: folder.name
)


def golden(name, released=GOLDEN):
    with others_may_warn():
        return ad.read_h5ad(released / f"{name}.h5ad")


@pytest.mark.parametrize(
    ("name", "kind", "data"),
    [
        ("stdyer", "StDyer", "section"),
        ("srdgn", "SRDGN", "section"),
        ("paper", "StDyer", "section"),
        ("cohort", "StDyer", "cohort"),
    ],
)
@each_format
def test_released_models_predict_as_they_did(tmp_path, released, name, kind, data):
    with np.load(released / name / "expected.npz") as file:
        expected = dict(file)
    getattr(st.model, kind).load(released / name).save(tmp_path)
    assert _state.read_arrays(tmp_path)["stdyer_format"] == FORMAT
    for folder in (released / name, tmp_path):
        model = getattr(st.model, kind).load(folder, golden(data, released))
        assert (model.predict() == expected["probabilities"].argmax(axis=1)).mean() >= 0.99
        np.testing.assert_allclose(model.get_latent_representation(), expected["embedding"], atol=1e-3)
        np.testing.assert_allclose(model.get_confidence(), expected["confidence"], atol=0.02)
        # New tissue gets today's batch correction, and the paper's refinement magnifies any change.
        assert (model.predict(golden("query", released)) == expected["query_labels"]).mean() >= (
            0.9 if name == "paper" else 0.99
        )
    assert st.model.DomainModel.load_registry(released / name)["setup_args"]["spatial_key"] == "spatial"


@pytest.mark.parametrize(("name", "library_key"), [("section", None), ("cohort", "section")])
@each_format
def test_released_results_open_whole(released, name, library_key):
    adata = golden(name, released)
    domains = list(adata.obs["domain"].cat.categories)
    markers = {domain: set(adata.uns["svg_ig"]["names"][domain][:3]) for domain in domains}
    assert len(st.pl.svg(adata, n_genes=1)) == len(domains)
    assert len(st.pl.history(adata)) == 4
    st.pl.domains(adata, color="border_distance")
    if name == "section":
        st.pl.n_domains(adata)
    again = st.tl.transfer_domains(adata, adata, library_key=library_key, key_added="again", copy=True)
    assert (again.obs["again"] == adata.obs["domain"]).mean() >= 0.99
    assert list(again.uns["again_colors"]) == list(adata.uns["domain_colors"])
    st.tl.svg_ig(adata)
    assert all(markers[domain] <= set(adata.uns["svg_ig"]["names"][domain][:6]) for domain in domains)


def test_every_format_has_a_migration_and_every_field_an_entry(fitted):
    def paths(kind, name):
        if not is_dataclass(kind) or SCHEMA.get(name) == "json":
            return {name}
        return {path for field in fields(kind) for path in paths(field.type, f"{name}.{field.name}".lstrip("."))}

    assert list(MIGRATIONS) == list(range(1, FORMAT))
    assert paths(Pipeline, "") - set(SCHEMA) == {"network", "evidence"}
    assert fitted.uns["domain"]["model"]["stdyer_version"] == st.__version__


def test_a_model_predicts_with_its_own_constants_and_not_todays(adata):
    constants = Constants(
        graph=GraphConfig(sizes=(2, 7), gap=1.2),
        features=FeatureConfig(max_z_score=1.5),
        refinement=RefineConfig(n_voters=2, full_vote_neighbors=2),
        confidence=ConfidenceConfig(temperature=20, reach=0.5),
    )
    tissue, runner = read_tissue(adata, Source()), Runner("cpu")
    network = StDyerNetwork(st.model.StDyerSettings(**QUICK))
    pipeline, _, expected = Pipeline.fit(tissue, 4, network, runner, np.random.default_rng(0), constants=constants)
    loaded = _state.decode(_state.encode(pipeline), runner.device)
    found = loaded.predict(*loaded.transform(tissue))
    np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-5)
    np.testing.assert_allclose(found.confidence, expected.confidence, atol=1e-5)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_results_survive_files(fitted, tmp_path, suffix):
    fitted.rename_categories("domain", ["L2/3", "a b", "$x$", "Ü"])
    st.tl.svg_ig(fitted, max_units=10)
    with others_may_warn():
        getattr(fitted, f"write_{suffix}")(tmp_path / f"a.{suffix}")
        back = getattr(ad, f"read_{suffix}")(tmp_path / f"a.{suffix}")
    assert list(back.uns["svg_ig"]["names"]["L2/3"]) == list(fitted.uns["svg_ig"]["names"]["L2/3"])
    st.tl.svg_ig(back, max_units=10)
    np.testing.assert_array_equal(back.varm["svg_ig"], fitted.varm["svg_ig"])
    st.tl.transfer_domains(back, back, key_added="again")
    assert list(back.obs["again"]) == list(fitted.obs["domain"])
    assert len(st.pl.history(back)) == 4


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("truncated", "damaged"),
        ("text", "damaged"),
        ("pickle", "damaged"),
        ("foreign", "not a stdyer model"),
        ("newer", "Upgrade"),
        ("incomplete", "incomplete"),
        ("nan", "module.key.weight holds NaN"),
        ("shape", "confidence.means should be float domains factors"),
        ("weights", "module.key.weight is missing, or does not have the shape"),
        ("huge network", "does not have the shape"),
        ("inflating", "would inflate"),
        ("other method", "StDyer.load"),
    ],
)
def test_bad_model_files_are_refused(fitted, tmp_path, fault, message):
    arrays, path = dict(fitted.uns["domain"]["model"]), tmp_path / "model.npz"
    arrays |= {"newer": {"stdyer_format": 99}, "pickle": {"outputs": np.array([_Trap(tmp_path / "ran")])}}.get(
        fault, {}
    )
    if fault == "incomplete":
        del arrays["module.query.weight"]
    elif fault == "nan":
        arrays["module.key.weight"] = arrays["module.key.weight"] * np.nan
    elif fault in ("shape", "weights"):
        name = "confidence.means" if fault == "shape" else "module.key.weight"
        arrays[name] = arrays[name][:, 1:]
    elif fault == "huge network":
        arrays["settings"] = json.dumps(json.loads(arrays["settings"]) | {"n_hidden": 10**11})
    elif fault == "inflating":
        arrays["history.loss"] = np.zeros(20_000_000)
    np.savez_compressed(path, **arrays)
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:5000])
    elif fault == "text":
        path.write_text("hello")
    elif fault == "foreign":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data.pkl", "x")
    with pytest.raises(ValueError, match=message):
        (st.model.SRDGN if fault == "other method" else st.model.StDyer).load(tmp_path)
    assert not (tmp_path / "ran").exists()
