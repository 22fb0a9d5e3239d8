"""From genes to a few spatial factors: fitted once on a sample, then streamed over any data."""

from ._batch_effects import find_landmarks, find_offsets, find_reference, offset_trust
from ._factors import Projection, fit_projection, sample_patches
from ._genes import GeneReader, GeneSpace, fit_genes
from ._inputs import FactorInputs, GeneInputs, Inputs
from ._values import ValueKind, recognise

__all__ = [
    "FactorInputs",
    "GeneInputs",
    "GeneReader",
    "GeneSpace",
    "Inputs",
    "Projection",
    "ValueKind",
    "find_landmarks",
    "find_offsets",
    "find_reference",
    "fit_genes",
    "fit_projection",
    "offset_trust",
    "recognise",
    "sample_patches",
]
