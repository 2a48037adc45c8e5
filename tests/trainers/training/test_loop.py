"""A step is queued without the host waiting for the device."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from conf.schema import Mode, Train
from data.batching.batches import packed_batch
from data.examples import Example
from tests.trainers.architectures import build
from tests.trainers.scoring.test_fast_paths import packed
from tests.trainers.scoring.test_scoring import examples
from trainers.distributed.ranks import join_ranks
from trainers.kernels.embeddings import allocate_gradient_buffers
from trainers.losses.objectives import make_objective
from trainers.scoring.executor import Executor
from trainers.training.sequence_trainer import SequenceTrainer


class HostReads(TorchFunctionMode):
    """Records the calls that would make the host wait for a GPU."""

    WAITING = frozenset({"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"})

    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        masked = name == "__getitem__" and torch.is_tensor(args[1]) and args[1].dtype == torch.bool
        self.calls += [name] * (name in self.WAITING or masked)
        return function(*args, **kwargs or {})


class ScalarReads(TorchDispatchMode):
    """The same inside a backward pass, which a function mode does not see."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.overloadpacket in (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero)
        return function(*args, **kwargs or {})


def test_a_backward_pass_reads_no_result():
    allocate_gradient_buffers((scorer := packed(build("llama"))).model)
    total = scorer(packed_batch(examples())).sum()
    with ScalarReads() as reads:
        total.backward()
        total.item()
    assert reads.count == 1


def trainer_and_step(scorer, mode):
    objective, completions = make_objective(Mode(name=mode)), 2 if mode == "dpo" else 1
    rows = [Example(e.prompt, e.responses[:completions], [(0, 1)] * (completions - 1), True) for e in examples()[::2]]

    def reference(rows):
        return torch.zeros(sum(len(example.responses) for example in rows))

    trainer = SequenceTrainer(Executor(scorer, join_ranks(), 16), objective, reference, Train())
    return trainer, objective.collate(rows, 64)


@pytest.mark.parametrize("mode", ["sft", "dpo", "kto"])
def test_a_step_is_queued_without_reading_a_result(mode):
    trainer, step = trainer_and_step(packed(build("llama").to(join_ranks().device)), mode)
    ready = trainer.prepare(step)
    with HostReads() as queueing:
        queued = trainer.queue(ready, 1e-3)
    with HostReads() as reading:
        trainer.read(queued)
    assert queueing.calls == [] != reading.calls
