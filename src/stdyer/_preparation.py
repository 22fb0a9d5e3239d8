"""The stages before the network: from a tissue to the labels that it is taught."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from stdyer._confidence import ConfidenceConfig
from stdyer._features import BatchConfig, FeatureConfig, FeatureModel, Features, Inputs
from stdyer._graph import (
    Graph,
    GraphConfig,
    IslandConfig,
    Islands,
    Neighborhood,
    WideMean,
    build_graph,
    unit_spacing,
    wide_mean,
)
from stdyer._guidance import guided_partition, with_labelled
from stdyer._input import Guide, Tissue, pool_bins
from stdyer._log import logger, warn
from stdyer._partition import (
    GuideConfig,
    PaperConfig,
    Partition,
    PartitionConfig,
    Views,
    choose_n_domains,
    choose_width,
    cluster_communities,
    cluster_embedding,
    cluster_factors,
)
from stdyer._refine import RefineConfig
from stdyer._settings import Settings
from stdyer._tree import TreeConfig
from stdyer._utils import Array, own_threads, subsample, thread_map


@dataclass(frozen=True)
class Constants:
    """The config of each stage. A fitted pipeline keeps those that it predicts with."""

    graph: GraphConfig = GraphConfig()
    islands: IslandConfig = IslandConfig()
    features: FeatureConfig = FeatureConfig()
    batches: BatchConfig = BatchConfig()
    partition: PartitionConfig = PartitionConfig()
    guide: GuideConfig = GuideConfig()
    paper: PaperConfig = PaperConfig()
    refinement: RefineConfig = RefineConfig()
    confidence: ConfidenceConfig = ConfidenceConfig()
    tree: TreeConfig = TreeConfig()


@dataclass(frozen=True)
class Prepared:
    """A tissue after the first two stages, and the views of its training `units` from which the third starts."""

    neighborhood: Neighborhood
    islands: Islands
    feature_model: FeatureModel
    graph: Graph
    features: Features
    units: Array
    candidates: Array
    views: Views
    guide: Guide | None


def prepare(
    tissue: Tissue,
    settings: Settings,
    rng: np.random.Generator,
    constants: Constants = Constants(),
    guide: Guide | None = None,
) -> Prepared:
    """Link the units, fit their features, set islands apart, and choose the size of a neighbourhood."""
    tissue = pool_bins(tissue, constants.features.min_counts)
    graph = build_graph(tissue, settings, constants.graph)
    feature_model, features = FeatureModel.fit(tissue, graph, settings, rng, constants.features, constants.batches)
    with own_threads():
        return _view(graph, feature_model, features, settings, rng, constants, guide)


def _view(
    graph: Graph,
    feature_model: FeatureModel,
    features: Features,
    settings: Settings,
    rng: np.random.Generator,
    constants: Constants,
    guide: Guide | None,
) -> Prepared:
    units = subsample(np.flatnonzero(~features.empty), settings.max_training_units, rng)
    if guide is not None:
        guide = guide.of_units(features.tissue)
        units = with_labelled(units, guide, features.empty, rng)
    islands = Islands.none(features.factors.shape[1], constants.islands)
    if graph.space is not None and settings.start == "consensus":
        islands = Islands.fit(features.factors, graph.neighbors, units, rng.spawn(1)[0], constants.islands)
    graph = graph.around(islands, features.factors)
    weighted = features.factors * feature_model.projection.agreement**0.25
    neighborhood = Neighborhood.fit(graph, weighted, units, settings, constants.graph)
    del weighted
    graph = neighborhood.narrow(graph)
    candidates = neighborhood.candidates(graph, units, features.empty)
    views = Views.of(features, graph, units, candidates, neighborhood.n_nearest, constants.partition)
    return Prepared(neighborhood, islands, feature_model, graph, features, units, candidates, views, guide)


def choose_number(prepared: Prepared, rng: np.random.Generator) -> tuple[int, pd.DataFrame]:
    """The number of domains, and the evidence for each candidate."""
    n_domains, evidence = choose_n_domains(prepared.views, rng)
    if prepared.feature_model.projection.is_spatial:
        return n_domains, evidence
    warn("Neighbours are no more alike than by chance: there is no spatial structure, and one domain is returned.")
    return 1, evidence


def choose_scale(prepared: Prepared, n_domains: int, settings: Settings, rng: np.random.Generator) -> Prepared:
    """Add a wide view of the tissue, where the user's radius asks for one or the domains are clearer in it."""
    graph, features, units, views = prepared.graph, prepared.features, prepared.units, prepared.views
    is_free = graph.space is not None and settings.n_neighbors is None and n_domains > 1
    if graph.radius is None and (not is_free or settings.reads_genes or settings.start != "consensus"):
        return prepared
    spacing = unit_spacing(graph.layout)

    @cache
    def means(width: float) -> WideMean:
        return wide_mean(features.factors, graph.parts, width * spacing, ~features.empty)

    if graph.radius is None:
        size = np.median(np.bincount(graph.layout.sections)[graph.layout.sections[units]])
        width = choose_width(views, lambda width: views.widened(graph, units, [means(width)]), n_domains, size, rng)
    else:
        width = graph.radius / 2 / spacing  # The Gaussian that is as wide as the disc.
    if not width:
        return prepared
    wide = thread_map(means, [width * scale for scale in views.config.wide_scales])
    return replace(
        prepared,
        neighborhood=replace(prepared.neighborhood, width=width),
        features=replace(features, wide=wide[0]),
        views=views.widened(graph, units, wide),
    )


def find_partition(
    prepared: Prepared,
    inputs: Inputs,
    embedding: Array | None,
    settings: Settings,
    n_domains: int,
    rng: np.random.Generator,
    constants: Constants,
) -> Partition:
    """The labels that the network is taught. `embedding` is that of a network that has been trained without any."""
    graph, units, views = prepared.graph, prepared.units, prepared.views
    if prepared.guide is not None and n_domains > 1:
        return guided_partition(graph, prepared.features, units, views, prepared.guide, n_domains, rng, constants.guide)
    if embedding is not None:
        return cluster_embedding(settings.start, embedding, views, n_domains, rng)
    if settings.start == "community":
        return cluster_communities(inputs, graph.layout, units, n_domains, rng, constants.paper)
    return cluster_factors(views, n_domains, rng)


def describe(prepared: Prepared) -> None:
    """Log what was read, and at which scale."""
    tissue, genes, width = prepared.features.tissue, prepared.feature_model.genes, prepared.neighborhood.width
    pooled = "" if tissue.pools is None else f", and summed over about {len(tissue.pools) / tissue.n_units:.0f} bins"
    wide = f", within a wide view of about {4 * np.pi * width**2:.0f} units" if width else ""
    logger.info(
        f"{tissue.matrix.origin} read as {genes.kind}{pooled}; using {len(genes.names)} features "
        f"and up to {prepared.graph.width} neighbours{wide}"
    )
