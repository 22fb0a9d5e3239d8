"""Between scvi-tools' registry and a tissue."""

import json
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from anndata import AnnData
from scvi.data import AnnDataManager
from scvi.data.fields import (
    BaseAnnDataField,
    CategoricalObsField,
    LayerField,
    NumericalJointObsField,
    NumericalObsField,
    ObsmField,
)

from stdyer._input import Source, Tissue, on_tissue, read_groups, read_tissue, spread
from stdyer._pipeline import Pipeline

# The registry's key for each array, and for each grouping, of a `Source`.
_PLACES = {"layer": "X", "use_rep": "representation", "spatial_key": "spatial"}
_GROUPS = {"library_key": "section", "batch_key": "section_batch"}


class _GroupField(CategoricalObsField):
    """Sections or batches, in stdyer's order. New data may bring new ones."""

    def __init__(self, registry_key: str, column: str) -> None:
        super().__init__(registry_key, column)
        self.column = column

    def register_field(self, adata: AnnData) -> dict[str, Any]:
        rows = np.flatnonzero(on_tissue(adata))
        codes, names = read_groups(adata, self.column, self.registry_key, rows)
        adata.obs[self.attr_key] = spread(codes, rows, adata.n_obs, 0)
        return {self.CATEGORICAL_MAPPING_KEY: np.array(names), self.ORIGINAL_ATTR_KEY: self.column}

    def transfer_field(self, state_registry: dict[str, Any], adata_target: AnnData, **_: Any) -> dict[str, Any]:
        return self.register_field(adata_target)


class _ColumnField(NumericalObsField):
    """A column of categories, which is read where it is, since it may have missing values."""


class _ExpressionField(LayerField):
    """Genes are matched by name, so new data may have others."""

    def transfer_field(self, state_registry: dict[str, Any], adata_target: AnnData, **_: Any) -> dict[str, Any]:
        return self.register_field(adata_target)


def fields_of(source: Source, adata: AnnData, labels_key: str | None) -> list[BaseAnnDataField]:
    """The fields that register what `source` names. None of them changes the user's values."""
    if isinstance(source.spatial_key, str):
        fields = [ObsmField("spatial", source.spatial_key, correct_data_format=False)]
    else:
        fields = [NumericalJointObsField("spatial", list(source.spatial_key))]
    if source.use_rep is None:
        fields.append(_ExpressionField("X", source.layer, is_count_data=False, correct_data_format=False))
    elif source.use_rep not in adata.obsm:
        fields.append(_ColumnField("representation", source.use_rep))
    else:
        fields.append(ObsmField("representation", source.use_rep, correct_data_format=False))
    if labels_key is not None:
        fields.append(_ColumnField("labels", labels_key))
    return fields + [_GroupField(key, getattr(source, name)) for name, key in _GROUPS.items() if getattr(source, name)]


def registered_source(manager: AnnDataManager) -> Source:
    """Where the registered fields point."""
    arguments, places = manager.registry["setup_args"], manager.data_registry
    source = Source(**{name: arguments[name] for name in asdict(Source()) if name in arguments})
    found: dict[str, Any] = {name: places[key].attr_key if key in places else None for name, key in _PLACES.items()}
    found |= {name: manager.get_state_registry(key).original_key for name, key in _GROUPS.items() if key in places}
    found["spatial_key"] = manager.get_state_registry("spatial").get("columns", found["spatial_key"])
    return replace(source, **found)


def registered_tissue(manager: AnnDataManager) -> Tissue:
    """The tissue in the registered fields. Its sections and batches are those of the time of registration."""
    manager.validate()
    source, places = registered_source(manager), manager.data_registry
    codes = {name: places[key].attr_key for name, key in _GROUPS.items() if key in places}
    tissue = read_tissue(manager.adata, replace(source, **codes))

    def names(key: str, used: list[str]) -> list[str]:
        if key not in places:
            return used
        return [str(manager.get_state_registry(key).categorical_mapping[int(code)]) for code in used]

    layout = replace(tissue.layout, section_names=names("section", tissue.layout.section_names))
    batch_names = names("section" if source.batch_key is None else "section_batch", tissue.batch_names)
    return replace(tissue, source=source, layout=layout, batch_names=batch_names)


def registry_to_json(registry: dict[str, Any]) -> str:
    """The registry as text."""
    return json.dumps(registry, default=lambda array: np.asarray(array).tolist())


def registry_of(pipeline: Pipeline, model_name: str) -> dict[str, Any]:
    """What can be told of the registry of a model that was stored without one."""
    genes = pipeline.features.genes.names
    state = {"n_vars": len(genes), "column_names": genes}
    expression = {"data_registry": {}, "state_registry": state, "summary_stats": {"n_vars": len(genes)}}
    return {
        "model_name": model_name,
        "setup_method_name": "setup_anndata",
        "setup_args": asdict(pipeline.source),
        "field_registries": {"X": expression},
    }
