"""Removing stray labels."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import minmax_scale

from stdyer._graph import Graph, window_mean
from stdyer._settings import Refinement
from stdyer._utils import Array, Config, blocks, put_rows, subsample


@dataclass(frozen=True)
class RefineConfig(Config):
    """The constants of the vote, and of the paper's network."""

    n_voters: int = 6
    # A smaller neighbourhood than this means fine structures, which the neighbours must not outvote.
    full_vote_neighbors: int = 18
    # The further votes of a unit that is sure of itself. They hold a border, but do not save a stray.
    sure_votes: float = 4.0
    mlp_layers: tuple[int, ...] = (64, 64, 64)
    mlp_iterations: int = 200
    mlp_units: int = 50_000


def refine(method: Refinement, probabilities: Array, graph: Graph, config: RefineConfig) -> Array:
    """Probabilities that are smoother in space. A domain that would vanish keeps its units as they were."""
    if method == "none":
        return probabilities
    refined, labels = np.empty(probabilities.shape, probabilities.dtype), probabilities.argmax(axis=1)
    if method == "vote":
        say = min(1, graph.width / config.full_vote_neighbors) ** 2

        def vote(rows: Array) -> None:
            voters, before = graph.windows(rows, config.n_voters)[:, 1:], probabilities.take(rows, axis=0)
            weight = say * ((voters >= 0) @ np.ones((voters.shape[1], 1), np.float32))
            own = 1 + say * config.sure_votes * np.take_along_axis(before, labels[rows, None], axis=1) ** 10
            put_rows(refined, rows, (own * before + weight * window_mean(probabilities, voters)) / (own + weight))

        graph.by_patches(vote)
    else:
        for rows in graph.layout.rows():
            refined[rows] = _predict_from_position(graph.layout.coords[rows], probabilities[rows], config)
    restored = np.zeros(len(labels), bool)
    while True:
        lost = np.bincount(refined.argmax(axis=1), minlength=probabilities.shape[1])[labels] == 0
        if not (lost & ~restored).any():
            return refined
        refined[lost] = probabilities[lost]
        restored |= lost


def _predict_from_position(coords: Array, probabilities: Array, config: RefineConfig) -> Array:
    """The paper's refinement: a small network learns the labels from the coordinates alone."""
    labels = probabilities.argmax(axis=1)
    rng = np.random.default_rng(0)
    rows = subsample(np.arange(len(labels)), config.mlp_units, rng)
    domains, sizes = np.unique(labels[rows], return_counts=True)
    if len(domains) < 2:
        return probabilities
    smallest, second = np.argsort(sizes)[:2]
    rows = np.concatenate([rows, rng.choice(rows[labels[rows] == domains[smallest]], sizes[second] - sizes[smallest])])
    positions = minmax_scale(coords)
    with warnings.catch_warnings():
        # Stopping before the stray labels are learnt is the point.
        warnings.simplefilter("ignore", ConvergenceWarning)
        network = MLPClassifier(config.mlp_layers, max_iter=config.mlp_iterations, random_state=0)
        network.fit(positions[rows], labels[rows])
    refined = np.zeros_like(probabilities)
    for block in blocks(len(labels)):
        refined[block, network.classes_] = network.predict_proba(positions[block])
    return refined
