"""Another level of the tree."""

import numpy as np
import pandas as pd

from stdyer._colors import related_colors
from stdyer._diagnostics import recount
from stdyer._docs import shared
from stdyer._input import Data, copy_data, get_table
from stdyer._log import logger
from stdyer._results import category_colors, check_target
from stdyer._tree import Tree
from stdyer._utils import Array, check_count

from ._fitted import Fitted
from ._record import write_prediction


@shared
def cut_domains(
    data: Data,
    n_domains: int,
    *,
    key: str = "domain",
    key_added: str | None = None,
    table_key: str | None = None,
    copy: bool = False,
) -> Data | None:
    """Get more or fewer domains from an earlier fit, at once.

    A fit is a tree of domains, and all its cuts nest exactly. :func:`stdyer.pl.domain_tree` shows them.

    Parameters
    ----------
    data
        Data with a result of :func:`spatial_domains`, of :func:`transfer_domains` or of this function.
    n_domains
        From 2 to three times the fitted number, or to 24 if that is more, and at most 200. Results of release 0.1.0
        can only be cut coarser. After `restrict_to`, it is the number inside the chosen domains.
    key
        The name of that result. Edits of its labels are not carried over.
    key_added
        The name of the new result. By default `key` and the number, such as "domain_20".
    {table_key}
    {copy}

    Returns
    -------
    The copy if `copy`, else `None`. It writes the fields of :func:`spatial_domains`. The parts of a domain get shades
    of its colour. After a guided fit, they are called "L5,0" and "L5,1", and a joined domain "L5+L6".

    Examples
    --------
    >>> import stdyer as st
    >>> adata = st.datasets.simulate(600, 4)
    >>> st.tl.spatial_domains(adata, 4)
    >>> st.tl.cut_domains(adata, 2, key_added="coarse")
    >>> int(adata.obs.groupby("domain", observed=True)["coarse"].nunique().max())
    1
    """
    table = get_table(data, table_key)
    fitted = Fitted.read(table, key)
    tree, record = fitted.tree, fitted.record
    check_count("n_domains", n_domains, 2, len(tree.parents))
    n_domains = int(n_domains)
    key_added = f"{key}_{n_domains}" if key_added is None else key_added
    check_target(table, key_added, fitted.inputs)

    rows, earlier = fitted.prediction(table, key)
    prediction = earlier.cut(tree, n_domains)
    current = [*category_colors(table, key), "#808080"]  # The last is for a node that has lost all its units.
    node_colors = [current[code] for code in fitted.codes]
    colors = related_colors(node_colors, tree.cut(len(node_colors)), tree.cut(n_domains), tree.shares)
    names = [f"{fitted.prefix}{column}" for column in range(n_domains)]
    if fitted.is_guided:
        node_names = [[*fitted.names.categories, "?"][code] for code in fitted.codes]
        names = list(related_names(node_names, tree, n_domains)[np.argsort(prediction.columns)])
    record = record | {
        "params": record["params"] | {"n_domains": n_domains},
        "domains": np.array(names),
        "colors": np.array(colors)[np.argsort(prediction.columns)],
        "columns": prediction.columns,
    }
    if "diagnostics" in record:
        record["diagnostics"] = recount(record["diagnostics"], prediction.labels, names)
    rest = fitted.rest(table, key)
    result = copy_data(data, table_key) if copy else data
    write_prediction(get_table(result, table_key), key_added, prediction, rows, record, rest)
    logger.info(f"added {n_domains} domains as obs[{key_added!r}]")
    return result if copy else None


def related_names(names: list[str], tree: Tree, n_domains: int) -> Array:
    """For each node of the cut into `n_domains`, from the `names` of the nodes of another cut."""
    sources = pd.Series(np.array(names)[tree.cut(len(names))]).groupby(tree.cut(n_domains))
    joined = sources.agg(lambda own: "+".join(name for name in dict.fromkeys(names) if name in set(own)))
    while (repeated := joined.duplicated(keep=False)).any():
        joined = joined.where(~repeated, joined + "," + joined.groupby(joined).cumcount().astype(str))
    return joined.to_numpy(str)
