"""Resolves a run's folder to its weights, for every task that names a run. Importing this loads no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from data.hub import is_model_folder
from data.storage import checkpoint_folders, user_path
from pipeline.process.console import say
from pipeline.runs import stored
from pipeline.runs.stored import BEST, BEST_CHECKPOINT, FINAL, STAGES, StoredRun


@dataclass(frozen=True)
class Weights:
    """A saved model, a saved adapter or a checkpoint."""

    path: Path

    @property
    def is_checkpoint(self) -> bool:
        return not is_model_folder(self.path)

    @property
    def adapter(self) -> Path:
        """Where a LoRA run saves the adapter that belongs to this model."""
        return self.path / "adapter" if self.path.name == BEST else self.path.with_name("adapter")

    @property
    def run_folder(self) -> Path:
        parent = self.path.resolve().parent
        return parent.parent if self.is_checkpoint or parent.name == BEST else parent

    @property
    def export_folder(self) -> Path:
        path = self.path.resolve()
        if not self.is_checkpoint:
            name = BEST if BEST in (path.name, path.parent.name) else FINAL
        elif path.parent.name in (FINAL, BEST_CHECKPOINT):  # these may hold the same step as checkpoints/
            name = f"{path.parent.name}-{path.name}"
        else:
            name = path.name
        return self.run_folder / "exports" / name


@dataclass(frozen=True)
class RunRef:
    """The folder of one run, or of one stage of a staged run."""

    folder: Path

    @classmethod
    def named(cls, folder: Path, key: str, *, reward: bool = False) -> Self:
        """The run that the setting `key` names.

        A staged run resolves to its last stage that trains a policy or, with `reward`, a reward model.
        """
        last, started = stored.last_stage(folder, key), stored.stage_folders(folder)
        summaries = {stage: stored.read_summary(stage) for stage in started}
        stages = [stage for stage, own in summaries.items() if own.is_reward_model == reward and not own.written]
        return cls(stages[-1] if stages else last)

    def weights(self, *, verify: bool = True) -> Weights | None:
        """The run's best weights, else its final ones, else its last checkpoint.

        `verify` reads checkpoints to skip damaged ones. It imports torch, and all ranks must call it.
        """
        found = self.all_weights()
        if not (verify and found and found[0].is_checkpoint):
            return next(iter(found), None)
        from trainers.distributed.ranks import join_ranks
        from trainers.training.checkpoints import Checkpoint

        ranks = join_ranks()
        for weights in ranks.on_main(self.all_weights):  # a run in progress may save between two ranks' listings
            if not (weights.is_checkpoint and (damage := Checkpoint(weights.path).damage(ranks))):
                return weights
            say(f"The checkpoint {weights.path} is damaged ({damage}), and is skipped.")
        return None

    def all_weights(self) -> list[Weights]:
        """All weights that the run has saved, in order of preference."""
        summary = stored.summary_or_blank(self.folder)  # without a summary, the checkpoints still count

        def checkpoints(name: str) -> list[Path]:
            return checkpoint_folders(self.folder / name)[::-1]

        def model(*names: str) -> list[Path]:
            return [path for name in names if summary.is_finished and is_model_folder(path := self.folder / name)][:1]

        best = model(BEST, f"{BEST}/adapter") if summary.best else []  # any other best/ is the user's
        final = [*model("model", "adapter"), *checkpoints(FINAL)]
        return list(map(Weights, [*best, *checkpoints(BEST_CHECKPOINT), *final, *checkpoints("checkpoints")]))


def run_that_saved(path: str) -> StoredRun | None:
    """The run whose result or export this model is."""
    folder = user_path(path).resolve()
    home = (
        stored.enclosing_run(folder.parent) if folder.is_dir() and folder.name in ("model", "adapter", BEST) else None
    )
    is_ours = home and folder.relative_to(home).parts[0] in ("model", "adapter", BEST, "exports")
    return StoredRun.read(home) if home and is_ours and not (home / STAGES).exists() else None
