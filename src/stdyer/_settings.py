"""Every setting of both methods, and those of the papers."""

import difflib
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from typing import Any, ClassVar, Literal, Self, TypeAlias, get_args, get_origin

import numpy as np

from stdyer._utils import check_count

Start: TypeAlias = Literal["consensus", "mixture", "community"]
Refinement: TypeAlias = Literal["vote", "mlp", "none"]
DynamicGraph: TypeAlias = Literal["random", "nearest", "soft", "fixed"]

MAX_NEIGHBORS = 128
MAX_DOMAINS = 200


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Settings that both methods have.

    Pass them to :func:`stdyer.tl.spatial_domains` or to a model, as keywords or as one object in `settings=`.

    Parameters
    ----------
    n_neighbors
        Neighbours of each unit. By default 4 to 18, chosen from the data.
    radius
        Use all units within this distance instead, in the units of the coordinates. It may hold any number.
    n_genes
        The most genes to use.
    n_factors
        The most spatial factors to derive from them.
    n_hidden, n_latent
        Sizes of the hidden layer and of the embedding.
    start
        Where the labels start: a "consensus" of many tied mixtures, one tied "mixture" on the output of the trained
        network, or "community" detection followed by merging.
    refinement
        How stray labels are removed: a light "vote" of the nearest neighbours, the stDyer paper's "mlp" on the
        coordinates, or "none".
    max_training_units
        Larger data is trained on a random sample of this size, and then labelled in full. `None` trains on all.
    steps_per_round
        Steps in a round of training. `None` makes a round one pass over the training units.
    batch_size, learning_rate, weight_decay
        Of the Adam optimiser.
    anneal
        Whether the learning rate rises over the first twentieth of the steps, and falls over the last third.
    """

    paper: ClassVar[dict[str, Any]]

    n_neighbors: int | None = None
    radius: float | None = None
    n_genes: int = 3000
    n_factors: int = 20
    n_hidden: int = 64
    n_latent: int = 16
    start: Start = "consensus"
    refinement: Refinement = "vote"
    max_training_units: int | None = 16_000
    steps_per_round: int | None = 50
    batch_size: int = 256
    learning_rate: float = 1e-2
    weight_decay: float = 0.0
    anneal: bool = True

    @classmethod
    def create(
        cls, *, preset: Literal["paper"] | None = None, settings: "Settings | None" = None, **options: Any
    ) -> Self:
        """The defaults, the paper's settings or the given `settings`, with `options` on top."""
        if settings is not None and (preset is not None or not isinstance(settings, cls)):
            raise TypeError(f"`settings` must be a {cls.__name__} and replaces `preset`, but is {settings!r}.")
        if preset not in (None, "paper"):
            raise ValueError(f"`preset` must be 'paper' or None, but is {preset!r}.")
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
                hint = f"Did you mean `{close[0]}`?" if close else f"Its options are {known}."
                raise TypeError(f"`{name}` is not an option of {cls.__name__.removesuffix('Settings')}. {hint}")
        base = cls.paper if preset else asdict(settings) if settings else {}
        if options.get("radius") is not None:
            base = base | {"n_neighbors": None}
        return cls(**base | options)

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _plain(getattr(self, field.name)))
            _check(field.name, getattr(self, field.name), field.type)
        if self.n_neighbors is not None:
            check_count("n_neighbors", self.n_neighbors, 1, MAX_NEIGHBORS)
            if self.radius is not None:
                raise ValueError(f"Got both `n_neighbors={self.n_neighbors}` and `radius={self.radius}`. Pass one.")
        if self.radius == 0:
            raise ValueError("`radius` must be positive, but is 0.")
        check_count("n_genes", self.n_genes, 2, 20_000)

    @property
    def reads_genes(self) -> bool:
        """Whether the network reads genes and not factors."""
        return True

    def with_epochs(self, n_epochs: int) -> Self:
        """These settings, with that many rounds of training in all."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class StDyerSettings(Settings):
    """The settings of :class:`StDyer`, beyond the shared :class:`Settings`.

    Parameters
    ----------
    features
        Whether the network reads spatial "factors" or "genes".
    encoder_layers
        Sizes of the layers before the attention.
    attention
        Whether neighbours are weighed; otherwise they are averaged.
    fine_pooling
        Whether the network also reads the mean of each unit and its 4 nearest, which keeps small domains sharp.
    neighbor_weight
        The share of the loss that comes from reconstructing neighbours.
    rounds
        Rounds of the three stages. The graph and the prior are updated before each round of the last.
    dynamic_graph
        How a unit's outer neighbours follow its label: "random" units of its domain, the "nearest" ones, random ones
        by "soft" labels, or not at all ("fixed").
    n_core_neighbors
        The nearest neighbours, which are never rewired. By default a third of all.
    core_first
        Whether the first two stages use only those.
    rewire_encoder
        Whether the attention reads the dynamic graph in training, as the neighbour loss does.
    anchor_weight
        How strongly the last stage holds q(y) to the starting labels.
    sharpen_borders
        Whether, in the last stage, a unit on a border is taught the side that it resembles itself.
    kl_weight
        The weight of the Gaussian KL terms in the last stage. Near 1, each domain shrinks to a point in the embedding.
    prior_rate
        How far p(y) moves towards the domains' current shares before each round of the last stage.
    """

    paper: ClassVar[dict[str, Any]] = {
        "features": "genes",
        "encoder_layers": (128, 256, 64),
        "n_hidden": 64,
        "n_latent": 64,
        "n_neighbors": 8,  # On Visium: 18, and 6 core neighbours.
        "n_core_neighbors": 4,
        "fine_pooling": False,
        "core_first": True,
        "rewire_encoder": True,
        "start": "community",
        "anchor_weight": 100.0,
        "sharpen_borders": False,
        "prior_rate": 0.2,
        "weight_decay": 0.005,
        "kl_weight": 1.0,
        "refinement": "mlp",
        "rounds": (50, 10, 140),
        "steps_per_round": None,
        "max_training_units": None,
        "batch_size": 256,
        "learning_rate": 1e-3,
        "anneal": False,
    }

    features: Literal["factors", "genes"] = "factors"
    encoder_layers: tuple[int, ...] = ()
    attention: bool = True
    fine_pooling: bool = True
    neighbor_weight: float = 0.5
    steps_per_round: int | None = 20
    learning_rate: float = 2e-2
    rounds: tuple[int, int, int] = (1, 1, 2)
    dynamic_graph: DynamicGraph = "random"
    n_core_neighbors: int | None = None
    core_first: bool = False
    rewire_encoder: bool = False
    anchor_weight: float = 3.0
    sharpen_borders: bool = True
    kl_weight: float = 0.1
    prior_rate: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.rounds) != 3 or not any(self.rounds):
            raise ValueError(f"`rounds` needs one number for each of the 3 stages, but is {self.rounds}.")
        for name in ("neighbor_weight", "prior_rate"):
            if getattr(self, name) > 1:
                raise ValueError(f"`{name}` must lie from 0 to 1, but is {getattr(self, name)}.")

    @property
    def reads_genes(self) -> bool:
        """Whether the network reads genes and not factors."""
        return self.features == "genes"

    def with_epochs(self, n_epochs: int) -> Self:
        """These settings, with that many rounds shared among the stages in the same proportions."""
        ends = -(-np.cumsum(self.rounds) * n_epochs // sum(self.rounds))
        return replace(self, rounds=_plain(np.diff(ends, prepend=0)))


@dataclass(frozen=True, kw_only=True)
class SRDGNSettings(Settings):
    """The settings of :class:`SRDGN`, beyond the shared :class:`Settings`.

    Parameters
    ----------
    n_rounds
        Rounds of training.
    reconstruction_weight, spatial_weight, detection_weight
        Weights of the three losses.
    """

    paper: ClassVar[dict[str, Any]] = {
        "start": "mixture",
        "refinement": "none",
        "n_rounds": 20,
        "learning_rate": 1e-3,
        "anneal": False,
    }

    n_hidden: int = 512
    n_latent: int = 30
    learning_rate: float = 1e-3
    weight_decay: float = 1e-4
    n_rounds: int = 6
    reconstruction_weight: float = 50.0
    spatial_weight: float = 50.0
    detection_weight: float = 1.0

    def with_epochs(self, n_epochs: int) -> Self:
        """These settings, with that many rounds."""
        return replace(self, n_rounds=n_epochs)


def _plain(value: Any) -> Any:
    """Python's own types, which can be stored."""
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _check(name: str, value: Any, kind: Any) -> None:
    allowed = get_args(kind)
    if get_origin(kind) is Literal or kind is bool:
        if value not in (allowed := allowed or (True, False)):
            raise ValueError(f"`{name}` must be one of {list(allowed)}, but is {value!r}.")
    elif get_origin(kind) is tuple:
        if not isinstance(value, tuple):
            raise ValueError(f"`{name}` must be a sequence of whole numbers, but is {value!r}.")
        for item in value:
            check_count(name, item, 0 if name == "rounds" else 1)
    elif value is None and type(None) in allowed:
        return
    elif int in (kind, *allowed):
        check_count(name, value, 1)
    elif float in (kind, *allowed) and not (isinstance(value, Real) and 0 <= float(value) < np.inf):
        raise ValueError(f"`{name}` must be a number of at least 0, but is {value!r}.")
