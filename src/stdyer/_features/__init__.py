"""The second stage: from genes to a few batch-corrected factors. Fitted on a sample, then streamed over any data."""

from ._batch_effects import BatchConfig
from ._config import FeatureConfig
from ._expression import Expression, holds_expression, read_feature
from ._genes import GeneSpace, fit_genes
from ._inputs import FactorInputs, GeneInputs, Inputs
from ._model import FeatureModel, Features
from ._values import Kinds, recognise

__all__ = [
    "BatchConfig",
    "Expression",
    "FactorInputs",
    "FeatureConfig",
    "FeatureModel",
    "Features",
    "GeneInputs",
    "GeneSpace",
    "Inputs",
    "Kinds",
    "fit_genes",
    "holds_expression",
    "read_feature",
    "recognise",
]
