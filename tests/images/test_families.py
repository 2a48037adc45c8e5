"""Each family against a plain pass through its own processor."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from PIL import Image

from conf.schema import Data, Sampling
from data.examples import Example, Response
from data.layouts.detection import RowReader
from data.reading.images import ImageSources
from data.reading.rows import Row
from data.tokens.encoder import Encoder
from tests.images.families import FAMILIES, load, plain_inputs, plain_log_probs, user
from tests.support import configure
from trainers.distributed.ranks import join_ranks
from trainers.kernels.graphs import dry_run
from trainers.models.roles import policy_files
from trainers.models.vocabulary import load_vocabulary
from trainers.sampling.decoding import OpenTurn, force
from trainers.sampling.engine import SamplingEngine
from trainers.sampling.turn_decoding import Asked, TurnDecoder
from trainers.scoring.loaded import LoadedModel
from trainers.scoring.vision import Vision

QUICK = ("idefics3", "qwen3_vl", "gemma3")
EACH = [family if family in QUICK else pytest.param(family, marks=pytest.mark.slow) for family in FAMILIES]
REPLIES = ("A cat.", "A dog, I think.")


@pytest.fixture
def prompts(tmp_path):
    """The same text with two images, two images in one turn, a later turn that repeats one, and text alone."""
    a, b, c = (Image.open(tmp_path / f"{seed}.png") for seed in range(3))
    answered = [user(a, "What is it?"), {"role": "assistant", "content": "Hm."}]
    return [
        [user(a, "What is it?")],
        [user(b, "What is it?")],
        [user("Compare ", c, " with ", a)],
        [*answered, user("And ", c, "?")],
        [user("What is it?")],
    ]


def loaded(folder, *overrides):
    config = configure(f"model.path={folder}", "train.precision=fp32", *overrides)
    vocabulary = load_vocabulary(config)
    vocabulary.has_images = True
    return LoadedModel(config, policy_files(config), vocabulary, join_ranks())


def examples_of(model, prompts):
    reader, encoder = RowReader(images=ImageSources(False)), Encoder(model.vocabulary.tokenizer, Data())
    rows = [Row({"prompt": prompt, "chosen": REPLIES[0], "rejected": REPLIES[1]}, "rows", "") for prompt in prompts]
    return encoder.encode([draft for row in rows for draft in encoder.draft(reader.read(row), Counter())])


@pytest.mark.parametrize("layout", ["packed", pytest.param("padded", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", EACH)
def test_scores_and_gradients_equal_a_plain_pass(family, layout, folder_of, prompts, encoded):
    folder = folder_of(family)
    model, plain = loaded(folder, f"train.layout={layout}", "model.vision=all"), load(folder)
    examples, weights = examples_of(model, prompts), torch.linspace(-1, 2, 2 * len(prompts))
    for example, prompt in zip(examples, prompts, strict=True):
        assert list(map(int, example.prompt)) == plain_inputs(folder, prompt).input_ids[0].tolist()
    encoded.clear()
    scores = model.scorer(model.scorer.batch_of(examples))
    expected = torch.stack([plain_log_probs(plain, folder, p, reply).sum() for p in prompts for reply in REPLIES])
    assert (expected[0] - expected[2]).abs() > 1e-2
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-4)
    assert len(encoded) == (3 if layout == "packed" else 0)
    (scores @ weights).backward()
    (expected @ weights).backward()
    ours = dict(model.scorer.model.named_parameters())
    for name, weight in plain.named_parameters():
        theirs = torch.zeros_like(weight) if weight.grad is None else weight.grad
        torch.testing.assert_close(ours[name].grad, theirs, rtol=1e-3, atol=1e-4 * (1 + theirs.abs().max().item()))


@pytest.mark.parametrize("family", EACH)
def test_each_sampler_gives_a_plain_passs_log_probabilities(family, folder_of, prompts, encoded, monkeypatch):
    folder = folder_of(family)
    model, plain = loaded(folder), load(folder)
    ids = [example.prompt for example in examples_of(model, prompts)]
    engine = SamplingEngine(model.scorer, Sampling(max_new_tokens=4, batch_tokens=10_000), [2], 300)
    seeds = [[number] for number in range(len(ids))]

    def check(turns):
        for prompt, turn in zip(prompts, turns, strict=True):
            with torch.no_grad():
                expected = plain_log_probs(plain, folder, prompt, turn.ids)
            found = model.executor.score([Example(turn.input.ids, [Response(turn.ids)])])
            torch.testing.assert_close(found[0], expected.sum(), rtol=1e-5, atol=1e-4)
            torch.testing.assert_close(torch.tensor(turn.logprobs), expected, rtol=1e-5, atol=1e-4)

    engine._sample_tokens = lambda logits, noise: force(logits, 7 + (noise * 250).long())
    encoded.clear()
    check([turns[1] for turns in engine.sample(ids, 2, seeds)])
    with engine.turn_batch(len(ids)) as batch:
        assert isinstance(batch, TurnDecoder)
        turns = [OpenTurn.seeded(prompt, 1, seed, 4)[0] for prompt, seed in zip(ids, seeds, strict=True)]
        for wave in (turns[:1], turns[1:]):  # the fourth continues the first
            batch.waiting += map(Asked, range(len(wave)), wave)
            while batch:
                batch.step()
    check(turns)
    monkeypatch.setattr(engine, "_capture", lambda: dry_run(torch.device("cpu")))
    check([turn for (turn,) in engine.sample(ids, 1, seeds)])
    assert len(encoded) == 3
    model.scorer.sampling.continuous = False
    check([turn for (turn,) in engine.sample(ids, 1, seeds)])


def test_a_model_that_fails_the_proof_with_an_image_is_padded(folder_of, prompts, monkeypatch, caplog):
    monkeypatch.setattr(Vision, "_has_axes", False)
    folder = folder_of("qwen3_vl")
    model = loaded(folder)
    assert not model.scorer.packed and "Packing of images" in caplog.text
    expected = [plain_log_probs(load(folder), folder, prompts[2], reply).sum().item() for reply in REPLIES]
    assert model.executor.score(examples_of(model, prompts[2:3])).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("gigabytes", "passes"), [(1, 1), (0, 2)])
def test_a_frozen_tower_encodes_an_image_again_only_if_the_cache_is_full(
    gigabytes, passes, folder_of, prompts, encoded
):
    model = loaded(folder_of("idefics3"), f"model.image_cache_gb={gigabytes}")
    examples = examples_of(model, prompts[:1])
    encoded.clear()
    assert torch.equal(model.executor.score(examples), model.executor.score(examples))
    assert len(encoded) == passes and model.vocabulary.image_cache.size <= gigabytes * 1e9


def test_models_share_encodings_only_if_their_towers_are_equal(folder_of, prompts, encoded):
    first = loaded(folder_of("idefics3"))
    examples, config = examples_of(first, prompts[:1]), first.builder.config
    first.executor.score(examples)
    for seed, expected in ((0, 0), (1, 1)):
        files = replace(first.builder.files, path=str(folder_of("idefics3", seed)), setting="model.reference")
        other = LoadedModel(config, files, first.vocabulary, first.ranks)
        encoded.clear()
        other.executor.score(examples)
        assert len(encoded) == expected
