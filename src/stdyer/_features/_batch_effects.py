"""Batch effects as one shift of the factors for each batch.

Centring each batch would erase differences in composition. Instead a batch is moved until as much of it as possible
lies on tissue seen elsewhere, and the parts with no counterpart have no say.
"""

from dataclasses import dataclass

import numpy as np

from stdyer._mixture import kmeans, squared_distances
from stdyer._utils import Array, Config, group_means, subsample


@dataclass(frozen=True)
class BatchConfig(Config):
    """How batches are summarised and matched. `width` is a share of the reference's variance."""

    units_per_batch: int = 4000
    n_landmarks: int = 96
    n_probes: int = 24
    n_starts: int = 6
    max_reference_batches: int = 12
    max_anchors: int = 6
    width: float = 0.15


@dataclass(frozen=True)
class BatchModel:
    """The `landmarks` of the corrected tissue, and each fitted batch's mean and shift."""

    config: BatchConfig
    landmarks: Array
    means: Array
    shifts: Array

    @classmethod
    def fit(cls, means: Array, profiles: list[Array], config: BatchConfig) -> "BatchModel":
        """Fit on each batch's mean factors and a sample of its profiles."""
        if len(profiles) == 1:
            return cls(config, find_landmarks(profiles[0], config.n_landmarks), means, np.zeros_like(means))
        landmarks = _find_reference(profiles, config)
        return cls(config, landmarks, means, _find_shifts(profiles, landmarks, config))

    def transform(self, means: Array, profiles: list[Array]) -> tuple[Array, Array]:
        """The shift of any batches, and how well each is pinned down, from 0 to 1.

        The batch effect between two batches is hardly larger than the whole difference of their means. So a shift
        stays that close to the one of the most similar fitted batch.
        """
        differences = np.linalg.norm(means[:, None] - self.means, axis=2)
        known, reach = self.shifts[differences.argmin(axis=1)], 2 * differences.min(axis=1)
        departures = _find_shifts(profiles, self.landmarks, self.config) - known
        departures *= (reach / (np.linalg.norm(departures, axis=1) + 1e-12)).clip(max=1)[:, None]
        trust = [_shift_trust(own, self.landmarks) for own in profiles]
        return known + departures, np.maximum(trust, 1 - reach / np.sqrt(_width(self.landmarks, self.config)))


def find_landmarks(profiles: Array, n_landmarks: int) -> Array:
    """Typical neighbourhood profiles, with their share of the tissue in a last column."""
    if len(profiles) == 0:
        return np.empty((0, profiles.shape[1] + 1), np.float32)
    rng = np.random.default_rng(0)
    profiles = subsample(profiles, 100 * n_landmarks, rng)
    labels = kmeans(profiles, int(np.clip(len(profiles) // 20, 1, n_landmarks)), rng)
    shares = np.bincount(labels) / len(labels)
    return np.column_stack([group_means(profiles, labels, len(shares)), shares])[shares > 0].astype(np.float32)


def _find_shifts(profiles: list[Array], landmarks: Array, config: BatchConfig) -> Array:
    """For each batch's `profiles`, the shift that puts them on the `landmarks` when subtracted."""
    width = _width(landmarks, config)
    return np.stack([_register(find_landmarks(own, config.n_probes), landmarks, width, config)[0] for own in profiles])


def _find_reference(profiles: list[Array], config: BatchConfig) -> Array:
    """Landmarks for a cohort. The batch that covers the others best fixes the frame, and they then fill it in."""
    largest = np.argsort([-len(own) for own in profiles], kind="stable")[: config.max_reference_batches]
    batches = [profiles[batch] for batch in largest if len(profiles[batch])]
    probes = [find_landmarks(own, config.n_probes) for own in batches]
    width = _width(
        find_landmarks(np.concatenate([own - own.mean(axis=0) for own in batches]), config.n_landmarks), config
    )

    def onto(anchor: Array) -> tuple[float, list[Array]]:
        landmarks = find_landmarks(anchor, 2 * config.n_probes)
        shifts, misfits = zip(*(_register(own, landmarks, width, config) for own in probes), strict=True)
        return np.average(misfits, weights=list(map(len, batches))), list(shifts)

    shifts = min(map(onto, batches[: config.max_anchors]), key=lambda trial: trial[0])[1]
    return find_landmarks(
        np.concatenate([own - shift for own, shift in zip(batches, shifts, strict=True)]), config.n_landmarks
    )


def _shift_trust(profiles: Array, landmarks: Array) -> float:
    """From 0 to 1. A batch with little of the reference's variation fits on any of its domains, and proves none."""
    spread = profiles.var(axis=0).sum() / (_spread(landmarks) + 1e-12) if len(profiles) else 0
    return float(np.interp(spread, (0.15, 0.35), (0.1, 1)))


def _spread(landmarks: Array) -> float:
    points, shares = landmarks[:, :-1], landmarks[:, -1]
    return shares @ ((points - shares @ points) ** 2).sum(axis=1)


def _width(landmarks: Array, config: BatchConfig) -> float:
    """The squared distance beyond which two profiles are different tissue."""
    return config.width * _spread(landmarks) + 1e-12


def _register(probes: Array, landmarks: Array, width: float, config: BatchConfig) -> tuple[Array, float]:
    """The best shift of one batch's landmarks, and its misfit."""
    targets, target_shares = landmarks[:, :-1], landmarks[:, -1]
    if len(probes) == 0:
        return np.zeros(targets.shape[1], np.float32), 1.0
    points, shares = probes[:, :-1], probes[:, -1]
    centre = target_shares @ targets

    def misfit(shifts: Array) -> Array:
        moved = (points - shifts[:, None]).reshape(-1, points.shape[1])
        nearest = squared_distances(moved, targets).min(axis=1).reshape(len(shifts), -1)
        # The size of the shift decides between equally good fits.
        return (nearest / (nearest + width)) @ shares + 1e-3 * np.log1p((shifts**2).sum(axis=1) / width)

    # Each pairing of a large probe with a landmark proposes a shift.
    proposals = (points[np.argsort(shares)[-config.n_starts :], None] - targets).reshape(-1, points.shape[1])
    best = proposals[np.argsort(misfit(proposals))[: config.n_starts]]
    shifts = np.vstack([best, shares @ points - centre, np.zeros_like(centre)])
    for _ in range(25):
        distances = squared_distances((points - shifts[:, None]).reshape(-1, points.shape[1]), targets)
        nearest = distances.min(axis=1, keepdims=True)
        match = np.exp((nearest - distances) / (0.25 * width))
        matched = (match @ targets / match.sum(axis=1, keepdims=True)).reshape(len(shifts), *points.shape)
        weights = shares / (1 + nearest.reshape(len(shifts), -1) / width) ** 2
        shifts = (weights[:, None] @ (points - matched))[:, 0] / weights.sum(axis=1, keepdims=True)
    misfits = misfit(shifts)
    return shifts[misfits.argmin()].astype(np.float32), float(misfits.min())
