"""The partition of a guided fit: the user's labels, carried to the other training units."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import softmax

from stdyer._input import Guide, Layout
from stdyer._mixture import fit_mixture, one_hot, squared_distances
from stdyer._utils import Array, Config, blocks, cross_count, group_means, group_rows, subsample, thread_map

from ._consensus import Partition
from ._levels import quick_mixtures
from ._views import Views


@dataclass(frozen=True)
class GuideConfig(Config):
    """How labels spread."""

    # The wide views, in spacings of the units, and the weights of the fine, the narrow and each wide one.
    widths: tuple[float, ...] = (2.0, 4.0, 8.0)
    view_weights: tuple[float, ...] = (0.3, 0.8, 0.7, 0.7, 0.5)
    max_examples: int = 1000
    # How far a label's place counts, in sides of a mean domain.
    reach: float = 1.0
    # The variance of a label's error. It lets a wrong one be outvoted.
    noise: float = 0.15
    # Past this number, a name's labels together count no more than those of the rarest name.
    enough_labels: int = 10
    # Turns the regression's outputs into log-odds.
    sharpness: float = 10.0
    # The weight of a mixture's opinion beside that of the regression.
    trust: float = 0.35
    factor_shares: tuple[float, ...] = (0.5, 1.0)
    shrinkage: float = 0.1
    # The power of the mixtures' weights: while they find each name's extent, and in the last step.
    prior_powers: tuple[float, float] = (1.5, 3.5)
    # A cluster is labelled if it has this share of a name's labels, or if this share of it has the name.
    support: float = 0.15
    n_seeds: int = 20


@dataclass(frozen=True)
class _Regression:
    """Kernel regression over the training units. Two are alike by their `profiles`, and more so if they lie close."""

    profiles: Array
    places: Array
    sections: Array
    noise: float

    def __call__(self, examples: Array, targets: Array, *, by_place: bool, crowding: Array | float = 1) -> Array:
        """Every unit's value, from the `targets` of the `examples`, each of which counts as one over its `crowding`."""

        def kernel(rows: Array | slice) -> Array:
            alike = np.exp(-np.sqrt(squared_distances(self.profiles[rows], self.profiles[examples])))
            if by_place:
                near = np.exp(-np.sqrt(squared_distances(self.places[rows], self.places[examples])))
                alike *= (1 + near * (self.sections[rows, None] == self.sections[examples])) / 2
            return alike

        errors = self.noise * crowding * np.eye(len(examples))
        weights = np.linalg.solve(kernel(examples) + errors, targets).astype(np.float32)
        return np.vstack(thread_map(lambda rows: kernel(rows) @ weights, blocks(len(self.profiles), 1024)))


def follow_guide(
    views: Views,
    wide: list[Array],
    places: Layout,
    guide: Guide,
    n_domains: int,
    rng: np.random.Generator,
    config: GuideConfig,
) -> Partition:
    """All but `n_domains` describe the training units. Their `places` are in sides of a mean domain."""

    def normalised(view: Array) -> Array:
        view = views.shrink(view - view.mean(axis=0))
        return (view - view.mean(axis=0)) / np.sqrt((view**2).sum(axis=1).mean() + 1e-12, dtype=np.float32)

    scales = [views.fine, views.narrow if views.is_wide else views.layered[1], *wide]
    weights = np.array(config.view_weights[: len(scales)], np.float32)
    profiles = np.hstack(
        [w * normalised(view) for w, view in zip(weights / np.linalg.norm(weights), scales, strict=True)]
    )
    regress = _Regression(profiles, (places.coords / config.reach).astype(np.float32), places.sections, config.noise)
    known = guide.codes >= 0
    if guide.before is not None and n_domains == len(guide.names):
        soft, typical = _spread_edits(regress, guide.codes, guide.before, rng, config), None
    else:
        codes = guide.codes.copy()
        if guide.before is not None:  # A few units stand for each earlier domain, and the rest are free.
            anchors = _anchors(guide.codes, guide.before, rng, config)
            codes[anchors] = guide.before[anchors].argmax(axis=1)
        codes, typical = _seed_unnamed_tissue(views, codes, len(guide.names), n_domains, rng, config)
        widths = [max(2, round(share * views.own.shape[1])) for share in config.factor_shares]
        spaces = [normalised(view[:, :n]) for view in (views.layered[1], views.fine, views.own) for n in widths]
        soft = _spread_labels(regress, spaces, codes, n_domains, rng, config)
    soft[known] = one_hot(guide.codes[known], n_domains)
    return Partition(soft, soft.copy(), known=known, typical=typical).balanced(views.config.small_share)


def _examples(codes: Array, size: int, rng: np.random.Generator) -> Array:
    """Up to `size` labelled rows, shared equally among the names."""
    groups = group_rows(codes + 1)[1:]
    return np.concatenate([subsample(rows, max(3, size // len(groups)), rng) for rows in groups])


def _anchors(codes: Array, before: Array, rng: np.random.Generator, config: GuideConfig) -> Array:
    """A few rows of each earlier domain that were not edited."""
    return _examples(np.where(codes < 0, before.argmax(axis=1), -1), config.n_seeds * before.shape[1], rng)


def _spread_labels(
    regress: _Regression,
    spaces: list[Array],
    codes: Array,
    n_domains: int,
    rng: np.random.Generator,
    config: GuideConfig,
) -> Array:
    """Regression says what each name looks like, mixtures find its extent, and the labels then mend their errors.

    Place counts only in the last step. Before it, one stroke would claim all the tissue around it.
    """
    examples = _examples(codes, config.max_examples, rng)
    targets, held = one_hot(codes[examples], n_domains), 1e3 * one_hot(codes + 1, n_domains + 1)[:, 1:]
    sizes = np.bincount(codes[examples])[codes[examples]]
    crowding = (sizes / max(config.enough_labels, sizes.min())).clip(1)

    def settle(
        points: Array, start: Array, prior: Array, n_steps: int, prior_power: float, evidence: float = 1
    ) -> Array:
        """The last step is not held to the labels, so that it shows where the mixture disagrees with them."""
        mixture = partial(fit_mixture, shrinkage=config.shrinkage, prior_power=prior_power, evidence=evidence)
        settled = mixture(points, softmax(start + held, axis=1), n_domains, prior=prior + held, n_steps=n_steps - 1)
        return mixture(points, settled, n_domains, prior=prior, n_steps=1)

    odds = config.sharpness * regress(examples, targets - 1 / n_domains, by_place=False, crowding=crowding)
    mixtures = thread_map(
        lambda points: settle(points, 2 * odds, odds / 4, prior_power=config.prior_powers[0], n_steps=8), spaces
    )
    expected = config.trust * np.mean(mixtures, axis=0) + (1 - config.trust) / n_domains
    mended = expected + regress(examples, targets - expected[examples], by_place=True, crowding=crowding)
    odds = config.sharpness * mended
    return settle(regress.profiles, odds, odds, prior_power=config.prior_powers[1], n_steps=2, evidence=config.trust)


def _spread_edits(
    regress: _Regression, codes: Array, before: Array, rng: np.random.Generator, config: GuideConfig
) -> Array:
    """An earlier result, changed where units are like the edited ones and unlike those that were left alone."""
    edits = _examples(codes, config.max_examples // 2, rng)
    others = _anchors(codes, before, rng, config)
    changes = one_hot(codes[edits], before.shape[1]) - before[edits]
    targets = np.vstack([changes, np.zeros_like(before[others])])
    soft = (before + regress(np.concatenate([edits, others]), targets, by_place=True)).clip(1e-6)
    return soft / soft.sum(axis=1, keepdims=True)


def _seed_unnamed_tissue(
    views: Views, codes: Array, n_names: int, n_domains: int, rng: np.random.Generator, config: GuideConfig
) -> tuple[Array, Array]:
    """`codes` with a few units for each further domain, and which units lie in clusters that have labels."""
    rows = np.union1d(subsample(np.arange(len(codes)), views.config.join_units, rng), _examples(codes, 1000, rng))
    sample, codes = views.select(rows), codes.copy()
    numbers = range(min(n_domains + 2, len(rows)), n_domains - 1, -1)
    found = quick_mixtures(sample, numbers, min(len(rows), 2 * n_domains + 20), rng)
    mixtures, points = [labels for own in found for labels in own], sample.shrink(sample.smooth)

    def labelled_parts(clusters: Array, n_named: int) -> Array:
        counts = cross_count(codes[rows], clusters, (n_named, clusters.max() + 1))
        return counts >= config.support * np.minimum(counts.sum(axis=1)[:, None], np.bincount(clusters)).clip(1)

    def novelty(clusters: Array, n_named: int) -> Array:
        """Of each unit's cluster: how much it would explain beside what has been labelled."""
        parts, known = labelled_parts(clusters, n_named), codes[rows] >= 0
        cells = np.ravel_multi_index((codes[rows][known], clusters[known]), parts.shape)
        named = group_means(points[known], cells, parts.size)[parts.ravel()]
        distances = squared_distances(group_means(points, clusters, parts.shape[1]), named).min(axis=1, initial=1e9)
        return (distances * np.sqrt(np.bincount(clusters)) * np.where(parts.any(axis=0), 0.1, 1))[clusters]

    for domain in range(n_names, n_domains):
        novelties = np.array([novelty(clusters, domain) for clusters in mixtures])
        # The mixtures vote on a place, and the one that finds it most novel says what belongs to it.
        agreed = novelties.mean(axis=0) * (codes[rows] < 0)
        if not agreed.any():
            break
        clusters = mixtures[novelties[:, agreed.argmax()].argmax()]
        members = np.flatnonzero((clusters == clusters[agreed.argmax()]) & (codes[rows] < 0))
        core = members[agreed[members] >= np.median(agreed[members])]
        codes[rows[subsample(core, max(config.n_seeds, int(np.median(np.bincount(codes[codes >= 0])))), rng)]] = domain
    support = np.mean([labelled_parts(own, n_domains).sum(axis=0)[own] > 0 for own in mixtures], axis=0)
    return codes, rows[(support >= 0.5) | (codes[rows] >= 0)]
