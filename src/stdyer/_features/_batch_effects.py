"""Batch effects as one shift of the factors for each batch.

Centring each batch would erase differences in composition. Instead a batch is moved until as much of it as possible
lies on tissue seen elsewhere, and the parts with no counterpart have no say.
"""

import numpy as np

from stdyer._cluster import kmeans, squared_distances
from stdyer._utils import Array, group_means, subsample

_N_LANDMARKS = 96
_N_PROBES = 24
_N_STARTS = 6
_MAX_REFERENCE_BATCHES = 12
_MAX_ANCHORS = 6
_WIDTH = 0.15


def find_landmarks(profiles: Array, n_landmarks: int = _N_LANDMARKS) -> Array:
    """Typical neighbourhood profiles, with their share of the tissue in a last column."""
    if len(profiles) == 0:
        return np.empty((0, profiles.shape[1] + 1), np.float32)
    rng = np.random.default_rng(0)
    profiles = subsample(profiles, 100 * n_landmarks, rng)
    labels = kmeans(profiles, int(np.clip(len(profiles) // 20, 1, n_landmarks)), rng)
    shares = np.bincount(labels) / len(labels)
    return np.column_stack([group_means(profiles, labels, len(shares)), shares])[shares > 0].astype(np.float32)


def find_offsets(profiles: list[Array], landmarks: Array) -> Array:
    """For each batch's `profiles`, the shift that puts them on the `landmarks` when subtracted."""
    return np.stack([_register(find_landmarks(own, _N_PROBES), landmarks)[0] for own in profiles])


def find_reference(profiles: list[Array]) -> Array:
    """Landmarks for a cohort. The batch that covers the others best fixes the frame, and they then fill it in."""
    largest = np.argsort([-len(own) for own in profiles], kind="stable")[:_MAX_REFERENCE_BATCHES]
    batches = [profiles[batch] for batch in largest if len(profiles[batch])]
    probes = [find_landmarks(own, _N_PROBES) for own in batches]
    width = _width(find_landmarks(np.concatenate([own - own.mean(axis=0) for own in batches])))

    def onto(anchor: Array) -> tuple[float, list[Array]]:
        landmarks = find_landmarks(anchor, 2 * _N_PROBES)
        shifts, misfits = zip(*(_register(own, landmarks, width) for own in probes), strict=True)
        return np.average(misfits, weights=list(map(len, batches))), list(shifts)

    shifts = min(map(onto, batches[:_MAX_ANCHORS]), key=lambda trial: trial[0])[1]
    return find_landmarks(np.concatenate([own - shift for own, shift in zip(batches, shifts, strict=True)]))


def offset_trust(profiles: Array, landmarks: Array) -> float:
    """From 0 to 1. A batch with little of the reference's variation fits on any of its domains, and proves none."""
    spread = profiles.var(axis=0).sum() / (_spread(landmarks) + 1e-12) if len(profiles) else 0
    return float(np.interp(spread, (0.15, 0.35), (0.1, 1)))


def _spread(landmarks: Array) -> float:
    points, shares = landmarks[:, :-1], landmarks[:, -1]
    return shares @ ((points - shares @ points) ** 2).sum(axis=1)


def _width(landmarks: Array) -> float:
    """The squared distance beyond which two profiles are different tissue."""
    return _WIDTH * _spread(landmarks) + 1e-12


def _register(probes: Array, landmarks: Array, width: float | None = None) -> tuple[Array, float]:
    """The best shift of one batch's landmarks, and its misfit."""
    targets, target_shares = landmarks[:, :-1], landmarks[:, -1]
    if len(probes) == 0:
        return np.zeros(targets.shape[1], np.float32), 1.0
    points, shares = probes[:, :-1], probes[:, -1]
    centre = target_shares @ targets
    width = width or _width(landmarks)

    def misfit(shifts: Array) -> Array:
        moved = (points - shifts[:, None]).reshape(-1, points.shape[1])
        nearest = squared_distances(moved, targets).min(axis=1).reshape(len(shifts), -1)
        # The size of the shift decides between equally good fits.
        return (nearest / (nearest + width)) @ shares + 1e-3 * np.log1p((shifts**2).sum(axis=1) / width)

    # Each pairing of a large probe with a landmark proposes a shift.
    proposals = (points[np.argsort(shares)[-_N_STARTS:], None] - targets).reshape(-1, points.shape[1])
    best = proposals[np.argsort(misfit(proposals))[:_N_STARTS]]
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
