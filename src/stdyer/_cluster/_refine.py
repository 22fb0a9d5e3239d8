"""Removing stray labels."""

import warnings
from typing import Literal, TypeAlias

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import minmax_scale

from stdyer._graph import window_mean
from stdyer._input import Layout
from stdyer._utils import Array, blocks, subsample, thread_map

Refinement: TypeAlias = Literal["vote", "mlp", "none"]

_N_VOTERS = 6
_FULL_VOTE_NEIGHBORS = 18


def refine(method: Refinement, probabilities: Array, table: Array, layout: Layout) -> Array:
    """Probabilities that are smoother in space. A domain that would vanish keeps its units as they were."""
    if method == "none":
        return probabilities
    refined = np.empty_like(probabilities)
    if method == "vote":
        # A small neighbourhood means fine structures, which the neighbours must not outvote.
        say = min(1, table.shape[1] / _FULL_VOTE_NEIGHBORS) ** 2

        def vote(rows: slice) -> None:
            voters = table[rows, :_N_VOTERS]
            weight = say * (voters >= 0).sum(axis=1, keepdims=True, dtype=np.float32)
            refined[rows] = (probabilities[rows] + weight * window_mean(probabilities, voters)) / (1 + weight)

        thread_map(vote, blocks(len(table), 2**16))
    else:
        for rows in layout.rows():
            refined[rows] = _predict_from_position(layout.coords[rows], probabilities[rows])
    before = probabilities.argmax(axis=1)
    restored = np.zeros(len(before), bool)
    while True:
        lost = np.bincount(refined.argmax(axis=1), minlength=refined.shape[1])[before] == 0
        if not (lost & ~restored).any():
            return refined
        refined[lost] = probabilities[lost]
        restored |= lost


def fill_empty_domains(probabilities: Array) -> None:
    """Give each domain without units the unit that suits it best, in place."""
    labels = probabilities.argmax(axis=1)
    sizes = np.bincount(labels, minlength=probabilities.shape[1])
    for domain in np.flatnonzero(sizes == 0):
        unit = np.where(sizes[labels] > 1, probabilities[:, domain], -1).argmax()
        sizes[labels[unit]] -= 1
        labels[unit], sizes[domain] = domain, 1
        probabilities[unit] *= 0.49
        probabilities[unit, domain] += 0.51


def _predict_from_position(coords: Array, probabilities: Array) -> Array:
    """The paper's refinement: a small network learns the labels from the coordinates alone."""
    labels = probabilities.argmax(axis=1)
    rng = np.random.default_rng(0)
    rows = subsample(np.arange(len(labels)), 50_000, rng)
    domains, sizes = np.unique(labels[rows], return_counts=True)
    if len(domains) < 2:
        return probabilities
    smallest, second = np.argsort(sizes)[:2]
    rows = np.concatenate([rows, rng.choice(rows[labels[rows] == domains[smallest]], sizes[second] - sizes[smallest])])
    positions = minmax_scale(coords)
    with warnings.catch_warnings():
        # Stopping before the stray labels are learnt is the point.
        warnings.simplefilter("ignore", ConvergenceWarning)
        network = MLPClassifier(max_iter=1000, random_state=0).fit(positions[rows], labels[rows])
    refined = np.zeros_like(probabilities)
    for block in blocks(len(labels), 2**16):
        refined[block, network.classes_] = network.predict_proba(positions[block])
    return refined
