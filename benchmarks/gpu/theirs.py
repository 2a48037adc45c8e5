"""TRL's jobs. They have a worker of their own, since both sides replace functions in transformers."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import trl
from transformers.integrations.liger import apply_liger_kernel

from benchmarks import peer
from benchmarks.gpu.machine import measured
from benchmarks.profile import timed
from benchmarks.sides import Tuning, Workload


def warm_up() -> str:
    """Pay for the imports while the other worker writes the inputs."""
    return trl.DPOTrainer.__name__


def run(workload: dict[str, Any], tuning: dict[str, Any]) -> dict[str, Any] | None:
    """A run with empty caches that saves no model, or None if it does not fit."""
    seconds = {"reference": 0.0}  # a live reference's time is part of the steps'
    with (
        TemporaryDirectory() as scratch,
        measured() as figures,
        timed(trl.DPOTrainer, "_precompute_ref_logps", "reference", seconds),
    ):
        try:
            trained = _train(Workload(**workload), Tuning(**tuning), scratch)
        except torch.OutOfMemoryError:
            return None
    return {"reference_seconds": seconds["reference"]} | trained | figures


def _train(workload: Workload, tuning: Tuning, scratch: str) -> dict[str, Any]:
    if tuning.liger and not torch.cuda.is_available():
        from benchmarks.gpu import stand_ins

        stand_ins.stand_in_for_liger()
    trainer = peer.make_trainer(workload, tuning, peer.load_rows(workload, scratch), Path(scratch))
    if tuning.liger and getattr(trainer, "ref_model", None) is not None:  # the trainer gives them to the policy alone
        apply_liger_kernel(trainer.ref_model, trainer.args.liger_kernel_config)
    figures = peer.take_steps(trainer, workload)
    fused = sum("liger_kernel" in str(getattr(layer.forward, "__module__", "")) for layer in trainer.model.modules())
    if tuning.liger and not fused:  # it passes over a family that it does not know in silence
        raise RuntimeError("Liger replaced no layer of this model.")
    return figures | {"liger_layers": fused}
