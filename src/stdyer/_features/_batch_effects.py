"""Batch effects, as one shift for each batch.

Centring a batch would erase its composition, and matching it to the others would move a lesion onto healthy tissue.
Two kinds of evidence tell a technical shift from biology without any search:

- Composition moves a batch's mean only along the patterns in which tissue varies. The rest of the mean is technical,
  and its size tells how much of the patterns may be technical too.
- Composition never pushes both ends of a batch's range out to the same side of the other batches' range.
"""

from dataclasses import dataclass

import numpy as np

from stdyer._mixture import kmeans
from stdyer._utils import Array, Config, group_means, subsample


@dataclass(frozen=True)
class BatchConfig(Config):
    """The constants of the batch correction."""

    units_per_batch: int = 4000
    n_landmarks: int = 96
    n_patterns: int = 20
    # The patterns of its own that new tissue may bring.
    n_new_patterns: int = 5
    # Along a pattern, a real batch effect has this many times the variance that it has elsewhere, for each unit of the
    # pattern's own variance.
    pattern_gain: float = 6.0
    # The most variance that composition gives the mean of a broad batch, as a share of the variance in space.
    max_composition: float = 0.5
    # A batch is narrow up to the first share of the tissue's variance, and broad from the second.
    breadth: tuple[float, float] = (0.25, 0.55)
    # Over this range of numbers, the batches' own spread starts to show what is composition, and a batch must be
    # broader, by this much, to be held to the middle.
    many_batches: tuple[int, int] = (5, 12)
    extra_breadth: float = 0.5
    end_quantile: float = 0.05
    # Kinds of cell clump, so the mean of a batch is this much noisier than that of independent units.
    clumping: float = 2.0


@dataclass(frozen=True)
class Moments:
    """Of each batch's scaled genes, seen along orthonormal `patterns` (genes by patterns).

    `variance` is that of a gene within a batch. `spread` is that of each pattern, and `spatial` is, for each batch,
    the part of it that neighbours share. `differences` are the main directions in which the batches differ.
    """

    sizes: Array
    means: Array
    variance: float
    patterns: Array
    spread: Array
    spatial: Array
    differences: Array
    spatial_in_differences: Array


def estimate_offsets(moments: Moments, config: BatchConfig) -> tuple[Array, float]:
    """The technical part of each batch's mean, and the batch variance as a share of a gene's variance."""
    n_genes, n_patterns = moments.patterns.shape
    along = moments.means @ moments.patterns
    rest = moments.means - along @ moments.patterns.T
    unit_noise = max(n_genes * moments.variance - moments.spread.sum(), 0) / (n_genes - n_patterns)
    noise = config.clumping * unit_noise / moments.sizes.clip(1)
    shared = np.zeros_like(rest)
    if len(rest) >= config.many_batches[0]:
        rest -= _explained_by_composition(rest, along)
        composition, shared = _split_differences(rest, moments)
        rest -= composition
    excess = (rest**2).sum(axis=1) / (n_genes - n_patterns) - noise
    batch_variance = max(float(np.median(excess[moments.sizes > 0])), 0) + 1e-9

    # A narrow batch, such as a core, may lie anywhere in the tissue. A broad one cannot lie far from the middle.
    spatial = np.average(moments.spatial, axis=0, weights=moments.sizes).clip(1e-9)
    broad = breadth(moments.spatial.sum(axis=1), spatial.sum() + along.var(axis=0).sum(), config)[:, None]
    technical = batch_variance * (1 + broad * config.pattern_gain * moments.spread / moments.variance)
    # In each direction, composition has the variance between batches that the batch effect does not explain.
    scaled = along / np.sqrt(technical)
    strengths, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
    kept = scaled @ axes * (1 - 1 / strengths.clip(1)) @ axes.T * np.sqrt(technical)
    limit = config.max_composition * spatial
    bounded = along * limit / (limit + technical)
    kept += broad * (np.where(np.abs(bounded) < np.abs(kept), bounded, kept) - kept)
    rest = shared + (rest - shared) * (batch_variance / (batch_variance + noise))[:, None]
    return (along - kept) @ moments.patterns.T + rest, batch_variance / moments.variance


def _explained_by_composition(rest: Array, along: Array) -> Array:
    """Patterns found within small batches are imprecise, so some composition leaks into the `rest`.

    It is what the other batches predict from a batch's place `along` the patterns, by ridge regression.
    """
    n_batches, best = len(rest), np.zeros_like(rest)
    rest, along = rest - rest.mean(axis=0), along - along.mean(axis=0)
    basis, strengths, _ = np.linalg.svd(along, full_matrices=False)
    strengths = strengths**2 * n_batches / ((strengths**2).sum() + 1e-12)
    for ridge in (0.1, 0.3, 1, 3, 10):
        weighted = basis * strengths / (strengths + ridge)
        leverage = ((weighted * basis).sum(axis=1) + 1 / n_batches).clip(max=0.99)
        left_out = (rest - weighted @ (basis.T @ rest)) * ((1 - 1 / n_batches) / (1 - leverage))[:, None]
        if (left_out**2).sum() < ((rest - best) ** 2).sum():
            best = rest - left_out
    return best


def _split_differences(rest: Array, moments: Moments) -> tuple[Array, Array]:
    """The parts of `rest` in the batches' main differences that are, and that are not, also found within batches.

    A shared batch effect, such as that of a slide, is as strong a difference as composition, but is not found there.
    """
    places = moments.means @ moments.differences
    between = (places**2).mean(axis=0) + 1e-12
    ratios = np.average(moments.spatial_in_differences, axis=0, weights=moments.sizes).clip(0) / between
    # The weakest difference is taken for the batch effect that each batch has of its own.
    clear = (1 - between[: len(rest) - 1].min() / between).clip(0) * (np.arange(len(between)) < len(rest) - 1)
    if not (clear * ratios).any():
        return np.zeros_like(rest), np.zeros_like(rest)
    usual = np.average(ratios, weights=clear * np.sqrt(between))
    places /= np.sqrt(between * len(places))
    found = (ratios / usual).clip(max=1) ** 2
    return places * clear * found @ (places.T @ rest), places * clear * (1 - found) @ (places.T @ rest)


def breadth(own: Array, whole: float, config: BatchConfig) -> Array:
    """From 0 for a batch with little of the `whole` tissue's variance, to 1."""
    extra = np.interp(len(own), config.many_batches, (0, config.extra_breadth))
    return np.interp(own / (whole + 1e-12) - extra, config.breadth, (0, 1))


@dataclass(frozen=True)
class BatchModel:
    """Each fitted batch's mean factors and their shift, and typical profiles of the corrected tissue.

    A shift's `uncertainty` is its standard deviation, as a share of that of the factors. The last column of
    `landmarks` is their share of the tissue.
    """

    config: BatchConfig
    landmarks: Array
    means: Array
    shifts: Array
    uncertainty: Array

    @classmethod
    def fit(
        cls, means: Array, profiles: list[Array], shifts: Array, variance: float, config: BatchConfig
    ) -> "BatchModel":
        """Complete the `shifts` of batches, of which `profiles` are samples. `variance` is the batch variance."""
        shifts, uncertainty = _nest(profiles, shifts, variance, None, config)
        corrected = np.concatenate([own - shift for own, shift in zip(profiles, shifts, strict=True)])
        return cls(config, _find_landmarks(corrected, config.n_landmarks), means, shifts, uncertainty)

    def reach(self, means: Array) -> Array:
        """How far the shift of a batch with these mean factors can lie from that of the most similar fitted one.

        The batch effect between two batches is hardly larger than the whole difference of their means.
        """
        return 2 * self._differences(means).min(axis=1)

    def transform(self, means: Array, profiles: list[Array], shifts: Array, variance: float) -> tuple[Array, Array]:
        """The completed `shifts` of any batches, and their uncertainty."""
        counts = np.ceil(1000 * self.landmarks[:, -1]).astype(int)
        reference = np.repeat(self.landmarks[:, :-1], counts, axis=0)
        shifts, uncertainty = _nest(profiles, shifts, variance, reference, self.config)
        similar, reach = self._differences(means).argmin(axis=1), self.reach(means)
        departures = shifts - self.shifts[similar]
        freedom = (reach / (np.linalg.norm(departures, axis=1) + 1e-12)).clip(max=1)
        known = self.uncertainty[similar]
        return self.shifts[similar] + freedom[:, None] * departures, known + (uncertainty - known).clip(-reach, reach)

    def _differences(self, means: Array) -> Array:
        return np.linalg.norm(means[:, None] - self.means, axis=2)


def _nest(
    profiles: list[Array], shifts: Array, variance: float, reference: Array | None, config: BatchConfig
) -> tuple[Array, Array]:
    """Move each batch, by as little as will do, until its range holds that of the others or lies within it.

    The others are the `reference`, or else the other batches. Only a broad batch has a range that proves anything,
    and only it has a certain shift.
    """
    filled = [batch for batch, own in enumerate(profiles) if len(own)]
    start, shifts = shifts, shifts.astype(np.float32)
    uncertainty = np.zeros(len(profiles), np.float32)
    if variance <= 0 or len(filled) + (reference is not None) < 2:
        return shifts, uncertainty
    samples = [subsample(profiles[batch], 1000, np.random.default_rng(0)) for batch in filled]
    tissue = np.concatenate([own - shifts[batch] for batch, own in zip(filled, samples, strict=True)])
    deviations = (tissue if reference is None else reference).std(axis=0)
    broad = breadth(np.array([own.var(axis=0).sum() for own in samples]), (deviations**2).sum(), config)
    prior = np.sqrt(config.pattern_gain * variance)
    uncertainty[filled] = prior * (1 - broad)
    quantiles, rate = [config.end_quantile, 1 - config.end_quantile], 1 - (reference is None) / len(filled)
    for step in range(8):
        moved = [own - shifts[batch] for batch, own in zip(filled, samples, strict=True)]
        centres = np.stack([own.mean(axis=0) for own in moved])
        centres -= centres.mean(axis=0) if reference is None else reference.mean(axis=0)
        # In turn along the directions in which the batches differ, and along the factors.
        axes = np.linalg.svd(centres, full_matrices=False)[2].T if step % 2 == 0 else np.eye(len(deviations))
        low, high = np.stack([np.quantile(own @ axes, quantiles, axis=0) for own in moved], axis=1)
        ends = (_outer(low), -_outer(-high)) if reference is None else np.quantile(reference @ axes, quantiles, axis=0)
        displaced = np.median([low - ends[0], high - ends[1], np.zeros_like(low)], axis=0)
        shifts[filled] += rate * broad[:, None] * displaced @ axes.T
        shifts = (start + (shifts - start).clip(-3 * prior * deviations, 3 * prior * deviations)).astype(np.float32)
    return shifts, uncertainty


def _outer(low: Array) -> Array:
    """For each batch, the lower quartile of the other batches' `low` ends; their lowest, where there are few."""
    ordered, rank = np.sort(low, axis=0), (len(low) - 2) // 4
    return np.where(low <= ordered[rank], ordered[rank + 1], ordered[rank])


def _find_landmarks(profiles: Array, n_landmarks: int) -> Array:
    rng = np.random.default_rng(0)
    profiles = subsample(profiles, 100 * n_landmarks, rng)
    labels = kmeans(profiles, int(np.clip(len(profiles) // 20, 1, n_landmarks)), rng)
    shares = np.bincount(labels) / len(labels)
    return np.column_stack([group_means(profiles, labels, len(shares)), shares])[shares > 0].astype(np.float32)
