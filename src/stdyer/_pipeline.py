"""The method from end to end: graph, features, partition, network, confidence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from stdyer._colors import domain_colors
from stdyer._confidence import ConfidenceConfig, ConfidenceModel
from stdyer._features import BatchConfig, FeatureConfig, FeatureModel, Features
from stdyer._graph import Graph, GraphConfig, Neighborhood, build_graph
from stdyer._input import Source, Tissue
from stdyer._log import logger, warn
from stdyer._mixture import one_hot
from stdyer._networks import Attribution, Network, attribute
from stdyer._partition import (
    PaperConfig,
    PartitionConfig,
    Views,
    choose_n_domains,
    cluster_communities,
    cluster_embedding,
    cluster_factors,
)
from stdyer._refine import RefineConfig, refine
from stdyer._settings import MAX_DOMAINS, Settings
from stdyer._utils import Array, check_count, check_memory, subsample
from stdyer.train._data import TrainingSet
from stdyer.train._runner import Runner

_MIN_UNITS = 10


@dataclass(frozen=True)
class Constants:
    """The config of each stage. A fitted pipeline keeps those that it predicts with."""

    graph: GraphConfig = GraphConfig()
    features: FeatureConfig = FeatureConfig()
    batches: BatchConfig = BatchConfig()
    partition: PartitionConfig = PartitionConfig()
    paper: PaperConfig = PaperConfig()
    refinement: RefineConfig = RefineConfig()
    confidence: ConfidenceConfig = ConfidenceConfig()


@dataclass(frozen=True)
class Prediction:
    """The results for the units of the tissue that `features` describe.

    `trust` is the part of the confidence that rests on the batch correction. `columns` says which column of the
    probabilities each of the model's domains went into.
    """

    features: Features
    probabilities: Array
    confidence: Array
    trust: Array
    embedding: Array
    columns: Array

    @property
    def labels(self) -> Array:
        """Each unit's likeliest domain."""
        return self.probabilities.argmax(axis=1)

    def in_rows(self, name: str) -> Array:
        """One of the results in the rows of the user's table, with zeros off the tissue."""
        return self.features.tissue.spread(getattr(self, name), 0)

    def merged(self, columns: Array) -> "Prediction":
        """With each domain's probability added to the column that `columns` names for it."""
        return replace(self, probabilities=self.probabilities @ one_hot(columns, columns.max() + 1), columns=columns)


@dataclass(frozen=True)
class Prepared:
    """A tissue after the first two stages, and the views of its training `units` from which the third starts."""

    neighborhood: Neighborhood
    feature_model: FeatureModel
    graph: Graph
    features: Features
    units: Array
    candidates: Array
    views: Views


def prepare(
    tissue: Tissue, settings: Settings, rng: np.random.Generator, constants: Constants = Constants()
) -> Prepared:
    """Link the units, fit their features, and choose the size of a neighbourhood."""
    graph = build_graph(tissue, settings, constants.graph)
    feature_model, features = FeatureModel.fit(tissue, graph, settings, rng, constants.features, constants.batches)
    units = subsample(np.flatnonzero(~features.empty), settings.max_training_units, rng)
    weighted = features.factors * feature_model.projection.agreement**0.25
    neighborhood = Neighborhood.fit(graph, weighted, units, settings, constants.graph)
    del weighted
    graph = neighborhood.narrow(graph)
    candidates = neighborhood.candidates(graph, units, features.empty)
    views = Views.of(features, graph, units, candidates, neighborhood.n_nearest, constants.partition)
    return Prepared(neighborhood, feature_model, graph, features, units, candidates, views)


@dataclass(frozen=True)
class Pipeline:
    """The fitted stages.

    `outputs` lists the network's outputs that are domains, from the largest down. `evidence` scores each number of
    domains, if that was chosen. `source` says where the fitted data kept its inputs.
    """

    source: Source
    neighborhood: Neighborhood
    features: FeatureModel
    network: Network
    refinement: RefineConfig
    confidence: ConfidenceModel
    outputs: Array
    colors: Array
    evidence: pd.DataFrame | None

    @classmethod
    def fit(
        cls,
        tissue: Tissue,
        n_domains: int | None,
        network: Network,
        runner: Runner,
        rng: np.random.Generator,
        constants: Constants = Constants(),
    ) -> tuple["Pipeline", Prediction, Array]:
        """The fitted pipeline, its prediction for `tissue`, and the units that it was trained on."""
        settings = network.settings
        check_task(tissue, n_domains, settings)

        # Graph and features
        prepared = prepare(tissue, settings, rng, constants)
        graph, features, units, views = prepared.graph, prepared.features, prepared.units, prepared.views
        if len(units) < max(_MIN_UNITS, n_domains or 0):
            raise ValueError(
                f"Only {len(units)} units can be trained on, which is too few. Check that the units have counts, "
                "and lower `n_domains` or raise `max_training_units`."
            )
        genes = prepared.feature_model.genes
        logger.info(
            f"{tissue.matrix.origin} read as {genes.kind}; using {len(genes.names)} features "
            f"and up to {graph.width} neighbours"
        )

        # Partition. Each step has its own random numbers, so a chosen number gives the fit of that number.
        choice_rng, partition_rng, network_rng = rng.spawn(3)
        n_domains, evidence = (int(n_domains), None) if n_domains else choose_n_domains(views, choice_rng)
        data = TrainingSet(features.inputs(settings), graph.neighbors, graph.layout, units, prepared.candidates)
        network.build(data.inputs.width, n_domains, prepared.neighborhood.n_nearest, int(network_rng.integers(2**62)))
        if network.starts_from_embedding:
            embedding = network.pretrain(data, runner, network_rng)
            partition = cluster_embedding(settings.start, embedding, views, n_domains, partition_rng)
        elif settings.start == "community":
            partition = cluster_communities(data.inputs, graph.layout, units, n_domains, partition_rng, constants.paper)
        else:
            partition = cluster_factors(views, n_domains, partition_rng)

        # Network
        network.fit(data, partition, runner, network_rng)
        probabilities, embedding = network.predict(data.inputs, graph, np.arange(n_domains))
        if not (found := np.bincount(probabilities.argmax(axis=1), minlength=n_domains) > 0).all():
            warn(f"The data supports only {found.sum()} of the {n_domains} domains, so that many are returned.")
            probabilities = network.predict(data.inputs, graph, np.flatnonzero(found))[0]
        del data
        probabilities = refine(settings.refinement, probabilities, graph, constants.refinement)
        order = np.argsort(-np.bincount(probabilities.argmax(axis=1)), kind="stable")
        outputs, probabilities = np.flatnonzero(found)[order], probabilities.take(order, axis=1)
        labels = probabilities.argmax(axis=1)

        # Confidence
        votes = runner.agree(partition.votes).take(outputs, axis=1)
        confidence = ConfidenceModel.fit(
            graph.mean(features.factors, units), votes, labels[units], constants.confidence
        )

        colors = np.array(domain_colors(graph.layout, labels, len(outputs)))
        stages = prepared.neighborhood, prepared.feature_model, network, constants.refinement, confidence
        pipeline = cls(tissue.source, *stages, outputs, colors, evidence)
        return pipeline, pipeline._prediction(graph, features, probabilities, embedding), units

    @property
    def settings(self) -> Settings:
        """Those that it was fitted with."""
        return self.network.settings

    def transform(self, tissue: Tissue) -> tuple[Graph, Features]:
        """The graph and the features of any tissue."""
        graph = build_graph(tissue, self.settings, self.neighborhood.config)
        features = self.features.transform(tissue, graph)
        return self.neighborhood.narrow(graph), features

    def predict(self, tissue: Tissue) -> Prediction:
        """Label any tissue."""
        graph, features = self.transform(tissue)
        probabilities, embedding = self.network.predict(features.inputs(self.settings), graph, np.sort(self.outputs))
        # The paper's refinement depends on the order of the columns, so it sees the one that it saw in the fit.
        probabilities = refine(self.settings.refinement, probabilities, graph, self.refinement)
        probabilities = probabilities.take(np.argsort(np.argsort(self.outputs)), axis=1)
        return self._prediction(graph, features, probabilities, embedding)

    def _prediction(self, graph: Graph, features: Features, probabilities: Array, embedding: Array) -> Prediction:
        trust = self.confidence.trust(features).astype(np.float32)[
            features.tissue.batches, probabilities.argmax(axis=1)
        ]
        confidence = self.confidence(features, graph, probabilities) * trust
        return Prediction(features, probabilities, confidence, trust, embedding, np.arange(len(self.outputs)))

    def explain(self, tissue: Tissue, members: list[Array], domains: Array, n_steps: int) -> Attribution:
        """The genes behind each group of units in `members`. `domains[g]` marks the domains that make group g up."""
        graph, features = self.transform(tissue)
        baselines = self.confidence.means @ self.features.projection.patterns.T
        return attribute(self.network, features, graph, self.outputs, baselines, members, domains, n_steps)

    def elbo(self, tissue: Tissue, units: Array) -> Array:
        """The evidence lower bound of each of `units`."""
        graph, features = self.transform(tissue)
        return self.network.elbo(features.inputs(self.settings), graph, units)

    def denoise(self, tissue: Tissue, units: Array, gene_list: Sequence[str] | None) -> pd.DataFrame:
        """The network's reconstruction of `units`, on the scale of the normalised genes."""
        genes = self.features.genes
        columns = genes.positions(gene_list)
        check_memory(4 * len(columns) * len(units), "Denoising without a short `gene_list`")
        graph, features = self.transform(tissue)
        inputs = features.inputs(self.settings)
        if self.settings.reads_genes:
            values = self.network.reconstruct(inputs, graph.neighbors, units, columns)
        else:
            values = self.network.reconstruct(inputs, graph.neighbors, units) @ features.projection.patterns[columns].T
        values *= genes.std[columns]
        values += genes.mean[columns]
        if features.reader.kinds.main.is_expression:
            values.clip(0, out=values)
        return pd.DataFrame(values, columns=genes.names[columns])


def check_task(tissue: Tissue, n_domains: int | None, settings: Settings) -> None:
    """Refuse at once what cannot be fitted."""
    if tissue.n_units < _MIN_UNITS:
        raise ValueError(f"The data has {tissue.n_units} units, and at least {_MIN_UNITS} are needed.")
    if n_domains is not None:
        check_count("n_domains", n_domains, 2, min(MAX_DOMAINS, tissue.n_units))
    preset_neighbors = settings.paper.get("n_neighbors")
    if tissue.user_graph is not None and (settings.radius or settings.n_neighbors not in (None, preset_neighbors)):
        raise ValueError("`n_neighbors` and `radius` build a graph, but `connectivity_key` names one. Pass either.")
    per_unit = 3 * settings.n_factors + (settings.n_neighbors or 18) + settings.n_latent + 3 * (n_domains or 10) + 20
    check_memory(4 * per_unit * tissue.n_units, f"Labelling {tissue.n_units} units")
