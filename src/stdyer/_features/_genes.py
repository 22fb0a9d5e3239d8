"""Choosing genes, and bringing them to one scale without leaving sparse storage."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp

from stdyer._input import Matrix
from stdyer._log import warn
from stdyer._utils import Array, blocks, slice_rows, subsample, thread_map

from ._config import FeatureConfig
from ._values import Kinds, ValueKind, row_totals, smallest_per_row

_CONTROL = re.compile(
    r"ERCC[-_.]\d{5}|blank([-_. ]|\d|$)|NegControl|NegPrb|Negative\d|SystemControl|FalseCode|antisense_"
    r"|(Unassigned|Deprecated)Codeword|Intergenic_Region",
    re.IGNORECASE,
)
_MAX_ROWS = 25_000
_BLOCK_VALUES = 2**18


@dataclass(frozen=True)
class GeneSpace:
    """The genes of a model and their scaling.

    Attributes
    ----------
    names, repeats
        Each gene's name, and how many earlier columns had that name.
    kind
        What the fitted matrix held.
    depth
        The total to which each unit is normalised.
    share
        Each gene's share of that total.
    mean, std
        Of the normalised values.
    """

    names: Array
    repeats: Array
    kind: str
    depth: float
    share: Array
    mean: Array
    std: Array

    def positions(self, names: Sequence[str] | None) -> Array:
        """Where these genes stand among the model's; all of them by default."""
        own = pd.Index(self.names)
        found = np.arange(len(own)) if names is None else own.get_indexer_for(names)
        if (found < 0).any():
            raise KeyError(f"The model does not use the genes {pd.Index(names).difference(own).tolist()}.")
        return found

    def reader(self, matrix: Matrix, kinds: Kinds, config: FeatureConfig) -> "GeneReader":
        """Find these genes in `matrix`, by name."""
        kind = kinds.main
        if kind.name != self.kind and not (kind.is_expression and self.kind in ("counts", "normalized", "logged")):
            raise ValueError(
                f"The model was fitted on values of the kind {self.kind!r}, but {matrix.origin} is {kind.name!r}. "
                "Prepare both in the same way."
            )
        if matrix.genes is None and matrix.shape[1] != len(self.names):
            raise ValueError(f"The model needs {len(self.names)} columns, but {matrix.origin} has {matrix.shape[1]}.")
        available = pd.MultiIndex.from_arrays(_identities(matrix))
        columns = available.get_indexer(pd.MultiIndex.from_arrays([self.names, self.repeats]))
        if (columns < 0).any():
            missing = self.names[columns < 0]
            message = (
                f"The data lacks {len(missing)} of the model's {len(columns)} genes, such as {missing[:5].tolist()}."
            )
            if len(missing) > (1 - config.min_gene_overlap) * len(columns):
                raise ValueError(
                    f"{message} At least {config.min_gene_overlap:.0%} are needed: check that both use the same kind "
                    "of gene name, or fit the model on the shared genes."
                )
            warn(f"{message} The others are used.")
        return GeneReader(self, kinds, columns, config)


@dataclass(frozen=True)
class GeneReader:
    """Turns rows of one matrix into a model's genes. `columns` is -1 for a gene that the matrix lacks."""

    genes: GeneSpace
    kinds: Kinds
    columns: Array
    config: FeatureConfig

    @property
    def centre(self) -> Array:
        """What to subtract from the result of a call to get z-scores."""
        return np.where(self.columns >= 0, self.genes.mean / self.genes.std, 0).astype(np.float32)

    def __call__(self, chunk: sp.csr_array, units: Array | slice) -> sp.csr_array:
        """The normalised values of `units` over their standard deviation. They are not centred, so zeros stay zeros."""
        return self.kinds.apply(self._scale, chunk, units)

    def _scale(self, chunk: sp.csr_array, kind: ValueKind) -> sp.csr_array:
        present = np.flatnonzero(self.columns >= 0).astype(np.int32)
        values = chunk[:, self.columns[present]]
        if len(present) < len(self.columns):
            values = sp.csr_array(
                (values.data, present[values.indices], values.indptr), (chunk.shape[0], len(self.columns))
            )
        values.eliminate_zeros()
        if kind.name == "scaled" and self.kinds.main.is_expression:
            # A section that was scaled on its own already holds z-scores.
            return sp.csr_array(values.toarray().clip(max=self.config.max_z_score) + self.centre)
        if kind.is_expression:
            depth = self.genes.depth * self.genes.share[present].sum()
            values = normalise(values, kind, depth)
        if kind.name != "representation":
            values.data /= self.genes.std.take(values.indices)
            np.minimum(values.data, (self.centre + self.config.max_z_score).take(values.indices), out=values.data)
        return values


def fit_genes(matrix: Matrix, rows: sp.csr_array, kind: ValueKind, n_genes: int, config: FeatureConfig) -> GeneSpace:
    """Choose the `n_genes` whose normalised values vary most in a sample of `rows`."""
    names, repeats = _identities(matrix)
    filled = np.flatnonzero(np.diff(rows.indptr) > 0) if kind.is_expression else np.arange(rows.shape[0])
    if len(chosen := subsample(filled, _MAX_ROWS, np.random.default_rng(0))) < rows.shape[0]:
        rows = rows[chosen]
    columns = np.arange(matrix.shape[1])
    if matrix.genes is not None:
        mean, std = _moments(rows)
        usable = (np.bincount(rows.indices, minlength=len(names)) >= config.min_detections) & (
            std > 1e-5 * np.abs(mean)
        )
        columns = np.flatnonzero(usable & [_CONTROL.match(name) is None for name in names])
        if len(columns) < 2:
            raise ValueError(f"{matrix.origin} has {len(columns)} genes that vary, and at least 2 are needed.")
        values = rows if len(columns) == len(names) else rows[:, columns]
        ranked = normalise(values, kind, _depth(values, kind)) if kind.is_expression else values
        # Ties are broken by the values themselves, so that the order of the columns never matters.
        fingerprint = np.random.default_rng(0).random(ranked.shape[0], np.float32) @ ranked
        columns = columns[np.lexsort((fingerprint, -_moments(ranked)[1].astype(np.float32)))[:n_genes]]

    values = rows[:, columns]
    depth, share = 1.0, np.ones(len(columns))
    if kind.is_expression:
        values = values if (seen := np.diff(values.indptr) > 0).all() else values[seen]
        depth = _depth(values, kind)
        share = _moments(normalise(values, kind, depth, log=False))[0]
        values = normalise(values, kind, depth)
    mean, std = _moments(values)
    if not std.any():
        raise ValueError(f"All units have the same values in {matrix.origin}, so there are no domains to find.")
    std = np.ones_like(std) if kind.name == "representation" else np.where(std > 0, std, 1)
    mean, std = mean.astype(np.float32), std.astype(np.float32)
    return GeneSpace(names[columns], repeats[columns], kind.name, depth, share / share.sum(), mean, std)


def _identities(matrix: Matrix) -> tuple[Array, Array]:
    names = next(n for n in (matrix.genes, matrix.categories, np.arange(matrix.shape[1]).astype(str)) if n is not None)
    return names, pd.Series(names).groupby(names).cumcount().to_numpy(copy=True)


def _depth(rows: sp.csr_array, kind: ValueKind) -> float:
    """The median count of a unit. For normalised values, it is recovered from what one count became."""
    values = kind.unlog(rows.data)
    totals = row_totals(rows, values)
    if kind.name != "counts":
        # A corrected or imputed value can be any fraction of a count.
        totals /= smallest_per_row(rows, values).clip(0 if kind.quantised else 1)
    return float(np.median(totals))


def normalise(rows: sp.csr_array, kind: ValueKind, depth: float, *, log: bool = True) -> sp.csr_array:
    values = kind.unlog(rows.data)
    sizes = np.diff(rows.indptr)
    values = values * np.repeat((depth / row_totals(rows, values)).astype(np.float32), sizes[sizes > 0])
    return sp.csr_array((np.log1p(values, out=values) if log else values, rows.indices, rows.indptr), rows.shape)


def _moments(rows: sp.csr_array) -> tuple[Array, Array]:
    def sums(block: slice) -> Array:
        part = slice_rows(rows, block)
        values, ones = part.data.astype(np.float64), np.ones(part.shape[0])
        return np.stack([ones @ sp.csr_array((v, part.indices, part.indptr), part.shape) for v in (values, values**2)])

    size = max(1, _BLOCK_VALUES * rows.shape[0] // max(1, rows.nnz))
    mean, square = np.sum(thread_map(sums, blocks(rows.shape[0], size)), axis=0) / rows.shape[0]
    return mean, np.sqrt((square - mean**2).clip(0))
