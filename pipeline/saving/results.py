"""What a run saves when training ends: its final state, its model, and its best model if it keeps one."""

from torch.optim import Optimizer

from pipeline.process.console import activity, say
from pipeline.reporting.card import model_card
from pipeline.runs.run import Run
from pipeline.runs.space import why_no_final_state, why_unmerged
from pipeline.runs.state import TrainState
from pipeline.saving.best import save_best
from trainers.models.adapter_base import record_base
from trainers.runtime.memory import free_memory
from trainers.scoring.loaded import LoadedModel


@activity("Saving the final state")
def save_final_state(run: Run, state: TrainState, policy: LoadedModel, optimizer: Optimizer | None) -> None:
    """Save what `continue_from` needs, unless the model would then not fit the disk. The optimizer's state is freed."""
    model = policy.scorer.model
    run.writing.wait()
    run.final.clear()
    if run.config.train.final_state:
        if reason := run.ranks.on_main(lambda: why_no_final_state(run.config, run.folder, model)):
            run.warn(f"{reason}, so it is not kept. continue_from can still start from the model.")
        else:
            run.save(state, model, optimizer, run.final, wait=True)
    if optimizer:
        optimizer.state.clear()
    free_memory()


@activity("Saving the model")
def save_results(run: Run, policy: LoadedModel) -> None:
    """Write model/, adapter/ and best/, and mark the run as finished. The policy cannot be used afterwards."""
    config, ranks = run.config, run.ranks
    unmerged = ranks.on_main(lambda: why_unmerged(config, run.folder, policy.scorer.model))
    if unmerged and config.model.save_merged == "auto":
        say(f"{unmerged}, so adapter/ is saved alone. task=export run_dir={run.folder} merges it.")
    if config.model.lora.rank:
        ranks.on_main(lambda: record_base(run.folder, policy.source.path))
    run.summary.lost_to_rounding = lost = policy.save(run.folder, model_card(config, run.summary), merge=not unmerged)
    if lost is not None:
        say(f"model/ is in {config.model.save_dtype}, and keeps {1 - lost:.1%} of the learned change.")
    if config.train.keeps_best:
        policy.release()
        save_best(run)
    run.end("finished")
    if config.train.keeps_best:
        run.best.clear()
    # The checkpoints go last, because a run that is killed before this point resumes from them.
    if not config.train.final_state and "train.keep_checkpoints" not in config.overridden:
        run.checkpoints.clear()
