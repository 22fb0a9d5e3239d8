"""From checked tissue to what a network reads: the graph, batch-corrected features, and the units to train on."""

from ._preparation import Preparation, Prepared, apply_preparation, fit_preparation
from ._training_set import N_FINE, TrainingSet, prepare_training

__all__ = [
    "N_FINE",
    "Preparation",
    "Prepared",
    "TrainingSet",
    "apply_preparation",
    "fit_preparation",
    "prepare_training",
]
