"""Running a plan on Lightning, quietly and on any devices."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tqdm import tqdm

from stdyer._log import silenced

from ._batches import torch_threads
from ._plan import Plan

_SMALL_NETWORK = 50_000


@dataclass(frozen=True)
class Hardware:
    """Where to train; see :func:`stdyer.tl.spatial_domains`."""

    accelerator: str = "auto"
    devices: int | list[int] | str = "auto"
    num_nodes: int = 1
    strategy: str | None = None

    def trainer(self, **options: Any) -> Trainer:
        """A trainer that logs nothing and writes no files."""
        accelerator = self.accelerator
        if accelerator == "auto":
            accelerator = "cuda" if torch.cuda.is_available() else "cpu"
        devices, num_nodes = self.devices, self.num_nodes
        if devices == "auto" and TorchElasticEnvironment.detect():
            devices = int(os.environ["LOCAL_WORLD_SIZE"])
            num_nodes = int(os.environ["WORLD_SIZE"]) // devices
        elif devices == "auto":
            devices = 1
        if num_nodes == 1 and (devices in (1, "1") or (isinstance(devices, list) and len(devices) == 1)):
            # Otherwise Lightning takes a surrounding SLURM job for a distributed launch.
            options["plugins"] = [LightningEnvironment()]
        else:
            launcher = self.strategy or ("ddp_fork" if hasattr(sys, "ps1") else "ddp")
            # Each stage leaves some weights unused.
            options["strategy"] = f"{launcher}_find_unused_parameters_true"
        try:
            with _quiet():
                return Trainer(accelerator=accelerator, devices=devices, num_nodes=num_nodes, barebones=True, **options)
        except MisconfigurationException as error:
            raise ValueError(
                f"Cannot run with `accelerator={accelerator!r}` and `devices={devices}`: {error}"
            ) from None

    def device(self) -> torch.device:
        """The device that predicts."""
        return self.trainer().strategy.root_device


class _Progress(Callback):
    def __init__(self, n_steps: int, show: bool | None) -> None:
        self._n_steps = n_steps
        self._show = show

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        # tqdm reads None as "only on a terminal", which would leave notebooks out.
        hidden = None if self._show is None and "ipykernel" not in sys.modules else self._show is False
        self._bar = tqdm(total=self._n_steps, desc="training", leave=False, disable=trainer.global_rank > 0 or hidden)

    def on_train_batch_end(self, *_: Any) -> None:
        self._bar.update()

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()


def run(plan: Plan, hardware: Hardware, progress: bool | None) -> torch.device:
    """Train, and return the device that this process used."""
    trainer = hardware.trainer(
        max_epochs=plan.schedule.n_rounds,
        gradient_clip_val=plan.schedule.gradient_clip,
        callbacks=[_Progress(len(plan.losses), progress)],
        limit_val_batches=0,
        use_distributed_sampler=False,
    )
    on_interrupt = signal.getsignal(signal.SIGINT)
    forks = getattr(trainer.strategy.launcher, "is_interactive_compatible", False)
    # Forked children deadlock on the parent's threads. A small network gains nothing from threads, and on a busy
    # machine they slow it tenfold.
    alone = forks or sum(parameter.numel() for parameter in plan.parameters()) < _SMALL_NETWORK
    try:
        with _quiet(), torch_threads(1 if alone else torch.get_num_threads()):
            trainer.fit(plan)
    except SystemExit as stop:
        # Lightning turns Ctrl-C into an exit, and then ignores the next one.
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
        plan.trainer = None  # The two refer to each other, which would keep the data alive.
    plan.module.eval()
    return trainer.strategy.root_device


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide Lightning's advice, none of which a user could act on."""
    with silenced("lightning.pytorch"), silenced("lightning.fabric"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("ignore", message=".*LeafSpec")
        yield
