"""The fourth stage: a network learns the partition, and carries it to every unit, to new tissue and to the genes."""

from ._attribution import Attribution, Explainer
from ._base import Network
from ._srdgn import SRDGNNetwork
from ._stdyer import StDyerNetwork

__all__ = ["Attribution", "Explainer", "Network", "SRDGNNetwork", "StDyerNetwork", "network_type"]


def network_type(method: str) -> type[Network]:
    """The network of a method."""
    kinds = {kind.method: kind for kind in (SRDGNNetwork, StDyerNetwork)}
    if method not in kinds:
        raise ValueError(f"`method` must be one of {list(kinds)}, but is {method!r}.")
    return kinds[method]
