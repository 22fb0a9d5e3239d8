"""What both models share: registration, training, prediction and storage."""

import json
import os
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scvi.data import AnnDataManager
from scvi.data.fields import CategoricalObsField, LayerField, ObsmField
from scvi.model.base import BaseModelClass
from torch import Tensor

from stdyer._cluster import ConfidenceModel, choose_n_domains, fill_empty_domains, refine
from stdyer._colors import domain_colors
from stdyer._features import Inputs
from stdyer._input import Source, Tissue, read_tissue
from stdyer._log import logger, silenced
from stdyer._prepare import Preparation, Prepared, TrainingSet, apply_preparation, prepare_training
from stdyer._settings import Settings
from stdyer._train import Hardware, Schedule, encode_units
from stdyer._utils import Array, Seed, check_count, check_memory
from stdyer.module import DomainModule

from . import _store

MAX_DOMAINS = 200
_MIN_UNITS = 10


@dataclass(frozen=True)
class Prediction:
    """The results for every unit. A unit's label is its likeliest domain."""

    probabilities: Array
    confidence: Array
    embedding: Array


@dataclass(frozen=True)
class Fit:
    """All that was learnt, apart from the network. `order` lists its outputs from the largest domain down."""

    preparation: Preparation
    confidence: ConfidenceModel
    order: Array
    colors: Array


@dataclass(frozen=True)
class Trained:
    """What a method's training yields: the mixtures' `votes` on the training units, and the losses."""

    votes: Array
    history: pd.DataFrame


class DomainModel(BaseModelClass):
    """The interface of :class:`StDyer` and :class:`SRDGN`.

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
    options
        Any of the method's settings.
    """

    method: ClassVar[str]
    settings_type: ClassVar[type[Settings]]
    module: DomainModule

    def __init__(
        self,
        adata: AnnData | Tissue | None,
        n_domains: int | None = None,
        *,
        rng: Seed = 0,
        preset: Literal["paper"] | None = None,
        **options: Any,
    ) -> None:
        self.settings = self.settings_type.create(preset, options)
        self._tissue: Tissue | None
        if isinstance(adata, Tissue) or adata is None:
            # Registering would write to the user's object, and keep it alive in scvi-tools' stores.
            super().__init__(registry={"field_registries": {}, "setup_args": {}})
            self._tissue = adata
        else:
            super().__init__(adata)
            self._tissue = read_tissue(adata, Source(**self.registry_["setup_args"]))
        self.n_domains = self._n_domains_given = n_domains
        self.source = Source() if self._tissue is None else self._tissue.source
        self.n_domains_evidence: pd.DataFrame | None = None
        self._rng = rng
        self._prediction: Prediction | None = None
        self._model_summary_string = f"{type(self).__name__} model with {self.settings}"
        if self.source.connectivity_key and (options.get("n_neighbors") or options.get("radius")):
            raise ValueError("`n_neighbors` and `radius` build a graph, but `connectivity_key` names one. Pass either.")
        if self._tissue is not None:
            self._check_size(self._tissue)

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        *,
        layer: str | None = None,
        use_rep: str | None = None,
        spatial_key: str = "spatial",
        library_key: str | Literal[False] | None = None,
        batch_key: str | Literal[False] | None = None,
        connectivity_key: str | None = None,
        stack: bool = False,
    ) -> None:
        """Check `adata`, and register where its inputs are. See :func:`stdyer.tl.spatial_domains` for the options."""
        registry = cls._get_setup_method_args(**locals())
        read_tissue(adata, Source(**registry["setup_args"]))
        fields = [ObsmField("spatial", spatial_key, correct_data_format=False)]
        if use_rep is None:
            fields.append(LayerField("X", layer, is_count_data=False, correct_data_format=False))
        else:
            fields.append(ObsmField("representation", use_rep, correct_data_format=False))
        groups = {"section": library_key, "section_batch": batch_key}
        fields += [CategoricalObsField(name, key) for name, key in groups.items() if key]
        manager = AnnDataManager(fields=fields, setup_method_args=registry)
        with silenced("scvi"):
            manager.register_fields(adata)
        cls.register_manager(manager)

    @abstractmethod
    def _new_module(self, n_input: int, n_domains: int) -> DomainModule:
        """An untrained network."""

    @abstractmethod
    def _train_module(
        self, data: TrainingSet, prepared: Prepared, hardware: Hardware, progress: bool | None, rng: np.random.Generator
    ) -> Trained:
        """Train `self.module`."""

    def train(
        self,
        *,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        num_nodes: int = 1,
        strategy: Literal["ddp", "ddp_spawn", "ddp_fork"] | None = None,
        progress: bool | None = None,
    ) -> None:
        """Fit from the start, and label the data. See :func:`stdyer.tl.spatial_domains` for the options."""
        tissue = self._own_tissue()
        hardware = Hardware(accelerator, devices, num_nodes, strategy)
        hardware.trainer()  # Refuses devices that do not exist before any work is done.
        self.is_trained_ = False
        rng = np.random.default_rng(self._rng)
        prepared, data = prepare_training(tissue, self.settings, rng)
        preparation = prepared.preparation
        if len(data.units) < max(_MIN_UNITS, self._n_domains_given or 0):
            raise ValueError(
                f"Only {len(data.units)} units can be trained on, which is too few. Check that the units have counts, "
                "and lower `n_domains` or raise `max_training_units`."
            )
        logger.info(
            f"{tissue.matrix.origin} read as {preparation.genes.kind}; using {len(preparation.genes.names)} features "
            f"and up to {preparation.n_neighbors} neighbours"
        )
        self.n_domains, self.n_domains_evidence = choose_n_domains(self._n_domains_given, data.profiles, rng)
        self._create_module(data.inputs.width, self.n_domains, rng)
        trained = self._train_module(data, prepared, hardware, progress, rng)

        probabilities, embedding = self._label(prepared, data.inputs)
        labels = probabilities.argmax(axis=1)
        order = np.argsort(-np.bincount(labels, minlength=probabilities.shape[1]), kind="stable")
        probabilities, labels = probabilities.take(order, axis=1), np.argsort(order)[labels]
        confidence = ConfidenceModel.fit(
            prepared.profiles(data.units), trained.votes.take(order, axis=1), labels[data.units]
        )
        del data
        self._fit = Fit(preparation, confidence, order, np.array(domain_colors(tissue.layout, labels, len(order))))
        self._prediction = self._judge(prepared, probabilities, embedding)
        self.history_ = {name: trained.history[[name]] for name in trained.history}
        self.is_trained_ = True

    def predict(self, adata: AnnData | None = None, *, soft: bool = False) -> Array:
        """The domain of each unit, numbered from the largest; or, if `soft`, units by domains of probabilities.

        `adata` is the fitted data by default. Other data must keep its inputs under the same keys.
        """
        probabilities = self._predict(adata).probabilities
        return probabilities.copy() if soft else probabilities.argmax(axis=1)

    def get_confidence(self, adata: AnnData | None = None) -> Array:
        """How far to trust each unit's label, from 0 to 1."""
        return self._predict(adata).confidence.copy()

    def get_latent_representation(self, adata: AnnData | None = None) -> Array:
        """The embedding of each unit."""
        return self._predict(adata).embedding.copy()

    def save(self, dir_path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model to a folder, as plain arrays."""
        _store.write(self._to_arrays(), dir_path, overwrite)

    @classmethod
    def load(cls, dir_path: str | os.PathLike[str], adata: AnnData | None = None, *, accelerator: str = "auto") -> Self:
        """Read a saved model. No code from the file is run. `adata` becomes the default for predictions."""
        model = cls._from_arrays(_store.read(dir_path), accelerator)
        if adata is not None:
            model._adata, model._tissue = adata, read_tissue(adata, model.source)
        return model

    @staticmethod
    def _of_method(method: str) -> type["DomainModel"]:
        kinds = {kind.method: kind for kind in DomainModel.__subclasses__()}
        if method not in kinds:
            raise ValueError(f"`method` must be one of {sorted(kinds)}, but is {method!r}.")
        return kinds[method]

    def _to_arrays(self) -> dict[str, Any]:
        self._check_if_trained(warn=False)
        description = {"method": self.method, "settings": asdict(self.settings), "source": asdict(self.source)}
        return {
            "stdyer_format": _store.FORMAT_VERSION,
            "description": json.dumps(description),
            **_store.flatten(self._fit, "fit"),
            **{f"module.{name}": value.cpu().numpy().copy() for name, value in self.module.state_dict().items()},
            **{f"history.{name}": values[name].to_numpy() for name, values in self.history_.items()},
        }

    @classmethod
    def _from_arrays(cls, arrays: Mapping[str, Any], accelerator: str = "auto") -> Self:
        _store.check_format(arrays)

        def section(prefix: str) -> dict[str, Array]:
            return {key.removeprefix(prefix): np.array(arrays[key]) for key in arrays if key.startswith(prefix)}

        try:
            description = json.loads(str(arrays["description"]))
            kind = cls._of_method(description["method"])
            model = kind(None, **description["settings"])
            model.source = Source(**description["source"])
            model._fit = _store.unflatten(Fit, arrays, "fit")
            model.n_domains = model._n_domains_given = len(model._fit.order)
            n_input = model._fit.preparation.projection.weights.shape[0 if model.settings.reads_genes else 1]
            model._create_module(n_input, model.n_domains, np.random.default_rng(0))
            model.module.load_state_dict({name: torch.from_numpy(value) for name, value in section("module.").items()})
        except (KeyError, TypeError, RuntimeError, json.JSONDecodeError) as error:
            raise ValueError(f"The stored model is incomplete or damaged ({error!r}). Fit it again.") from error
        if not isinstance(model, cls):
            raise ValueError(f"This is a {kind.__name__} model. Load it with `stdyer.model.{kind.__name__}.load`.")
        model.module.eval().to(Hardware(accelerator, devices=1).device())
        model.history_ = {name: pd.DataFrame({name: values}) for name, values in section("history.").items()}
        model.is_trained_ = True
        return model

    def _create_module(self, n_input: int, n_domains: int, rng: np.random.Generator) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**62)))
            self.module = self._new_module(n_input, n_domains)

    def _schedule(self, n_rounds: int, *, weight_decay: float, gradient_clip: float) -> Schedule:
        s = self.settings
        return Schedule(
            n_rounds, s.steps_per_round, s.batch_size, s.learning_rate, weight_decay, gradient_clip, s.anneal
        )

    def _check_size(self, tissue: Tissue) -> None:
        if tissue.n_units < _MIN_UNITS:
            raise ValueError(f"The data has {tissue.n_units} units, and at least {_MIN_UNITS} are needed.")
        if self.n_domains is not None:
            check_count("n_domains", self.n_domains, 2, min(MAX_DOMAINS, tissue.n_units))
        s = self.settings
        values_per_unit = 3 * s.n_factors + (s.n_neighbors or 18) + s.n_latent + 3 * (self.n_domains or 10) + 20
        check_memory(4 * values_per_unit * tissue.n_units, f"Labelling {tissue.n_units} units")

    def _own_tissue(self) -> Tissue:
        if self._tissue is None:
            raise ValueError("This model was loaded without data. Pass `adata`.")
        return self._tissue

    def _prepare(self, tissue: Tissue) -> Prepared:
        self._check_if_trained(warn=False)
        return apply_preparation(tissue, self._fit.preparation, self.settings)

    def _predict(self, adata: AnnData | None = None) -> Prediction:
        self._check_if_trained(warn=False)
        if adata is not None:
            return self._predict_tissue(read_tissue(adata, self.source))
        self._prediction = self._prediction or self._predict_tissue(self._own_tissue())
        return self._prediction

    def _predict_tissue(self, tissue: Tissue) -> Prediction:
        prepared = self._prepare(tissue)
        probabilities, embedding = self._label(prepared, prepared.inputs(self.settings))
        return self._judge(prepared, probabilities.take(self._fit.order, axis=1), embedding)

    def _label(self, prepared: Prepared, inputs: Inputs) -> tuple[Array, Array]:
        def network(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
            logits, embedding = self.module.encode(x, mask)
            return logits.softmax(dim=1), embedding

        probabilities, embedding = encode_units(network, self.device, inputs, prepared.table)
        if prepared.is_fitted:
            fill_empty_domains(probabilities)
        return refine(self.settings.refinement, probabilities, prepared.table, prepared.tissue.layout), embedding

    def _judge(self, prepared: Prepared, probabilities: Array, embedding: Array) -> Prediction:
        confidence = self._fit.confidence(prepared.factors, prepared.table, probabilities)
        confidence *= prepared.trust[prepared.tissue.batches]
        empty = np.flatnonzero(prepared.empty)
        confidence[empty[(prepared.table[empty] < 0).all(axis=1)]] = 0
        return Prediction(probabilities, confidence, embedding)
