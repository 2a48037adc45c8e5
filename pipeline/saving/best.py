"""`train.keep_best` and `train.patience`: tracking one held-out metric, and keeping the weights of its best value.

During training, those weights are a separate checkpoint, which does not count towards `train.keep_checkpoints`.
When the run ends, they become best/.
"""

import math
from dataclasses import replace

from torch import nn

from conf.schema import Config
from data.errors import UserError
from data.storage import atomic_write, finite
from pipeline.reporting.card import model_card
from pipeline.runs.inputs import rebuild_model
from pipeline.runs.metric_names import builtin_metrics, required_sign, unknown_metric
from pipeline.runs.metrics import prefixed
from pipeline.runs.run import Run
from pipeline.runs.state import TrainState
from pipeline.runs.stored import BEST
from pipeline.runs.summary import Best
from trainers.losses.objectives import Metrics
from trainers.models.roles import policy_files


def selection_metric(config: Config) -> tuple[str, int]:
    """The metric that selects the best model, and 1 if its highest value is the best or -1 if its lowest is."""
    name = config.metric or ("eval/reward" if config.learns_from_reward else "eval/loss")
    return name, required_sign(config, name)


def require_evaluations(config: Config, held_out: int) -> None:
    """Refuse settings that need a held-out metric if there are no held-out examples. It needs no weights."""
    keeps_best = config.train.keeps_best
    if keeps_best:
        selection_metric(config)
    is_benchmark = (
        config.benchmarks and (config.metric or "").startswith("eval/") and config.metric not in builtin_metrics(config)
    )
    if not (held_out or is_benchmark) and (keeps_best or (config.metric or "").startswith("eval/")):
        needs = "train.keep_best and train.patience need" if keeps_best else f"metric={config.metric} needs"
        raise UserError(
            f"{needs} held-out examples, and there are none. "
            "Set data.eval_path to a file, or raise data.eval_fraction or data.max_eval_examples."
        )


def restore_best(run: Run) -> None:
    """Make the summary's best match the best checkpoint, which may be later than the step being resumed."""
    if not run.config.train.keeps_best:
        return
    if not run.checkpoint:
        run.best.clear()
        return
    kept, known = run.best.latest(), run.summary.best
    best = TrainState.parse(kept.state).summary.best if kept else None
    if known and not best:
        run.warn(f"The weights of step {known.step}, the best so far, are lost. best/ is chosen among the later steps.")
    if not (best and known and best.step == known.step):
        run.summary.best = best


def update_best(run: Run, model: nn.Module, step: int, metrics: Metrics) -> str | None:
    """Keep the weights if this evaluation is the best so far, and return a reason to stop if patience has run out.

    An evaluation that a resumed run repeats counts once.
    """
    config, summary = run.config, run.summary
    if not config.train.keeps_best:
        return None
    (name, sign), best, found = selection_metric(config), summary.best, prefixed("eval", finite(metrics, omit=True))
    if name not in found and not best:
        raise unknown_metric(name, found)
    value = run.ranks.gather(found.get(name, math.nan))[0]  # all ranks must decide alike
    if not best or (step > best.step and sign * value > sign * best.value):
        summary.best = Best(step, name, value, metrics)
        run.save(TrainState(step), model, None, run.best)
    elif step > best.step:
        best.later = sorted({*best.later, step})
        if len(best.later) >= (config.train.patience or math.inf):
            return (
                f"{name} was at its best at step {best.step:,}, and train.patience={config.train.patience} "
                "evaluations since then have not improved on it."
            )
    return None


def save_best(run: Run) -> None:
    """Write best/ from the best checkpoint. This loads the model again, so release the policy first."""
    config, ranks, best, kept = run.config, run.ranks, run.summary.best, run.best.latest()
    if not (best and kept):
        raise UserError(f"The best weights in {run.best.folder} are lost. {run.folder / 'model'} holds the last ones.")
    model = rebuild_model(config, run.summary, policy_files(config), ranks)
    kept.load(model.scorer.model)
    scratch = run.best.folder
    card = model_card(config, replace(TrainState.parse(kept.state).summary, steps=best.step))
    model.save(scratch, card, merge=ranks.on_main((run.folder / "model").exists))

    def move() -> None:
        if (scratch / "adapter").exists():
            (scratch / "model").mkdir(exist_ok=True)  # it is missing if only the adapter was saved
            (scratch / "adapter").rename(scratch / "model" / "adapter")
        with atomic_write(run.folder / BEST) as target:
            (scratch / "model").rename(target)

    ranks.on_main(move)
    if best.step == run.summary.first_step:
        run.warn(f"No step improved {best.metric}, so best/ holds the weights that this run began with.")
