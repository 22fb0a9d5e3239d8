"""The method from end to end: graph, features, partition, network, confidence, tree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from stdyer._colors import domain_colors
from stdyer._confidence import ConfidenceModel
from stdyer._features import FeatureModel, Features
from stdyer._graph import (
    Graph,
    Islands,
    Neighborhood,
    build_graph,
    unit_spacing,
    wide_mean,
)
from stdyer._guidance import check_guide, domain_names, keep_labels, place_labels
from stdyer._input import Guide, Source, Tissue, pool_bins
from stdyer._log import warn
from stdyer._networks import Attribution, Explainer, Network
from stdyer._prediction import Prediction
from stdyer._preparation import Constants, Prepared, choose_number, choose_scale, describe, find_partition, prepare
from stdyer._refine import RefineConfig, refine
from stdyer._settings import MAX_DOMAINS, Settings
from stdyer._tree import Tree
from stdyer._utils import Array, check_count, check_memory, own_threads
from stdyer.train._data import TrainingSet
from stdyer.train._runner import Runner

_MIN_UNITS = 10


@dataclass(frozen=True)
class Pipeline:
    """The fitted stages.

    `outputs` lists the network's outputs that are domains: from the largest down, or in the order of a guide's
    `names`. `evidence` scores each number of domains, if that was chosen. `source` says where the fitted data kept its
    inputs.
    """

    source: Source
    neighborhood: Neighborhood
    islands: Islands
    features: FeatureModel
    network: Network
    refinement: RefineConfig
    confidence: ConfidenceModel
    tree: Tree
    outputs: Array
    names: Array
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
        guide: Guide | None = None,
        constants: Constants = Constants(),
    ) -> tuple["Pipeline", Prepared, Prediction]:
        """The fitted pipeline, the tissue as it was prepared, and the prediction for its units."""
        check_task(tissue, n_domains, network.settings, guide)
        prepared = prepare(tissue, network.settings, rng, constants, guide)
        if len(prepared.units) < max(_MIN_UNITS, n_domains or 0):
            raise ValueError(
                f"Only {len(prepared.units)} units can be trained on, which is too few. Check that the units have "
                "counts, and lower `n_domains` or raise `max_training_units`."
            )
        return cls._learn(prepared, n_domains, network, runner, rng, constants)

    @classmethod
    @own_threads()
    def _learn(
        cls,
        prepared: Prepared,
        n_domains: int | None,
        network: Network,
        runner: Runner,
        rng: np.random.Generator,
        constants: Constants,
    ) -> tuple["Pipeline", Prepared, Prediction]:
        """The stages after the graph and the features."""
        settings = network.settings

        # Partition. Each step has its own random numbers, so a chosen number gives the fit of that number.
        number_rng, partition_rng, network_rng, scale_rng, tree_rng = rng.spawn(5)
        guide = prepared.guide
        if guide is not None and len(guide.names) > 1:
            n_domains = n_domains or len(guide.names)
        n_domains, evidence = (int(n_domains), None) if n_domains else choose_number(prepared, number_rng)
        prepared = choose_scale(prepared, n_domains, settings, scale_rng)
        describe(prepared)
        graph, features, units, views = prepared.graph, prepared.features, prepared.units, prepared.views
        data = TrainingSet(features.inputs(settings), graph.neighbors, graph.layout, units, prepared.candidates)
        network.build(data.inputs.width, n_domains, prepared.neighborhood.n_nearest, int(network_rng.integers(2**62)))
        embedding = network.pretrain(data, runner, network_rng) if network.starts_from_embedding else None
        partition = find_partition(prepared, data.inputs, embedding, settings, n_domains, partition_rng, constants)

        # Network
        network.fit(data, partition, runner, network_rng)
        probabilities, embedding = network.predict(data.inputs, graph, np.arange(n_domains))
        del data
        if guide is not None:
            probabilities = place_labels(probabilities, runner.agree(partition), graph.layout, units, guide)
        outputs, probabilities = _settle_domains(probabilities, graph, guide, settings, constants.refinement)
        labels = probabilities.argmax(axis=1)

        # Confidence
        typical = slice(None) if partition.typical is None else partition.typical
        votes = runner.agree(partition.votes).take(outputs, axis=1)[typical]
        profiles = features.profiles(graph, units[typical])
        confidence = ConfidenceModel.fit(profiles, votes, labels[units[typical]], constants.confidence)

        # Tree
        inner = features.within(graph, labels)
        tree = Tree.fit(views, inner[units], labels[units], len(outputs), tree_rng, constants.tree)

        names = np.array(domain_names([] if guide is None else guide.names, len(outputs)))
        colors = np.array(domain_colors(graph.layout, labels, len(outputs)))
        stages = prepared.neighborhood, prepared.islands, prepared.feature_model, network, constants.refinement
        pipeline = cls(features.tissue.source, *stages, confidence, tree, outputs, names, colors, evidence)
        prediction = pipeline._prediction(graph, features, probabilities, labels, embedding, inner)
        if guide is not None:
            prediction.confidence[guide.codes >= 0] = 1
        return pipeline, prepared, prediction

    @property
    def settings(self) -> Settings:
        """Those that it was fitted with."""
        return self.network.settings

    def transform(self, tissue: Tissue) -> tuple[Graph, Features]:
        """The graph and the features of any tissue."""
        tissue = pool_bins(tissue, self.features.config.min_counts)
        graph = build_graph(tissue, self.settings, self.neighborhood.config)
        features = self.features.transform(tissue, graph)
        graph = graph.around(self.islands, features.factors)
        if self.neighborhood.width:
            radius = self.settings.radius
            width = radius / 2 if radius else self.neighborhood.width * unit_spacing(graph.layout)
            features = replace(features, wide=wide_mean(features.factors, graph.parts, width, ~features.empty))
        return self.neighborhood.narrow(graph), features

    def predict(self, graph: Graph, features: Features) -> Prediction:
        """Label the units of a transformed tissue."""
        probabilities, embedding = self._classify(graph, features)
        labels = probabilities.argmax(axis=1)
        return self._prediction(graph, features, probabilities, labels, embedding, features.within(graph, labels))

    def _classify(self, graph: Graph, features: Features) -> tuple[Array, Array]:
        probabilities, embedding = self.network.predict(features.inputs(self.settings), graph, np.sort(self.outputs))
        # The paper's refinement depends on the order of the columns, so it sees the one that it saw in the fit.
        probabilities = refine(self.settings.refinement, probabilities, graph, self.refinement)
        return probabilities.take(np.argsort(np.argsort(self.outputs)), axis=1), embedding

    def _prediction(
        self, graph: Graph, features: Features, probabilities: Array, labels: Array, embedding: Array, inner: Array
    ) -> Prediction:
        trust = self.confidence.trust(features).astype(np.float32)
        confidence = self.confidence(features, graph, probabilities, labels)
        confidence *= trust[features.tissue.batches, labels]
        splits = self.tree.descend(probabilities, inner)
        return Prediction(probabilities, confidence, embedding, splits, self.tree.domains[: len(self.outputs)])

    def explain(
        self, graph: Graph, features: Features, members: list[Array], nodes: Array, n_steps: int
    ) -> Attribution:
        """The genes behind each group of units in `members`. `nodes[g]` marks the nodes of a cut that make it up."""
        inner = None
        if nodes.shape[1] > len(self.outputs):
            inner = features.within(graph, self._classify(graph, features)[0].argmax(axis=1))
        return Explainer(self.network, self.outputs, self.tree, graph, features, inner).attribute(
            members, nodes, n_steps
        )

    def elbo(self, graph: Graph, features: Features, units: Array) -> Array:
        """The evidence lower bound of each of `units`."""
        return self.network.elbo(features.inputs(self.settings), graph, units)

    def denoise(self, graph: Graph, features: Features, units: Array, gene_list: Sequence[str] | None) -> pd.DataFrame:
        """The network's reconstruction of `units`, on the scale of the normalised genes."""
        genes = self.features.genes
        columns = genes.positions(gene_list)
        check_memory(4 * len(columns) * len(units), "Denoising without a short `gene_list`")
        inputs, patterns = features.inputs(self.settings), features.projection.patterns[columns].T
        if self.settings.reads_genes:
            values = self.network.reconstruct(inputs, graph.neighbors, units, columns)
        else:
            values = self.network.reconstruct(inputs, graph.neighbors, units, slice(len(patterns))) @ patterns
        values *= genes.std[columns]
        values += genes.mean[columns]
        if features.reader.kinds.main.is_expression:
            values.clip(0, out=values)
        return pd.DataFrame(values, columns=genes.names[columns])


def _settle_domains(
    probabilities: Array, graph: Graph, guide: Guide | None, settings: Settings, config: RefineConfig
) -> tuple[Array, Array]:
    """The outputs that are domains, the named ones first and then by size, and their refined probabilities."""
    n_outputs, n_named = probabilities.shape[1], 0 if guide is None else len(guide.names)
    found = np.bincount(probabilities.argmax(axis=1), minlength=n_outputs) > 0
    found[:n_named] = True
    if not found.all():
        warn(f"The data supports only {found.sum()} of the {n_outputs} domains, so that many are returned.")
        probabilities = probabilities[:, found] / probabilities[:, found].sum(axis=1, keepdims=True)
    if guide is None or guide.before is None:  # An edited result has been refined already.
        probabilities = refine(settings.refinement, probabilities, graph, config)
    if guide is not None:
        keep_labels(probabilities, guide)
    sizes = np.bincount(probabilities.argmax(axis=1), minlength=found.sum())
    order = np.append(np.arange(n_named), n_named + np.argsort(-sizes[n_named:], kind="stable"))
    return np.flatnonzero(found)[order], probabilities.take(order, axis=1)


def check_task(tissue: Tissue, n_domains: int | None, settings: Settings, guide: Guide | None = None) -> None:
    """Refuse at once what cannot be fitted."""
    if tissue.n_units < _MIN_UNITS:
        raise ValueError(f"The data has {tissue.n_units} units, and at least {_MIN_UNITS} are needed.")
    if n_domains is not None:
        check_count("n_domains", n_domains, 2, min(MAX_DOMAINS, tissue.n_units))
    if guide is not None:
        check_guide(guide, n_domains)
    preset_neighbors = settings.paper.get("n_neighbors")
    if tissue.user_graph is not None and (settings.radius or settings.n_neighbors not in (None, preset_neighbors)):
        raise ValueError("`n_neighbors` and `radius` build a graph, but `connectivity_key` names one. Pass either.")
    per_unit = 4 * settings.n_factors + (settings.n_neighbors or 18) + settings.n_latent + 3 * (n_domains or 10) + 30
    check_memory(4 * per_unit * tissue.n_units, f"Labelling {tissue.n_units} units")
