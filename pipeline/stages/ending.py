"""The end of a training: its final state, its model, and the best one if that is kept."""

from torch.optim import Optimizer

from pipeline.process.console import say
from pipeline.reporting.card import model_card
from pipeline.runs.outputs import lack_of_room_for_state
from pipeline.runs.run import Run
from pipeline.runs.state import CheckpointState
from pipeline.stages.best import save_best
from trainers.runtime.memory import free_memory
from trainers.scoring.loaded import LoadedModel


def keep_final_state(run: Run, state: CheckpointState, policy: LoadedModel, optimizer: Optimizer | None) -> None:
    """Save what `continue_from` needs, unless the model would then not fit the disk. The optimizer's state is freed."""
    model = policy.scorer.model
    run.final.clear()
    if run.config.train.final_state:
        if lack := run.ranks.on_main(lambda: lack_of_room_for_state(run.config, run.folder, model)):
            run.warn(f"{lack}, so it is not kept. continue_from can still go on from the model.")
        else:
            run.save(state, model, optimizer, run.final)
    if optimizer:
        optimizer.state.clear()
    free_memory()


def save_results(run: Run, policy: LoadedModel) -> None:
    """Write model/, adapter/ and best/, and mark the run as finished. That ends the policy's use."""
    run.summary.lost_to_rounding = lost = policy.save(run.folder, model_card(run.config, run.summary))
    if lost is not None:
        say(f"model/ is in {run.config.model.save_dtype}, and keeps {1 - lost:.1%} of the learned change.")
    if run.config.train.keeps_best:
        policy.release()
        save_best(run)
    run.end("finished")
    if run.config.train.keeps_best:
        run.best.clear()
