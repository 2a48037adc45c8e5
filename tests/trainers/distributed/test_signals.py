from tests.support import Result, launch

SIGNALLED = """
import os, signal
import train
from trainers.training.sequence_trainer import SequenceTrainer

queue = SequenceTrainer.queue

def signalled(self, *arguments):
    if self.steps_done == 1 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGTERM)
    return queue(self, *arguments)

SequenceTrainer.queue = signalled
train.main()
"""


def test_a_signal_to_one_rank_alone_makes_both_save_and_leave(tmp_path):
    (script := tmp_path / "signalled.py").write_text(SIGNALLED)
    quick = ("model=tiny", "mode=sft", "train.max_steps=4", "data.max_eval_examples=0")
    done = launch(tmp_path, *quick, "run_dir=run", ranks=2, check=False, script=script)
    assert Result(tmp_path / "run").summary["status"] == "interrupted", done.stderr[-3000:]
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-2"]
