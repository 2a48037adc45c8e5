"""CUDA graphs in training, and steps in which the host does not wait."""

import pytest
import torch

from conf.schema import Sampling
from data.batching.batches import packed_batch, to_device
from tests.gpu.support import GPU, fast, needs_gpu, not_rehearsed, our_warnings, relative_errors
from tests.trainers.architectures import VOCABULARY, build
from tests.trainers.patches.test_fusing import made
from tests.trainers.scoring.test_captured import all_gradients, varied_batches
from tests.trainers.scoring.test_scoring import examples, plain_scores
from tests.trainers.training.test_loop import trainer_and_step
from trainers.sampling.engine import SamplingEngine
from trainers.scoring import captured

pytestmark = needs_gpu


@pytest.mark.parametrize(
    ("family", "weights"), [("gpt2", "fp32"), ("qwen3", "fp32"), ("llama", "lora"), ("lfm2", "fp32")]
)
def test_cuda_graphs_give_a_plain_passs_scores_and_gradients_as_the_weights_change(family, weights, caplog):
    model, plain = made(family, weights)
    for weight in (weight for weight in model.parameters() if weight.dtype == torch.bfloat16):
        weight.data = weight.data.half()
    body = captured.captured_body(scorer := fast(family, torch.float16, model))
    assert body and our_warnings(caplog) == []
    for _ in range(2):
        scorer.zero_grad(), plain.zero_grad()
        body.gradients.attach()
        for rows in varied_batches():
            (expected := plain_scores(plain, rows)).mean().backward()
            with torch.no_grad():
                scores = scorer(body.with_states(packed_batch(rows).to(GPU)))
            torch.testing.assert_close(scores.cpu(), expected.detach(), rtol=1e-3, atol=0.01)
            scorer(body.with_states(packed_batch(rows).to(GPU))).mean().backward()
        assert (all_gradients(model) - all_gradients(plain)).norm() < 5e-3 * all_gradients(plain).norm()
        for weight in (weight for side in (model, plain) for weight in side.parameters() if weight.requires_grad):
            weight.data.mul_(0.75)


@not_rehearsed
def test_a_model_that_makes_the_host_wait_gets_no_graphs_and_still_trains_and_samples(caplog):
    scorer = fast("llama")
    norm = scorer.model.model.norm.forward
    scorer.model.model.norm.forward = lambda hidden: norm(hidden + 0 * hidden.sum().item())
    assert captured.captured_body(scorer) is None
    SamplingEngine(scorer, Sampling(max_new_tokens=16), [2], VOCABULARY).sample([[5, 6]], 2, [[0]])
    assert ["synchronizing" in warning for warning in our_warnings(caplog)] == [True, True]
    assert relative_errors(scorer, build("llama"), examples())[1] < 0.02


def test_cuda_graphs_of_delta_nets_give_a_plain_passs_scores_and_gradients(caplog):
    scorer, plain = fast("qwen3_5_text", torch.float16), build("qwen3_5_text")
    body = captured.captured_body(scorer)
    assert body and our_warnings(caplog) == []
    body.gradients.attach()
    for rows in 2 * varied_batches():
        scores, expected = scorer(body.with_states(packed_batch(rows).to(GPU))), plain_scores(plain, rows)
        scores.mean().backward(), expected.mean().backward()
        torch.testing.assert_close(scores := scores.detach().cpu(), expected.detach(), rtol=1e-3, atol=0.01)
    assert (all_gradients(scorer) - all_gradients(plain)).norm() < 0.02 * all_gradients(plain).norm()


@not_rehearsed  # tests/trainers/training/test_loop.py looks for the same on a CPU
@pytest.mark.parametrize("mode", ["sft", "dpo", "kto"])
def test_the_host_does_not_wait_inside_a_step(mode):
    trainer, step = trainer_and_step(fast("llama"), mode)
    trainer.executor.may_capture = mode != "sft"
    with trainer.executor.training():
        trainer.queue(trainer.prepare(step), 1e-3)  # the first makes the optimizer's state and the graphs
        torch.cuda.set_sync_debug_mode("error")
        try:
            queued = trainer.queue(trainer.prepare(step), 1e-3)
            with pytest.raises(RuntimeError, match="synchroniz"):
                trainer.read(queued)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@not_rehearsed
def test_a_pinned_copy_arrives_whole_though_its_source_is_gone(monkeypatch):
    pinned, pin = [], torch.Tensor.pin_memory
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(len(tensor)) or pin(tensor))
    copies = [to_device(torch.full((1 << 20,), number), GPU) for number in range(20)]
    assert [copy.unique().tolist() for copy in copies] == [[number] for number in range(20)]
    assert len(pinned) == 20
