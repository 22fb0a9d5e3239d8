"""Batch effects as one shift of the factors for each batch.

Centring each batch would erase differences in composition. Instead a batch is moved until as much of it as possible
lies on tissue seen elsewhere, and the parts with no counterpart have no say.
"""

import numpy as np

from stdyer._cluster import kmeans, squared_distances
from stdyer._utils import Array, group_means, subsample, thread_map

_N_LANDMARKS = 96
_N_PROBES = 24
_N_STARTS = 6


def find_landmarks(profiles: Array, n_landmarks: int = _N_LANDMARKS) -> Array:
    """Typical neighbourhood profiles, with their share of the tissue in a last column."""
    rng = np.random.default_rng(0)
    profiles = subsample(profiles, 100 * n_landmarks, rng)
    labels = kmeans(profiles, int(np.clip(len(profiles) // 20, 1, n_landmarks)), rng)
    shares = np.bincount(labels) / len(labels)
    return np.column_stack([group_means(profiles, labels, len(shares)), shares])[shares > 0].astype(np.float32)


def find_offsets(profiles: list[Array], landmarks: Array) -> Array:
    """For each batch's `profiles`, the shift that puts them on the `landmarks` when subtracted."""
    return np.stack(thread_map(lambda own: _register(own, landmarks), profiles))


def find_reference(profiles: list[Array]) -> Array:
    """Landmarks for a cohort: its most varied batch fixes the frame, and all batches then fill it in."""
    variety = [own.var(axis=0).sum() * min(1, len(own) / 200) if len(own) else 0 for own in profiles]
    few = subsample(np.argsort(variety)[::-1][1:], 15, np.random.default_rng(0))
    anchor, others = profiles[int(np.argmax(variety))], [profiles[batch] for batch in few]
    offsets = find_offsets(others, find_landmarks(anchor))
    return find_landmarks(np.concatenate([anchor, *(own - shift for own, shift in zip(others, offsets, strict=True))]))


def _register(profiles: Array, landmarks: Array) -> Array:
    targets, target_shares = landmarks[:, :-1], landmarks[:, -1]
    if len(profiles) == 0:
        return np.zeros(targets.shape[1], np.float32)
    probes = find_landmarks(profiles, _N_PROBES)
    points, shares = probes[:, :-1], probes[:, -1]
    centre = target_shares @ targets
    width = 0.15 * target_shares @ ((targets - centre) ** 2).sum(axis=1) + 1e-12

    def misfit(shifts: Array) -> Array:
        moved = (points - shifts[:, None]).reshape(-1, points.shape[1])
        nearest = squared_distances(moved, targets).min(axis=1).reshape(len(shifts), -1)
        # The size of the shift decides between equally good fits.
        return (nearest / (nearest + width)) @ shares + 1e-3 * np.log1p((shifts**2).sum(axis=1) / width)

    # Each pairing of a probe with a landmark proposes a shift.
    proposals = (points[:, None] - targets).reshape(-1, points.shape[1])
    best = proposals[np.argsort(misfit(proposals))[:_N_STARTS]]
    shifts = np.vstack([best, shares @ points - centre, np.zeros_like(centre)])
    for _ in range(25):
        distances = squared_distances((points - shifts[:, None]).reshape(-1, points.shape[1]), targets)
        nearest = distances.min(axis=1, keepdims=True)
        match = np.exp((nearest - distances) / (0.25 * width))
        matched = (match @ targets / match.sum(axis=1, keepdims=True)).reshape(len(shifts), *points.shape)
        weights = shares / (1 + nearest.reshape(len(shifts), -1) / width) ** 2
        shifts = (weights[:, None] @ (points - matched))[:, 0] / weights.sum(axis=1, keepdims=True)
    return shifts[misfit(shifts).argmin()].astype(np.float32)
