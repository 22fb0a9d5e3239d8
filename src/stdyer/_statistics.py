"""Linear models with donors as replicates."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, special, stats
from statsmodels.regression.linear_model import OLS

from stdyer._utils import Array

# Added before the logarithm, as a share of the mean, so that a donor with none is extreme and not infinite.
_FLOOR = 0.02
# The other domains never count as more donors than this.
_MAX_PRIOR_DF = 10.0


@dataclass(frozen=True)
class Design:
    """One row for each replicate. The `matrix` has a column for each of the `contrasts` first."""

    matrix: Array
    conditions: Array
    contrasts: list[str]

    @classmethod
    def of(cls, replicates: pd.DataFrame, names: list[str], reference: int, covariates: pd.DataFrame) -> "Design":
        """From each replicate's `sample` and the code of its `condition` among `names`, if that can be tested."""
        conditions, others = replicates["condition"].to_numpy(), [c for c in range(len(names)) if c != reference]
        is_paired = replicates["sample"].duplicated().any()
        for code, name in enumerate(names):
            if (found := (conditions == code).sum()) < 2:
                raise ValueError(
                    f"The condition {name!r} has {found} donor. Donors are the replicates, so each needs at least 2."
                )
            both = replicates["sample"][np.isin(conditions, [code, reference])].duplicated().sum()
            if is_paired and code != reference and both < 2:
                raise ValueError(
                    f"Some donors are in several conditions, so the design is paired, but only {both} have both "
                    f"{name!r} and {names[reference]!r}, and 2 must. For an unpaired test, keep one condition of each."
                )
        base = pd.get_dummies(replicates["sample"]).to_numpy(float) if is_paired else np.ones((len(conditions), 1))
        effects = (conditions[:, None] == others).astype(float)
        for name, values in covariates.items():
            is_number = pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)
            added = ((values - values.mean()) / (values.std() or 1)).to_frame() if is_number else pd.get_dummies(values)
            base = np.hstack([base, added.to_numpy(float)])
            if _rank(np.hstack([effects, base])) < len(others) + _rank(base):
                raise ValueError(
                    f"The covariate {name!r} is confounded with the condition, alone or with those before it, so their "
                    "effects cannot be told apart. Leave it out."
                )
        if _rank(matrix := np.hstack([effects, base])) >= len(conditions):
            raise ValueError(f"{len(conditions)} replicates are too few for the covariates {list(covariates)}.")
        return cls(matrix, conditions, [f"{names[code]} vs {names[reference]}" for code in others])

    def test(self, values: pd.DataFrame) -> pd.DataFrame:
        """The log2 fold changes in each column of `values`, which is missing where a replicate cannot tell."""
        found = pd.DataFrame([row for name, column in values.items() for row in self._fit(name, column.to_numpy())])
        if found.empty:
            return found
        once = found.drop_duplicates("column").query("variance > 1e-12")
        prior_df, prior = _prior_of_variances(once["variance"].to_numpy(), once["df"].to_numpy())
        df = found["df"] + prior_df
        errors = np.sqrt((found["df"] * found["variance"] + prior_df * prior) / df * found["leverage"])
        errors = errors.where(errors > 1e-6)  # Donors that do not vary at all give no measure of chance.
        reach, pvalues = stats.t.ppf(0.975, df) * errors, 2 * stats.t.sf(np.abs(found["effect"]) / errors, df)
        found = found.assign(low=found["effect"] - reach, high=found["effect"] + reach, pvalue=pvalues)
        return found[["column", "contrast", "effect", "low", "high", "pvalue"]].dropna()

    def _fit(self, name: object, values: Array) -> list[dict[str, object]]:
        known = np.isfinite(values)
        known &= np.bincount(self.conditions, known)[self.conditions] > 1
        matrix = self.matrix[known]
        if not values[known].any() or _rank(matrix) >= known.sum():
            return []
        # Columns that the missing replicates have made redundant would leave the design singular.
        kept = [c for c in range(matrix.shape[1])[::-1] if _rank(matrix[:, c:]) > _rank(matrix[:, c + 1 :])]
        fit = OLS(np.log2(values[known] + _FLOOR * values[known].mean()), matrix[:, kept]).fit()
        return [
            {"column": name, "contrast": contrast, "effect": fit.params[at], "variance": fit.scale, "df": fit.df_resid}
            | {"leverage": fit.normalized_cov_params[at, at]}
            for column, contrast in enumerate(self.contrasts)
            if _rank(np.delete(matrix, column, axis=1)) < len(kept)
            for at in [kept.index(column)]
        ]


def _rank(matrix: Array) -> int:
    return int(np.linalg.matrix_rank(matrix)) if matrix.size else 0


def _prior_of_variances(variances: Array, dfs: Array) -> tuple[float, float]:
    """The degrees of freedom and the value of the prior that like measures give each other, as in limma.

    The more their variances differ beyond chance, the less each borrows.
    """
    if len(variances) < 3:
        return 0.0, 0.0
    logs = np.log(variances) - special.digamma(dfs / 2) + np.log(dfs / 2)
    excess = logs.var(ddof=1) - special.polygamma(1, dfs / 2).mean()
    half = _MAX_PRIOR_DF / 2
    if excess > special.polygamma(1, half):
        half = optimize.brentq(lambda x: special.polygamma(1, x) - excess, 1e-6, half)
    return 2 * half, float(np.exp(logs.mean() + special.digamma(half) - np.log(half)))
