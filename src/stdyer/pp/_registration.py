"""The rigid motion that lays one section on another."""

from dataclasses import dataclass

import numpy as np
from ot.gromov import partial_fused_gromov_wasserstein
from scipy.optimize import minimize
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from stdyer._outlines import typical_spacing
from stdyer._utils import Array, kd_tree, subsample, thread_map

_TRANSPORT_UNITS = 300
_OVERLAPS = (0.35, 0.5, 0.65, 0.8, 0.95)
_SPATIAL_WEIGHTS = (0.3, 0.9)
_PROBES = 1500
_N_POLISHED = 4
_MIRROR_MARGIN = 0.1


@dataclass(frozen=True)
class Section:
    """The units' positions and smoothed expression factors."""

    points: Array
    profiles: Array

    def sample(self, size: int, rng: np.random.Generator) -> "Section":
        """At most `size` of the units."""
        rows = subsample(np.arange(len(self.points)), size, rng)
        return Section(self.points[rows], self.profiles[rows])


@dataclass(frozen=True)
class Match:
    """`points @ rotation + shift` lays the moving section on the fixed one.

    `overlap` is the share of the moving section that lands on tissue, and `correlation` compares the profiles there.
    """

    rotation: Array
    shift: Array
    overlap: float
    correlation: float


def register(moving: Section, fixed: Section, allow_reflection: bool | None, rng: np.random.Generator) -> Match:
    """Propose motions by partial fused Gromov-Wasserstein transport, then polish the best on the full section."""
    tree = kd_tree(fixed.points)
    spacing = typical_spacing(tree)
    probes = moving.sample(_PROBES, rng)
    centre = probes.points.mean(axis=0)
    radius = np.linalg.norm(probes.points - centre, axis=1).mean() + spacing
    tolerance = (
        0.25 * (probes.profiles.var(axis=0).sum() + fixed.sample(_PROBES, rng).profiles.var(axis=0).sum()) + 1e-12
    )

    def land(rotation: Array, shift: Array) -> tuple[Array, Array]:
        """How fully each probe lies on the fixed tissue, and the profile that it meets there."""
        distances, near = tree.query(probes.points @ rotation + shift, 3, distance_upper_bound=3 * spacing)
        weights = np.exp(-((distances / (0.6 * spacing)) ** 2)) + 1e-30
        met = np.einsum(
            "un,unf->uf", weights / weights.sum(axis=1, keepdims=True), fixed.profiles.take(near, 0, mode="clip")
        )
        return (2 - distances[:, 0] / spacing).clip(0, 1), met

    def misfit(rotation: Array, shift: Array) -> float:
        inside, met = land(rotation, shift)
        # A probe gains where it meets its like, loses where it meets other tissue, and is neutral off the tissue.
        return -float(np.mean(inside * (np.exp(-((probes.profiles - met) ** 2).sum(axis=1) / tolerance) - 0.35)))

    def polish(motion: tuple[Array, Array]) -> tuple[Array, Array]:
        def nudged(step: Array) -> tuple[Array, Array]:
            cos, sin = np.cos(step[0]), np.sin(step[0])
            rotation = motion[0] @ np.array([[cos, sin], [-sin, cos]])
            return rotation, motion[1] + centre @ (motion[0] - rotation) + radius * step[1:]

        options = {"initial_simplex": np.vstack([np.zeros(3), 0.15 * np.eye(3)]), "xatol": 0.05 * spacing / radius}
        return nudged(
            minimize(lambda step: misfit(*nudged(step)), np.zeros(3), method="Nelder-Mead", options=options).x
        )

    proposals = _transport_motions(moving.sample(_TRANSPORT_UNITS, rng), fixed.sample(_TRANSPORT_UNITS, rng))
    proposals.sort(key=lambda motion: misfit(*motion))

    def best(mirrored: bool) -> tuple[Array, Array]:
        own = [motion for motion in proposals if (np.linalg.det(motion[0]) < 0) == mirrored]
        return min(thread_map(polish, own[:_N_POLISHED]), key=lambda motion: misfit(*motion))

    motion = best(mirrored=False)
    if allow_reflection is not False:
        # Many tissues are nearly symmetric, and most sections lie face up.
        flipped, margin = best(mirrored=True), 0 if allow_reflection else _MIRROR_MARGIN
        motion = flipped if misfit(*flipped) < misfit(*motion) - margin * abs(misfit(*flipped)) else motion
    rotation, shift = polish(motion)

    inside, met = land(rotation, shift)
    own, met = (values[inside > 0.5] for values in (probes.profiles, met))
    correlation = 0.0
    if len(own) > 1:
        own, met = own - own.mean(axis=0), met - met.mean(axis=0)
        correlation = float((own * met).sum() / (np.linalg.norm(own) * np.linalg.norm(met) + 1e-12))
    return Match(rotation, shift, float((inside > 0.5).mean()), correlation)


def _transport_motions(first: Section, second: Section) -> list[tuple[Array, Array]]:
    """The best rotation and the best reflection for each of several guesses at the overlap."""
    spans = [cdist(part.points, part.points) for part in (first, second)]
    scale = max(span.mean() for span in spans)
    expression = cdist(first.profiles, second.profiles, "sqeuclidean")
    expression /= expression.mean() + 1e-12
    # Mass stands for area, so that a cropped section is matched to a part of the other and not spread over it.
    areas = np.array([len(part.points) * typical_spacing(KDTree(part.points)) ** 2 for part in (first, second)])
    areas /= areas.max()
    masses = [np.full(len(span), area / len(span)) for span, area in zip(spans, areas, strict=True)]

    motions = []
    for overlap in _OVERLAPS:
        for alpha in _SPATIAL_WEIGHTS:
            # POT hands `numItermax` to its inner solver too, which fails when it runs out.
            plan = partial_fused_gromov_wasserstein(
                expression,
                *(span / scale for span in spans),
                *masses,
                m=overlap * areas.min(),
                alpha=alpha,
                tol=1e-3,
                numItermax=10**6,
            )
            plan /= plan.sum()
            source, target = plan.sum(axis=1) @ first.points, plan.sum(axis=0) @ second.points
            left, _, right = np.linalg.svd((first.points - source).T @ plan @ (second.points - target))
            motions += [(turn, target - source @ turn) for turn in (left @ right, left * [1, -1] @ right)]
    return motions
