"""The steps that a guided fit adds to the pipeline."""

from itertools import count, islice

import numpy as np
from scipy.spatial import KDTree

from stdyer._features import Features
from stdyer._graph import Graph, unit_spacing, wide_mean
from stdyer._input import Guide, Layout
from stdyer._mixture import one_hot
from stdyer._partition import GuideConfig, Partition, Views, follow_guide
from stdyer._utils import Array, blocks, group_means, group_rows, subsample, thread_map

_LABELS_PER_NAME = 200
_N_NEAREST = 4


def check_guide(guide: Guide, n_domains: int | None) -> None:
    """Refuse a number that leaves no room for the names."""
    if n_domains is not None and n_domains < len(guide.names):
        raise ValueError(f"`n_domains={n_domains}` is less than the {len(guide.names)} names in `labels_key`.")
    if (n_domains or 2) - len(guide.names) > (guide.codes < 0).sum():
        raise ValueError("Every unit has a label, so none is left for a further domain. Set some labels to missing.")


def with_labelled(units: Array, guide: Guide, empty: Array, rng: np.random.Generator) -> Array:
    """The training `units`, and enough of those with each name."""
    labelled = group_rows(np.where(empty, 0, guide.codes + 1), len(guide.names) + 1)[1:]
    lacking = [name for name, own in zip(guide.names, labelled, strict=True) if not len(own)]
    if lacking and guide.before is None:
        raise ValueError(
            f"Nothing can be learnt of {lacking}: their units have no counts, or are small bins that other labels "
            "outvote. Label more units."
        )
    return np.union1d(units, np.concatenate([subsample(own, _LABELS_PER_NAME, rng) for own in labelled]))


def domain_names(given: list[str], n_domains: int) -> list[str]:
    """The user's names, and free numbers for the further domains."""
    free = (str(number) for number in count() if str(number) not in given)
    return [*given, *islice(free, n_domains - len(given))]


def guided_partition(
    graph: Graph,
    features: Features,
    units: Array,
    views: Views,
    guide: Guide,
    n_domains: int,
    rng: np.random.Generator,
    config: GuideConfig,
) -> Partition:
    """Spread the labels over the training `units`."""
    layout, spacing = graph.layout.select(units), unit_spacing(graph.layout)
    area = np.median(np.bincount(graph.layout.sections)[layout.sections]) / n_domains
    widths = [width for width in config.widths if 4 * np.pi * width**2 < 3 * area]
    means = thread_map(lambda w: wide_mean(features.factors, graph.parts, w * spacing, ~features.empty), widths)
    centres = group_means(layout.coords, layout.sections, layout.sections.max() + 1)
    places = Layout((layout.coords - centres[layout.sections]) / (spacing * np.sqrt(area)), layout.sections, [])
    wide = [mean.around(graph, units) for mean in means]
    return follow_guide(views, wide, places, guide.select(units), n_domains, rng, config)


def place_labels(probabilities: Array, partition: Partition, layout: Layout, units: Array, guide: Guide) -> Array:
    """Add what only the labels' places could tell, which the network does not see.

    That is where the partition differs from it on the nearest training `units`. An edited result is the base instead.
    """
    if guide.before is not None and guide.before.shape == probabilities.shape:
        probabilities = guide.before.astype(np.float32)
    differences, placed = partition.labels - probabilities[units], probabilities.copy()
    trained = group_rows(layout.sections[units], layout.sections.max() + 1)
    for rows, own in zip(layout.rows(), trained, strict=True):
        tree, nearest = KDTree(layout.coords[units[own]]), range(1, min(_N_NEAREST, len(own)) + 1)
        for block in blocks(len(rows) if len(own) else 0, 2**18):
            near = tree.query(layout.coords[rows[block]], nearest, workers=-1)[1]
            placed[rows[block]] += sum(differences[own[column]] for column in near.T) / len(nearest)
    placed.clip(1e-6, out=placed)
    return placed / placed.sum(axis=1, keepdims=True)


def keep_labels(probabilities: Array, guide: Guide) -> None:
    """Give the labelled units their labels."""
    known = np.flatnonzero(guide.codes >= 0)
    probabilities[known] = one_hot(guide.codes[known], probabilities.shape[1])
