"""What a network reads: dense rows on demand, of factors or of genes."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

from stdyer._graph import WideMean
from stdyer._utils import Array


@dataclass(frozen=True)
class FactorInputs:
    """The batch-corrected factors, followed by their `wide` means if there are any."""

    factors: Array
    wide: WideMean | None = None

    @property
    def width(self) -> int:
        """The number of values for each unit."""
        return self.factors.shape[1] * (1 if self.wide is None else 2)

    def rows(self, units: Array) -> Array:
        """The values of `units`, an index array of any shape."""
        own = self.factors.take(units, axis=0)
        return own if self.wide is None else np.concatenate([own, self.wide.at(units)], axis=-1)


@dataclass(frozen=True)
class GeneInputs:
    """The batch-corrected z-scores of genes, held as sparse `values` minus one row of `centres` for each batch."""

    values: sp.csr_array
    centres: Array
    batches: Array
    is_expression: bool

    @property
    def width(self) -> int:
        """The number of values for each unit."""
        return self.values.shape[1]

    def rows(self, units: Array) -> Array:
        """The values of `units`, an index array of any shape."""
        flat = units.ravel()
        dense = self.values[flat].toarray()
        dense -= self.centres if len(self.centres) == 1 else self.centres[self.batches[flat]]
        return dense.reshape(*units.shape, -1)

    def detected(self, units: Array) -> Array:
        """Whether each gene was seen in each of `units`."""
        return self.values[units].toarray() != 0


Inputs: TypeAlias = FactorInputs | GeneInputs
