"""The pipeline as a scvi-tools model."""

import inspect
import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeAlias

import anndata as ad
import numpy as np
import pandas as pd
import rich.pretty
from anndata import AnnData
from lightning.pytorch import Trainer
from scvi.data import AnnDataManager
from scvi.model.base import BaseModelClass

from stdyer import _state
from stdyer._docs import shared
from stdyer._input import Source, SpatialKey, Tissue, read_tissue, spread
from stdyer._log import silenced
from stdyer._networks import network_type
from stdyer._pipeline import Pipeline, check_task
from stdyer._prediction import Prediction
from stdyer._results import likeliest, read_guide
from stdyer._settings import Settings
from stdyer._utils import Array, Seed, check_count
from stdyer.module import DomainModule
from stdyer.train import Plan
from stdyer.train._runner import Runner

from ._registry import fields_of, registered_source, registered_tissue, registry_of, registry_to_json

Folder: TypeAlias = str | os.PathLike[str]
Indices: TypeAlias = Sequence[int] | Array | None

_ANNDATA_FILE = "adata.h5ad"
# The arguments of scvi-tools' `train` that need a validation set, and the values under which they do not.
_WITHOUT_VALIDATION = {"early_stopping": (False,), "train_size": (None, 1), "validation_size": (None, 0)}


class DomainModel(BaseModelClass):
    """The interface of :class:`StDyer` and :class:`SRDGN`.

    A subclass may set `_module_cls`, `_training_plan_cls` and `settings_type` to subclasses of its parent's.

    Every getter takes `adata`, which is the registered data by default, and `indices`, which picks units of it. Other
    data must keep its inputs under the same keys. Picked units keep their neighbours. Units off the tissue have the
    domain -1, and zeros or NaN otherwise.

    Parameters
    ----------
    adata
        Data that was registered with :meth:`setup_anndata`.
    n_domains
        The number of domains. By default it is chosen in training, and can then be read from `n_domains`.
    rng
        A seed or a generator.
    preset
        "paper" starts from the settings of the method's paper.
    settings
        Settings to start from instead.
    options
        Any of the method's settings.
    """

    method: ClassVar[str]
    settings_type: ClassVar[type[Settings]]
    _module_cls: ClassVar[type[DomainModule]]
    _training_plan_cls: ClassVar[type[Plan]]

    def __init__(
        self,
        adata: AnnData | None,
        n_domains: int | None = None,
        *,
        rng: Seed = 0,
        preset: Literal["paper"] | None = None,
        settings: Settings | None = None,
        **options: Any,
    ) -> None:
        self.settings = self.settings_type.create(preset=preset, settings=settings, **options)
        super().__init__(adata, registry={"field_registries": {}})
        self._per_instance_manager_store.setdefault(self.id, {})
        self.init_params_: dict[str, Any] = {"non_kwargs": {}, "kwargs": {}}
        self.trainer: Trainer | None = None
        self._n_domains, self._rng = n_domains, rng
        self._pipeline: Pipeline | None = None
        self._predicted: tuple[AnnDataManager, Tissue, Prediction] | None = None
        if adata is not None:
            check_task(self._tissue(None), n_domains, self.settings)

    @classmethod
    @shared
    def setup_anndata(
        cls,
        adata: AnnData,
        *,
        labels_key: str | None = None,
        layer: str | None = None,
        use_rep: str | None = None,
        spatial_key: SpatialKey = "spatial",
        library_key: str | Literal[False] | None = None,
        batch_key: str | Literal[False] | None = None,
        connectivity_key: str | None = None,
        stack: bool = False,
        **kwargs: Any,
    ) -> None:
        """Check `adata`, and register where its inputs are.

        Parameters
        ----------
        adata
            The data to fit.
        labels_key
            A column of `obs` with your own labels for some units, as in :func:`stdyer.tl.spatial_domains`.
        {layer}
        {use_rep}
        {spatial_key}
        {library_key}
        {batch_key}
        {graph_keys}
        kwargs
            For scvi-tools' registration.
        """
        arguments = cls._get_setup_method_args(**locals())
        tissue = read_tissue(
            adata, Source(layer, use_rep, spatial_key, library_key, batch_key, connectivity_key, stack)
        )
        if labels_key is not None:
            read_guide(adata, labels_key, tissue.rows)
        manager = AnnDataManager(fields=fields_of(tissue.source, adata, labels_key), setup_method_args=arguments)
        with silenced("scvi"):
            manager.register_fields(adata, **kwargs)
        cls.register_manager(manager)

    @shared
    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int | None = None,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        num_nodes: int = 1,
        strategy: Literal["ddp", "ddp_spawn", "ddp_fork"] | None = None,
        progress: bool | None = None,
        plan_kwargs: dict[str, Any] | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        """Fit from the start, and label the data. A fit that fails leaves the earlier one in place.

        Parameters
        ----------
        max_epochs
            Rounds of training in all. stDyer's stages share them in the proportions of `rounds`.
        batch_size
            Replaces that of the settings.
        {accelerator}
        {devices}
        plan_kwargs
            For the training plan, such as `lr`, `weight_decay` or `optimizer`.
        trainer_kwargs
            For the trainer, such as `callbacks` or `logger`. Each round logs `train_loss` and its terms. With
            `start="mixture"`, stDyer runs one trainer before the start and one after it.
        """
        for name, allowed in _WITHOUT_VALIDATION.items():
            if trainer_kwargs.pop(name, allowed[0]) not in allowed:
                raise ValueError(f"`{name}` needs a validation set, and stdyer holds none out. Leave it out.")
        settings = self.settings if batch_size is None else replace(self.settings, batch_size=batch_size)
        if max_epochs is not None:
            check_count("max_epochs", max_epochs, 1)
            settings = settings.with_epochs(max_epochs)
        runner = Runner(accelerator, devices, num_nodes, strategy, progress, dict(plan_kwargs or {}), trainer_kwargs)
        network = network_type(self.method)(settings, self._module_cls, self._training_plan_cls)
        tissue, labels_key = self._tissue(None), self._manager().registry["setup_args"].get("labels_key")
        guide = None if labels_key is None else read_guide(self.adata, labels_key, tissue.rows)
        rng = np.random.default_rng(self._rng)
        pipeline, prepared, prediction = Pipeline.fit(tissue, self._n_domains, network, runner, rng, guide)
        self._adopt(pipeline)
        tissue = prepared.features.tissue
        self.train_indices_ = np.flatnonzero(np.isin(tissue.units(np.arange(tissue.n_rows)), prepared.units))
        self.trainer, self._predicted = runner.trainer, (self.adata_manager, tissue, prediction.of_rows(tissue, guide))

    @property
    def pipeline(self) -> Pipeline:
        """The fitted stages."""
        self._check_if_trained(warn=False)
        return self._pipeline  # type: ignore[return-value]

    @property
    def module(self) -> DomainModule:
        """The network. Its size follows from the features, so it exists only after training."""
        if self._pipeline is None:
            raise AttributeError("The module is built in training. Call `train` first.")
        return self._pipeline.network.module

    @property
    def n_domains(self) -> int | None:
        """The number of domains."""
        return self._n_domains if self._pipeline is None else len(self._pipeline.outputs)

    @property
    def domain_names(self) -> list[str]:
        """The name of each domain that :meth:`predict` numbers: the user's own, after a guided fit."""
        return self.pipeline.names.tolist()

    @property
    def n_domains_evidence(self) -> pd.DataFrame | None:
        """The score of each candidate, if the number of domains was chosen."""
        return None if self._pipeline is None else self._pipeline.evidence

    @property
    def summary_string(self) -> str:
        """What printing the model shows."""
        return f"{type(self).__name__} model with {self.settings}{super().summary_string}"

    def predict(self, adata: AnnData | None = None, indices: Indices = None, *, soft: bool = False) -> Array:
        """The domain of each unit, as a position in `domain_names`; or, if `soft`, the probability of each."""
        probabilities = self._predict(adata, indices, "probabilities")
        return probabilities if soft else likeliest(probabilities, -1)

    def get_confidence(self, adata: AnnData | None = None, indices: Indices = None) -> Array:
        """How far to trust each unit's label, from 0 to 1."""
        return self._predict(adata, indices, "confidence")

    def get_latent_representation(self, adata: AnnData | None = None, indices: Indices = None) -> Array:
        """The embedding of each unit."""
        return self._predict(adata, indices, "embedding")

    def get_elbo(
        self, adata: AnnData | None = None, indices: Indices = None, *, return_mean: bool = True
    ) -> float | Array:
        """The evidence lower bound of the network's input, as a mean or for each unit. Higher is better.

        SR-DGN has no prior, so its bound is the Gaussian log-likelihood of its reconstruction.
        """
        graph, features = self.pipeline.transform(self._tissue(adata))
        units = features.tissue.units(self._rows(adata, indices))
        bounds = np.where(units >= 0, self.pipeline.elbo(graph, features, units.clip(0)), np.nan)
        return float(np.nanmean(bounds)) if return_mean else bounds

    def get_normalized_expression(
        self,
        adata: AnnData | None = None,
        indices: Indices = None,
        *,
        gene_list: Sequence[str] | None = None,
        return_numpy: bool = False,
    ) -> pd.DataFrame | Array:
        """Denoised expression of the model's genes, or of those in `gene_list`; units by genes.

        It is on the scale of `log1p` after normalising to the median count, or on that of the input if that was scaled.
        """
        (graph, features), rows = self.pipeline.transform(self._tissue(adata)), self._rows(adata, indices)
        units = features.tissue.units(rows)
        values = self.pipeline.denoise(graph, features, units.clip(0), gene_list)
        values.iloc[units < 0] = np.nan
        values.index = (self.adata if adata is None else adata).obs_names[rows]
        return values.to_numpy() if return_numpy else values

    def save(
        self,
        dir_path: Folder,
        prefix: str | None = None,
        overwrite: bool = False,
        save_anndata: bool = False,
        **anndata_write_kwargs: Any,
    ) -> None:
        """Write the model to a folder as plain arrays, and with `save_anndata` the registered data beside it."""
        common = inspect.signature(DomainModel).parameters
        own = {name: value for name, value in self.init_params_["non_kwargs"].items() if name not in common}
        extras = {"registry": registry_to_json(self.registry_), "init": json.dumps(own), "has_anndata": save_anndata}
        arrays = _state.encode(self.pipeline) | {f"scvi.{name}": value for name, value in extras.items()}
        with ExitStack() as stack:
            if save_anndata:
                path = stack.enter_context(_state.replacing(_anndata_path(dir_path, prefix), overwrite))
                options = {"convert_strings_to_categoricals": False} | anndata_write_kwargs
                ad.io.write_h5ad(path, self._manager().adata, **options)
            _state.write_arrays(arrays, dir_path, prefix, overwrite)

    @classmethod
    def load(
        cls,
        dir_path: Folder,
        adata: AnnData | None = None,
        accelerator: str = "auto",
        device: int | str = "auto",
        prefix: str | None = None,
    ) -> Self:
        """Read a saved model. No code from the file is run. `adata`, or else the saved data, is registered."""
        arrays = _state.current(_state.read_arrays(dir_path, prefix))
        kind = next(kind for kind in DomainModel.__subclasses__() if kind.method == str(arrays["method"]))
        if cls is not DomainModel and not issubclass(cls, kind):
            raise ValueError(f"This is a {kind.__name__} model. Load it with `stdyer.model.{kind.__name__}.load`.")
        kind = kind if cls is DomainModel else cls
        runner = Runner(accelerator, [device] if isinstance(device, int) and accelerator != "cpu" else 1)
        pipeline = _state.decode(arrays, runner.device, kind.settings_type, kind._module_cls)
        registry = json.loads(str(arrays.get("scvi.registry", "null"))) or registry_of(pipeline, kind.__name__)
        if adata is None and arrays.get("scvi.has_anndata") and _anndata_path(dir_path, prefix).exists():
            adata = ad.read_h5ad(_anndata_path(dir_path, prefix))
        if adata is not None:
            adata = adata.copy() if adata.is_view else adata
            # New data need not have the labels that the model was guided by.
            unlabelled = {} if registry["setup_args"].get("labels_key") in adata.obs else {"labels_key": None}
            kind.setup_anndata(adata, **registry["setup_args"] | unlabelled)

        # The data need not be enough for a fit, so the number is set afterwards.
        model = kind(adata, n_domains=None, **json.loads(str(arrays.get("scvi.init", "{}"))))
        model.settings, model._n_domains = (
            pipeline.settings,
            len(pipeline.outputs) if pipeline.evidence is None else None,
        )
        if adata is None:
            model.registry_ = registry
            model.summary_stats = AnnDataManager._get_summary_stats_from_registry(registry)
        model._adopt(pipeline)
        return model

    @staticmethod
    def load_registry(dir_path: Folder, prefix: str | None = None) -> dict[str, Any]:
        """The registry of a saved model."""
        arrays = _state.read_arrays(dir_path, prefix)
        if "scvi.registry" in arrays:
            return json.loads(str(arrays["scvi.registry"]))
        return DomainModel.load(dir_path, prefix=prefix).registry

    @staticmethod
    def view_setup_args(dir_path: Folder, prefix: str | None = None) -> None:
        """Print the arguments with which a saved model's data was registered."""
        AnnDataManager.view_setup_method_args(DomainModel.load_registry(dir_path, prefix))

    def view_registry(self, hide_state_registries: bool = False) -> None:
        """Print what was registered."""
        if self.adata is not None:
            self.view_anndata_setup(hide_state_registries=hide_state_registries)
        else:
            self.view_setup_method_args()
            rich.print(self._view_summary_stats(self.summary_stats))

    def update_setup_method_args(self, setup_method_args: dict[str, Any]) -> None:
        """Not available: the registered fields would not follow."""
        raise NotImplementedError("Call `setup_anndata` with the new arguments, and create a new model.")

    @classmethod
    def convert_legacy_save(cls, *_: Any, **__: Any) -> None:
        """Not needed."""
        raise NotImplementedError("`load` reads the models of every stdyer release, so none needs converting.")

    def _adopt(self, pipeline: Pipeline) -> None:
        history = pipeline.network.history
        by_epoch = history.groupby((history["round"] - 1).astype(int).rename("epoch"))["loss"].mean()
        self.history_ = {name: history[[name]] for name in history} | {"train_loss": by_epoch.to_frame("train_loss")}
        self._pipeline, self.is_trained_ = pipeline, True

    def _manager(self) -> AnnDataManager:
        if self.adata_manager is None:
            raise ValueError("This model was loaded without data. Pass `adata`.")
        return self.adata_manager

    def _tissue(self, adata: AnnData | None) -> Tissue:
        if adata is None or adata is self.adata:
            return registered_tissue(self._manager())
        # Other data is read where it lies: registering would write to it, and keep it alive in scvi-tools' stores.
        return read_tissue(adata, self.pipeline.source if self.adata is None else registered_source(self._manager()))

    def _rows(self, adata: AnnData | None, indices: Indices) -> Array:
        rows = np.arange((self._manager().adata if adata is None else adata).n_obs)
        return rows if indices is None else np.atleast_1d(rows[np.asarray(indices) if np.size(indices) else []])

    def _predict(self, adata: AnnData | None, indices: Indices, name: str) -> Array:
        """One of the prediction's arrays, in the chosen rows."""
        predicted = self._predicted
        if adata is not None or predicted is None or predicted[0] is not self.adata_manager:
            graph, features = self.pipeline.transform(self._tissue(adata))
            predicted = (
                self.adata_manager,
                features.tissue,
                self.pipeline.predict(graph, features).of_rows(features.tissue),
            )
            self._predicted = predicted if adata is None else self._predicted
        _, tissue, prediction = predicted
        return spread(getattr(prediction, name), tissue.rows, tissue.n_rows, 0)[self._rows(adata, indices)]


def _anndata_path(folder: Folder, prefix: str | None) -> Path:
    return Path(folder) / f"{prefix or ''}{_ANNDATA_FILE}"
