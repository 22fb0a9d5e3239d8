"""A pipeline's results for one tissue, at any cut of its tree."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from stdyer._input import Guide, Tissue
from stdyer._mixture import one_hot
from stdyer._tree import Tree
from stdyer._utils import Array


@dataclass(frozen=True)
class Prediction:
    """The results for some units. A unit's label is its likeliest column.

    `splits` holds each unit's way down the tree. `columns` says which column of the probabilities each node of the
    cut went into.
    """

    probabilities: Array
    confidence: Array
    embedding: Array
    splits: sp.csr_array
    columns: Array

    @property
    def labels(self) -> Array:
        """Each unit's column."""
        return self.probabilities.argmax(axis=1)

    def of_rows(self, tissue: Tissue, guide: Guide | None = None) -> "Prediction":
        """For the rows of the user's table that these units of `tissue` stand for, and to which `guide` refers."""
        if tissue.pools is None:
            return self
        units, labels = tissue.pools.copy(), self.labels
        if guide is not None:
            # A bin whose label lost the vote in its square follows a square that has the label.
            outvoted = np.flatnonzero((guide.codes >= 0) & (guide.codes != labels[units]))
            units[outvoted] = self.probabilities.argmax(axis=0)[guide.codes[outvoted]]
        taken = {name: getattr(self, name)[units] for name in ("probabilities", "confidence", "splits")}
        return replace(self, embedding=self.embedding[tissue.pools], **taken)

    def cut(self, tree: Tree, n_domains: int, columns: Array | None = None) -> "Prediction":
        """The cut into `n_domains`, with its nodes in these `columns`; by default from the largest down."""
        probabilities, nodes = self.probabilities, np.argsort(self.columns)
        before = probabilities.max(axis=1)
        if len(nodes) != probabilities.shape[1]:  # Nodes were merged, so they are divided again from the root.
            probabilities, nodes = np.ones((len(before), 1), np.float32), np.zeros(1, int)
        masses, labels = tree.recut(probabilities, nodes, self.splits, n_domains)
        if columns is None:
            columns = np.argsort(np.argsort(-np.bincount(labels, minlength=n_domains), kind="stable"))
        after = masses[labels, np.arange(len(labels))]
        # A finer label is as doubtful as its domain and its splits together. A coarser one loses the doubt between
        # the domains that it joins.
        confidence = np.minimum(self.confidence * after / before, self.confidence + np.abs(after - before)).clip(0, 1)
        return replace(self, probabilities=masses.T, confidence=confidence, columns=np.arange(n_domains)).merged(
            columns
        )

    def merged(self, columns: Array) -> "Prediction":
        """With each column added to the one that `columns` names for it."""
        probabilities = self.probabilities @ one_hot(columns, columns.max() + 1)
        return replace(self, probabilities=probabilities, columns=columns[self.columns])
