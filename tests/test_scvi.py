"""What users of scvi-tools type."""

from dataclasses import dataclass

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, ari, others_may_warn
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from scipy.stats import norm

import stdyer as st

both = pytest.mark.parametrize("kind", [st.model.StDyer, st.model.SRDGN])


@pytest.fixture
def cohort():
    return st.datasets.simulate(300, 3, n_sections=2, n_genes=40)


def new(kind, adata, **options):
    kind.setup_anndata(adata, library_key="section")
    return kind(adata, 3, **QUICK | options)


def trained(kind, adata, **options):
    model = new(kind, adata, **options)
    model.train()
    return model


class Spy(Callback):
    def __init__(self):
        self.sizes, self.rates, self.n_epochs = set(), [], 0

    def on_train_batch_start(self, trainer, plan, batch, _):
        self.sizes.add(len(batch["x"]))
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_epoch_end(self, *_):
        self.n_epochs += 1


@pytest.mark.parametrize(
    ("kind", "start"), [(st.model.StDyer, "consensus"), (st.model.StDyer, "mixture"), (st.model.SRDGN, "consensus")]
)
def test_train_takes_the_usual_arguments(cohort, tmp_path, kind, start):
    model, spy, logger = new(kind, cohort, start=start), Spy(), CSVLogger(tmp_path)
    callbacks = [spy]
    model.train(max_epochs=7, batch_size=50, plan_kwargs={"lr": 0.003}, callbacks=callbacks, logger=logger)
    assert (spy.n_epochs, spy.sizes, max(spy.rates), callbacks) == (7, {50}, pytest.approx(0.003), [spy])
    assert model.trainer.logger is logger
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    assert list(logged["step"]) == list(range(7))
    np.testing.assert_allclose(logged["train_loss"], model.history["train_loss"]["train_loss"], rtol=1e-4)
    assert len(model.train_indices) == 600


@pytest.mark.parametrize("start", ["consensus", "mixture"])
def test_training_that_ends_early_still_gives_the_domains(cohort, start):
    model = new(st.model.StDyer, cohort, start=start, steps_per_round=30)
    model.train(max_epochs=1)
    assert ari(cohort.obs["truth"], model.predict()) > 0.7
    model.train(max_epochs=50, callbacks=[EarlyStopping("train_loss", stopping_threshold=1e9)])
    assert len(model.history["train_loss"]) <= 2
    assert ari(cohort.obs["truth"], model.predict()) > 0.7


@both
def test_getters_take_indices(cohort, kind):
    model, picked = trained(kind, cohort), [401, 3, 3, 599]
    getters = [model.predict, model.get_confidence, model.get_latent_representation, model.get_normalized_expression]
    for getter in [*getters, lambda *data, **options: model.get_elbo(*data, **options, return_mean=False)]:
        whole = np.asarray(getter())
        np.testing.assert_allclose(getter(indices=picked), whole[picked], rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(getter(cohort.copy(), np.arange(600) > 9), whole[10:], rtol=1e-3, atol=1e-3)
    assert list(model.get_normalized_expression(indices=picked).index) == list(cohort.obs_names[picked])


@torch.no_grad()
def test_the_elbo_is_that_of_its_definition():
    module = st.module.StDyerModule(5, 3, n_latent=2)
    x, mask, noise = torch.randn(8, 4, 5), torch.ones(8, 4, dtype=bool), torch.randn(8, 2)
    posterior = module.inference(x, mask, noise)
    px, qz, qy = module.generative(posterior["z"])["px"], posterior["qz"], posterior["log_qy"].exp().numpy()
    likelihood = norm.logpdf(x[:, :1], px.loc, px.scale).sum(axis=2)
    kl_z = (0.5 * (qz.scale**2 + qz.loc**2 - 1) - qz.scale.log()).sum(dim=2).numpy()  # The prior starts as N(0, 1).
    np.testing.assert_allclose(module.elbo(x, mask, noise), (qy * (likelihood - kl_z - np.log(3 * qy))).sum(1), 1e-4)


@both
def test_saved_data_comes_back_registered(cohort, tmp_path, kind, capsys):
    cohort.obs["note"] = "text"
    model = trained(kind, cohort)
    model.save(tmp_path, prefix="a_", save_anndata=True)
    assert not isinstance(cohort.obs["note"].dtype, pd.CategoricalDtype)
    loaded = kind.load(tmp_path, prefix="a_")
    np.testing.assert_array_equal(loaded.predict(), model.predict())
    assert loaded.summary_stats == model.summary_stats
    assert (loaded.get_from_registry(loaded.adata, "X") != cohort.X).nnz == 0
    assert list(loaded.get_state_registry("section").categorical_mapping) == ["S0", "S1"]
    loaded.train(max_epochs=2)

    # Data that an earlier save left in the folder is not this model's.
    model.save(tmp_path, prefix="a_", overwrite=True)
    bare = kind.load(tmp_path, prefix="a_")
    assert bare.adata is None
    assert bare.summary_stats == model.summary_stats
    assert list(bare.get_var_names()) == list(cohort.var_names)
    for view in (bare.view_registry, loaded.view_registry, lambda: kind.view_setup_args(tmp_path, "a_")):
        view()
        assert "'library_key': 'section'" in capsys.readouterr().out
    with pytest.raises(ValueError, match="without data"):
        bare.predict()
    bare.adata = cohort[300:].copy()
    np.testing.assert_array_equal(bare.predict(), model.predict()[300:])


def test_backed_data_is_saved_and_stays_where_it_was(cohort, tmp_path):
    with others_may_warn():
        cohort.write_h5ad(tmp_path / "a.h5ad")
    backed = ad.read_h5ad(tmp_path / "a.h5ad", "r")
    trained(st.model.StDyer, backed).save(tmp_path / "model", save_anndata=True)
    assert backed.filename == tmp_path / "a.h5ad"
    assert (st.model.StDyer.load(tmp_path / "model").adata.X != cohort.X).nnz == 0
    backed.file.close()


def test_training_reads_what_was_registered(cohort):
    expected = trained(st.model.StDyer, cohort.copy()).predict()
    counts, cohort.layers["counts"] = cohort.X, cohort.X[::-1]
    st.model.StDyer.setup_anndata(cohort, layer="counts", library_key="section")
    model = st.model.StDyer(cohort, 3, **QUICK)
    cohort.layers["counts"], cohort.X, cohort.obs["section"] = counts, counts * 0, "changed"
    model.train()
    np.testing.assert_array_equal(model.predict(), expected)


@dataclass(frozen=True, kw_only=True)
class GainSettings(st.model.StDyerSettings):
    gain: float = 1.0


class GainModule(st.module.StDyerModule):
    @classmethod
    def from_settings(cls, n_input, n_domains, settings, n_nearest):
        module = super().from_settings(n_input, n_domains, settings, n_nearest)
        module.gain = torch.nn.Parameter(torch.full((n_input,), settings.gain))
        return module

    def pool(self, x, mask):
        return super().pool(x * self.gain, mask)


class PenalisedPlan(st.train.StDyerPlan):
    terms = (*st.train.StDyerPlan.terms, "penalty")

    def loss_terms(self, batch):
        terms, penalty = super().loss_terms(batch), self.module.gain.abs().mean()
        return terms | {"penalty": penalty, "loss": terms["loss"] + penalty}


class GainModel(st.model.StDyer):
    settings_type, _module_cls, _training_plan_cls = GainSettings, GainModule, PenalisedPlan

    def __init__(self, adata, n_domains=None, title="", **options):
        super().__init__(adata, n_domains, **options)
        self.title = title
        self.init_params_ = self._get_init_params(locals())


def test_a_subclass_saves_and_loads(cohort, tmp_path):
    model = trained(GainModel, cohort, gain=2.0, title="mine")
    assert model.history["penalty"]["penalty"].iloc[0] == pytest.approx(2, abs=0.05)
    model.save(tmp_path)
    loaded = GainModel.load(tmp_path, cohort)
    assert (type(loaded), loaded.title, loaded.settings.gain) == (GainModel, "mine", 2.0)
    np.testing.assert_allclose(loaded.predict(soft=True), model.predict(soft=True), atol=1e-5)
    with pytest.raises(ValueError, match=r"GainModule.*class that saved it"):
        st.model.StDyer.load(tmp_path)


@both
def test_settings_can_be_one_object(cohort, kind):
    settings = kind.settings_type(n_latent=5, n_hidden=12, **QUICK)
    model = trained(kind, cohort, settings=settings, n_hidden=9)
    assert (model.get_latent_representation().shape[1], model.settings.n_hidden) == (5, 9)
    st.tl.spatial_domains(cohort, 3, method=kind.method, library_key="section", settings=settings)
    assert cohort.obsm["X_domain"].shape[1] == 5
    with pytest.raises(TypeError, match="settings"):
        kind(cohort, settings=st.model.Settings())


@both
def test_what_cannot_apply_says_so(cohort, kind):
    model = new(kind, cohort)
    with pytest.raises(AttributeError, match="Call `train`"):
        model.to_device("cpu")
    for options in ({"early_stopping": True}, {"train_size": 0.9}, {"plan_kwargs": {"reduce_lr_on_plateau": True}}):
        with pytest.raises(ValueError, match="validation set"):
            model.train(**options)
    for method in (model.differential_abundance, model.convert_legacy_save, model.update_setup_method_args):
        with pytest.raises(NotImplementedError):
            method({})


def test_a_failed_fit_leaves_the_earlier_one(cohort):
    model = trained(st.model.StDyer, cohort)
    expected = model.predict(cohort.copy(), soft=True)
    with pytest.raises(FloatingPointError):
        model.train(plan_kwargs={"lr": 1e30})
    np.testing.assert_array_equal(model.predict(cohort.copy(), soft=True), expected)
