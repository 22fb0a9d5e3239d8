"""What a network reads: dense rows on demand, of factors or of genes."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

from stdyer._utils import Array, group_means


@dataclass(frozen=True)
class FactorInputs:
    """The batch-corrected factors."""

    factors: Array

    @property
    def width(self) -> int:
        """The number of values for each unit."""
        return self.factors.shape[1]

    def rows(self, units: Array) -> Array:
        """The values of `units`, an index array of any shape."""
        return self.factors.take(units, axis=0)


@dataclass(frozen=True)
class GeneInputs:
    """The batch-corrected z-scores of genes, held as sparse `values` minus one row of `centres` for each batch."""

    values: sp.csr_array
    centres: Array
    batches: Array

    @classmethod
    def corrected(
        cls, values: sp.csr_array, centre: Array, batches: Array, factors: Array, patterns: Array, shifted: bool
    ) -> "GeneInputs":
        """Where batches are `shifted`, keep of each one's mean only what its corrected factors explain."""
        n_batches = batches.max() + 1
        centres = np.tile(centre, (n_batches, 1))
        if shifted:
            centres = group_means(values, batches, n_batches) - group_means(factors, batches, n_batches) @ patterns.T
        return cls(values, centres.astype(np.float32), batches)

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
