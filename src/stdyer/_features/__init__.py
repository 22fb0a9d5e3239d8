"""The second stage: from genes to a few batch-corrected factors. Fitted on a sample, then streamed over any data."""

from ._batch_effects import BatchConfig
from ._config import FeatureConfig
from ._genes import GeneSpace, fit_genes
from ._inputs import FactorInputs, GeneInputs, Inputs
from ._model import FeatureModel, Features
from ._values import recognise

__all__ = [
    "BatchConfig",
    "FactorInputs",
    "FeatureConfig",
    "FeatureModel",
    "Features",
    "GeneInputs",
    "GeneSpace",
    "Inputs",
    "fit_genes",
    "recognise",
]
