"""Running a plan on Lightning, quietly and on any devices."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from scvi.train import Trainer
from tqdm import tqdm

from stdyer._log import silenced

from ._data import torch_threads
from ._plan import Plan

_SMALL_NETWORK = 50_000
_TRAINER_DEFAULTS: dict[str, Any] = {
    "logger": False,
    "benchmark": None,
    "gradient_clip_val": 5,
    "limit_val_batches": 0,
    "check_val_every_n_epoch": 1,  # Otherwise an early-stopping callback would never look.
    "use_distributed_sampler": False,
}


@dataclass
class Runner:
    """Where and how to train; see :meth:`stdyer.model.DomainModel.train`. `trainer` is that of the latest run."""

    accelerator: str = "auto"
    devices: int | list[int] | str = "auto"
    num_nodes: int = 1
    strategy: str | None = None
    progress: bool | None = None
    plan_kwargs: dict[str, Any] = field(default_factory=dict)
    trainer_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.trainer = self._new_trainer(1)  # Refuses devices that do not exist before any work is done.

    @property
    def device(self) -> torch.device:
        """The device of this process."""
        return self.trainer.strategy.root_device

    def agree(self, value: Any) -> Any:
        """The first rank's `value`, after a run."""
        return self.trainer.strategy.broadcast(value)

    def run(self, plan: Plan) -> None:
        """Train, and leave the plan's module ready to predict."""
        self.trainer = trainer = self._new_trainer(len(plan.rounds))
        on_interrupt = signal.getsignal(signal.SIGINT)
        forks = getattr(trainer.strategy.launcher, "is_interactive_compatible", False)
        # Forked children deadlock on the parent's threads. A small network gains nothing from threads, and on a busy
        # machine they slow it tenfold.
        alone = forks or sum(parameter.numel() for parameter in plan.parameters()) < _SMALL_NETWORK
        plan.module.train()
        try:
            with _quiet(), torch_threads(1 if alone else torch.get_num_threads()):
                trainer.fit(plan)
        except SystemExit as stop:
            # Lightning turns Ctrl-C into an exit, and then ignores the next one.
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            if isinstance(stop, SIGTERMException):  # Its status is 0, as if the work were done.
                raise SystemExit(128 + signal.SIGTERM) from None
            raise
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, on_interrupt)
        if trainer.received_sigterm:  # After the last step, Lightning lets the signal pass.
            raise SystemExit(128 + signal.SIGTERM)
        plan.module.eval().to(self.device)

    def _new_trainer(self, n_rounds: int) -> Trainer:
        accelerator = self.accelerator
        if accelerator == "auto":
            accelerator = "cuda" if torch.cuda.is_available() else "cpu"
        devices, num_nodes, options = self.devices, self.num_nodes, _TRAINER_DEFAULTS | self.trainer_kwargs
        if devices == "auto" and TorchElasticEnvironment.detect():
            devices = int(os.environ["LOCAL_WORLD_SIZE"])
            num_nodes = int(os.environ["WORLD_SIZE"]) // devices
        elif devices == "auto":
            devices = 1
        if num_nodes == 1 and (devices in (1, "1") or (isinstance(devices, list) and len(devices) == 1)):
            # Otherwise Lightning takes a surrounding SLURM job for a distributed launch.
            options.setdefault("plugins", [LightningEnvironment()])
        else:
            launcher = self.strategy or ("ddp_fork" if hasattr(sys, "ps1") else "ddp")
            if num_nodes == 1 and os.environ.get("SLURM_NTASKS") == "1" and not TorchElasticEnvironment.detect():
                # SLURM started one process, and Lightning would wait for it to start the others.
                options.setdefault("plugins", [LightningEnvironment()])
            # Each stage leaves some weights unused.
            unused = "_find_unused_parameters_true"
            options["strategy"] = launcher.removesuffix(unused) + unused
        callbacks = options.get("callbacks") or []
        options["callbacks"] = [*([callbacks] if isinstance(callbacks, Callback) else callbacks)]
        options["callbacks"].append(_Progress(options.pop("enable_progress_bar", self.progress)))
        options |= {"max_epochs": n_rounds, "num_nodes": num_nodes, "enable_progress_bar": False}
        try:
            with _quiet():
                return Trainer(accelerator=accelerator, devices=devices, **options)
        except (MisconfigurationException, RuntimeError) as error:
            raise ValueError(
                f"Cannot run with `accelerator={accelerator!r}` and `devices={devices}`: {error}"
            ) from None


class _Progress(Callback):
    def __init__(self, show: bool | None) -> None:
        self._show = show

    def on_train_start(self, trainer: Trainer, plan: Any) -> None:
        # tqdm reads None as "only on a terminal", which would leave notebooks out.
        hidden = None if self._show is None and "ipykernel" not in sys.modules else self._show is False
        total = len(plan.rounds) * plan.n_steps
        self._bar = tqdm(total=total, desc="training", leave=False, disable=trainer.global_rank > 0 or hidden)

    def on_train_batch_end(self, *_: Any) -> None:
        self._bar.update()

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide Lightning's advice, none of which a user could act on."""
    with silenced("lightning.pytorch"), silenced("lightning.fabric"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("ignore", message=".*LeafSpec|early_stopping was automatically disabled")
        yield
