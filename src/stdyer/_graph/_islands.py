"""Islands: small, pure patches of one kind of unit, such as islets, which a mean would smear into rings."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from stdyer._mixture import kmeans
from stdyer._utils import Array, Config, blocks, thread_map

from ._windows import window_mean, with_self


@dataclass(frozen=True)
class IslandConfig(Config):
    """How islands are found, and what makes one."""

    # A unit's own say in whether it belongs, against that of its nearest. Under a half, so that it is never alone.
    own_say: float = 0.4
    n_nearest: int = 6
    n_starts: int = 16
    n_steps: int = 10
    min_units: int = 8
    max_share: float = 0.07
    # Between single units inside and outside, in standard deviations. The tail of a gradient can reach the lower one,
    # so that serves only islands so small that a neighbourhood's mean keeps under `washed_out` of their contrast.
    separations: tuple[float, float] = (3.0, 4.5)
    washed_out: float = 0.45
    # The share of the variance along that direction which the island explains.
    min_explained: float = 0.2
    # A cell type that only clumps is mixed with others where it is densest, and also occurs alone.
    min_purity: float = 0.8
    max_strays: float = 0.1


@dataclass(frozen=True)
class Islands:
    """For each kind of island, the log-odds that a unit's own factors are of that kind.

    `contrasts` holds how its mean factors differ from those of the other units.
    """

    config: IslandConfig
    weights: Array
    biases: Array
    contrasts: Array

    @classmethod
    def none(cls, n_factors: int, config: IslandConfig) -> "Islands":
        """For tissue that has none."""
        empty = np.zeros((0, n_factors), np.float32)
        return cls(config, empty, np.zeros(0, np.float32), empty)

    @classmethod
    def fit(
        cls, factors: Array, neighbors: Array, units: Array, rng: np.random.Generator, config: IslandConfig
    ) -> "Islands":
        """Grow a candidate from each cluster of the finest profiles of `units`, and keep those that are islands."""
        if len(units) * config.max_share < config.min_units:
            return cls.none(factors.shape[1], config)
        x = factors[_windows(units, neighbors, config)]
        covariance = np.atleast_2d(np.cov(x[:, 0].T))
        precision = np.linalg.pinv(covariance, rcond=1e-4, hermitian=True)
        starts = kmeans(_says(x.shape[1], config) @ x, config.n_starts, rng, n_steps=3)
        found = thread_map(lambda start: _grow(x, precision, starts == start, config), range(config.n_starts))
        kept: list[_Candidate] = []
        for candidate in sorted(filter(None, found), key=lambda candidate: -candidate.separation):
            around = window_mean(factors, neighbors[units[candidate.members]]).mean(axis=0)
            left = (around @ candidate.weights + candidate.bias) / candidate.separation**2 + 0.5
            is_clear = candidate.separation > max(config.separations) or left < config.washed_out
            if is_clear and not any(candidate.overlaps(other) for other in kept):
                kept.append(candidate)
        if not kept:
            return cls.none(factors.shape[1], config)
        parts = ([getattr(candidate, name) for candidate in kept] for name in ("weights", "bias", "contrast"))
        return cls(config, *(np.array(part, np.float32) for part in parts))

    def sides(self, factors: Array, neighbors: Array) -> Array:
        """For each unit, its kind of island counted from 1, or 0."""
        own, sides = expit(factors @ self.weights.T + self.biases), np.empty(len(factors), np.uint8)

        def assign(rows: slice) -> None:
            windows = _windows(np.arange(rows.start, rows.stop), neighbors, self.config)
            support = np.einsum("usk,s->uk", own[windows], _says(windows.shape[1], self.config))
            sides[rows] = (support.argmax(axis=1) + 1) * (support.max(axis=1) > 0.5)

        thread_map(assign, blocks(len(factors)))
        return sides

    def remove_spill(self, factors: Array, neighbors: Array, sides: Array) -> None:
        """Take each island's signal out of its neighbours. Transcripts spill over a shore, and would form a ring."""
        gaps = (self.weights * self.contrasts).sum(axis=1)
        for rows in blocks(len(factors)):
            around = sides[neighbors[rows]] * ((neighbors[rows] >= 0) & (sides[rows, None] == 0))
            on_shore = np.column_stack([(around == kind + 1).any(axis=1) for kind in range(len(gaps))])
            likeness = (factors[rows] @ self.weights.T + self.biases) / gaps + 0.5
            factors[rows] -= likeness * on_shore @ self.contrasts


@dataclass(frozen=True)
class _Candidate:
    weights: Array
    bias: float
    contrast: Array
    separation: float
    members: Array

    def overlaps(self, other: "_Candidate") -> bool:
        return 3 * (self.members & other.members).sum() > min(self.members.sum(), other.members.sum())


def _windows(units: Array, neighbors: Array, config: IslandConfig) -> Array:
    """A unit stands in for the neighbours that it lacks."""
    windows = with_self(units, neighbors[units, : config.n_nearest])
    return np.where(windows < 0, windows[:, :1], windows)


def _says(n_slots: int, config: IslandConfig) -> Array:
    return np.array([config.own_say, *[(1 - config.own_say) / (n_slots - 1)] * (n_slots - 1)], np.float32)


def _grow(x: Array, precision: Array, members: Array, config: IslandConfig) -> _Candidate | None:
    """Alternate between a discriminant of single units and the vote of each window in `x`.

    Pooling votes and not factors is what keeps the border in place: no unit outvotes the others by being extreme.
    """
    own, flat, says = x[:, 0], x.reshape(-1, x.shape[2]), _says(x.shape[1], config)
    centre = own.mean(axis=0)
    for _ in range(config.n_steps):
        if not config.min_units <= members.sum() <= len(members) / 2:
            return None
        direction = (precision @ (own[members].mean(axis=0) - centre)).astype(np.float32)
        scores = (flat @ direction).reshape(x.shape[:2])
        inside, outside = scores[members, 0], scores[~members, 0]
        gap, variance = inside.mean() - outside.mean(), (inside.var() + outside.var()) / 2 + 1e-9
        slope, middle = gap / variance, (inside.mean() + outside.mean()) / 2
        odds = expit((scores - middle) * slope)
        before, members = members, odds @ says > 0.5
        if (members != before).sum() < 0.01 * before.sum():
            break
    share, separation = members.mean(), gap / np.sqrt(variance)
    if members.sum() < config.min_units or share > config.max_share or separation < min(config.separations):
        return None
    # From 0 for the usual unit outside to 1 for the usual one inside.
    likeness, around = (scores[:, 0] - middle) / gap + 0.5, odds[:, 1:].mean(axis=1)
    purity = likeness[np.argsort(-around)[: members.sum() // 2]].mean()
    strays = (around[likeness >= min(1, likeness.max())] < 0.25).mean()
    explained = 1 - 1 / (1 + share * separation**2)
    if explained < config.min_explained or purity < config.min_purity or strays > config.max_strays:
        return None
    contrast = own[before].mean(axis=0) - own[~before].mean(axis=0)
    return _Candidate(direction * slope, -middle * slope, contrast, separation, members)
