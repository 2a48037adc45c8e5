"""Whole runs on images: each mode, what is saved, restarts and ranks."""

import base64
import io
import json
import re
import shutil
import signal
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid

from data.errors import UserError
from data.images import has_images
from data.storage import file_digest
from pipeline.reporting.report import report_page
from pipeline.tasks.chat import chat
from tests.hooks import CALLBACK
from tests.images.families import load, picture, plain_inputs, plain_log_probs, processor_of, user
from tests.pipeline.runs.test_restarts import assert_identical
from tests.support import Result, configure, launch, write_rows
from trainers.distributed.ranks import join_ranks
from trainers.models.files import ModelFiles
from trainers.sampling.engine import SamplingEngine

slow = pytest.mark.slow
SEEDS = (0, 1, 0, 3, None, None, 1, 3)
ROWS = [
    {"prompt": [{"role": "user", "content": "Why?"}], "chosen": f"Yes {at}", "rejected": "No"}
    | {"image": None if seed is None else f"{seed}.png"}
    for at, seed in enumerate(SEEDS)
]
STEPS = ("train.batch_size=4", "data.shuffle=false", "train.schedule=constant", "train.eps=1e-3")
REWARD = ("reward=function", f"reward.function={__name__}:varied")
SAMPLING = ("sampling.max_new_tokens=4", "mode.samples=2")


def varied(prompts, replies, completion_ids):
    return [sum(ids) % 17 for ids in completion_ids]


def messages(seed):
    return [user(*([] if seed is None else [picture(seed)]), "Why?")]


@pytest.fixture
def folder(folder_of):
    return folder_of("qwen3_vl")


@pytest.fixture
def train(run, folder):
    return lambda *overrides, rows=ROWS, **options: run(
        f"model.path={folder}", *STEPS, *overrides, rows=rows, **options
    )


def test_dpo_follows_a_plain_loop_and_encodes_each_image_once(train, folder, encoded):
    result = train("train.epochs=2", "mode.beta=0.1")
    assert len(encoded) == len(set(encoded)) == 3 + 1  # with that of the proof
    policy, reference, losses = load(folder), load(folder), []
    policy.model.visual.requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3, eps=1e-3, weight_decay=0)

    def margin(model, at):
        chosen, rejected = (
            plain_log_probs(model, folder, messages(SEEDS[at]), ROWS[at][s]) for s in ("chosen", "rejected")
        )
        return chosen.sum() - rejected.sum()

    for first in (0, 4, 0, 4):
        margins = torch.stack([margin(policy, at) - margin(reference, at).detach() for at in range(first, first + 4)])
        (loss := -logsigmoid(0.1 * margins).mean()).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert result.curve() == pytest.approx(losses, abs=1e-5)
    saved = result.folder / "model"
    with torch.no_grad():
        found = plain_log_probs(load(saved), saved, messages(1), "Yes")
        torch.testing.assert_close(found, plain_log_probs(policy, folder, messages(1), "Yes"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("vision", "rank"),
    [
        ("projector", 0),
        ("all", 2),
        *(pytest.param(*c, marks=slow) for c in [("all", 0), ("projector", 2), ("frozen", 2)]),
    ],
)
def test_what_is_trained_besides_the_language_model(vision, rank, train, folder):
    result = train("mode=sft", f"model.vision={vision}", f"model.lora.rank={rank}")
    before, after = load_file(folder / "model.safetensors"), result.weights()
    changed = {name for name in before if "visual" in name and not torch.equal(before[name], after[name])}
    assert any("merger" in name for name in changed) == (vision != "frozen")
    assert any("blocks" in name for name in changed) == (vision == "all")
    if rank:
        adapter, merged = (
            train("task=eval", f"model.path={result.folder / name}").summary["eval"] for name in ("adapter", "model")
        )
        assert adapter["loss"] == pytest.approx(merged["loss"], abs=1e-4)
        again = train(
            "mode=sft", f"model.vision={vision}", f"model.lora.rank={rank}", f"model.path={result.folder / 'adapter'}"
        )
        assert again.curve()[0] < result.curve()[0]


def test_processor_options_change_the_tokens_and_are_saved(run, folder_of):
    given = (f"model.path={folder_of('idefics3')}", "mode=sft")
    result = run(*given, "+data.processor_options.do_image_splitting=false", rows=ROWS[:2])
    assert result.summary["data"]["train"]["image_tokens"] == 2 * 7
    assert processor_of(result.folder / "model").image_processor.do_image_splitting is False
    with pytest.raises(UserError, match=r"processor_options\.split is no setting.*do_image_splitting"):
        run(*given, "+data.processor_options.split=false", rows=ROWS)
    with pytest.raises(UserError, match="takes only text"):
        run("+data.processor_options.do_image_splitting=false")


def test_a_size_wins_over_the_pixel_limits_in_qwens_files(run, folder, tmp_path):
    file = shutil.copytree(folder, tmp_path / "qwen") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"min_pixels": 70, "max_pixels": 300}))
    saved = run(f"model.path={file.parent}", "mode=sft", "+data.processor_options.size.longest_edge=100", rows=ROWS[:2])
    size = processor_of(saved.folder / "model").image_processor.size
    assert (size["shortest_edge"], size["longest_edge"]) == (70, 100)


def test_a_reference_must_prepare_images_as_the_policy_does(train, folder, tmp_path):
    file = shutil.copytree(folder, tmp_path / "other") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0.1] * 3}))
    with pytest.raises(UserError, match="prepares images differently"):
        train(f"model.reference={file.parent}")


def test_grpo_trains_on_what_it_drew_for_each_image(train, folder, encoded):
    result = train("mode=grpo", *REWARD, *SAMPLING, "mode.beta=0.1", "train.max_steps=1")
    assert len(encoded) == 3 + 1
    policy, lines, terms = load(folder), result.lines("samples.jsonl"), []
    policy.model.visual.requires_grad_(False)
    for seed, pair in zip(SEEDS, zip(lines[::2], lines[1::2], strict=True), strict=False):
        rewards = torch.tensor([float(line["reward"]) for line in pair])
        for line, advantage in zip(pair, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            terms.append(-advantage * plain_log_probs(policy, folder, messages(seed), line["reply_ids"]))
    torch.cat(terms).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item()
    assert result.curve("train/grad_norm") == pytest.approx([norm], rel=1e-3)
    assert report_page(result.folder).count('<img src="data:image/jpeg') >= 3


@slow
@pytest.mark.parametrize(
    "overrides",
    [
        ("mode=kto",),
        ("mode=reward",),
        ("mode=sft", "model.lora.rank=2", "model.quantization=nf4"),
        ("mode=sft", "train.gradient_checkpointing=true", "model.vision=all"),
        ("mode=iterative", "mode.rounds=2", "mode.prompts=4", *REWARD, *SAMPLING),
        ("mode=iterative", "mode.processor=csft", "mode.rounds=1", "mode.prompts=4", *REWARD, *SAMPLING),
        ("mode=distill", "teacher.path=TEACHER", "mode.on_policy=0.5", "sampling.max_new_tokens=4"),
    ],
    ids=" ".join,
)
def test_every_mode_sees_the_images_alike_in_both_layouts(overrides, train, folder_of):
    overrides = [item.replace("TEACHER", str(folder_of("qwen3_vl", 1))) for item in overrides]
    packed, padded = (train(*overrides, f"train.layout={layout}") for layout in ("packed", "padded"))
    other = train(*overrides, rows=[row | {"image": row["image"] and "2.png"} for row in ROWS])
    assert packed.curve("train/grad_norm") == pytest.approx(padded.curve("train/grad_norm"), rel=1e-3)
    assert packed.curve("train/grad_norm") != pytest.approx(other.curve("train/grad_norm"), rel=1e-3)


@slow
@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3", "gemma3", "qwen3_5"])
def test_a_reward_model_scores_with_the_images_that_it_was_trained_on(family, train, folder_of):
    rows = [
        {"prompt": ROWS[0]["prompt"], "chosen": "So", "rejected": "So", "image": "0.png", "rejected_image": "1.png"}
    ] * 4
    trained = train("mode=reward", f"model.path={folder_of(family)}", "train.epochs=4", "train.lr=1e-2", rows=rows)
    rows = [{"prompt": ROWS[0]["prompt"], "completion": "So", "image": f"{seed}.png"} for seed in (0, 1)]
    scored = train("task=score", "reward=model", f"reward.path={trained.folder / 'model'}", rows=rows).lines(
        "scores.jsonl"
    )
    saved = trained.folder / "model"
    model = ModelFiles(str(saved), "reward.path").weights(torch.float32, "SequenceClassification")
    states = [model.model(**plain_inputs(saved, messages(seed), "So")).last_hidden_state[0, -1] for seed in (0, 1)]
    assert [line["reward"] for line in scored] == pytest.approx([model.score(s).item() for s in states], abs=1e-4)
    assert scored[0]["reward"] > scored[1]["reward"] + 0.01
    pair = [
        {"prompt": ROWS[0]["prompt"], "chosen": "So", "rejected": "So", "image": "0.png", "rejected_image": "1.png"}
    ]
    (both,) = train("task=score", "reward=model", f"reward.path={saved}", rows=pair).lines("scores.jsonl")
    assert [both["chosen_reward"], both["rejected_reward"]] == pytest.approx([s["reward"] for s in scored], abs=1e-4)


@slow
@pytest.mark.parametrize(
    "overrides",
    [
        ("model.vision=all",),
        ("mode=grpo", *REWARD, *SAMPLING, "mode.updates=2"),
        ("mode=iterative", "mode.rounds=2", "mode.prompts=8", *REWARD, *SAMPLING),
    ],
    ids=["dpo", "grpo", "iterative"],
)
def test_a_stopped_run_resumes_exactly(overrides, train, stop_at, folder, tmp_path):
    rows = write_rows(tmp_path / "pictures.jsonl", ROWS)
    overrides = (f"model.path={folder}", f"data.path={rows}", *STEPS, *overrides, "train.epochs=2")
    stop_at(1, *overrides, number=signal.SIGTERM)
    assert_identical(train(*overrides, CALLBACK, folder="stopped"), train(*overrides))


@slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("vision", ["frozen", "all"])
def test_two_ranks_follow_one_although_one_has_no_image(parallel, vision, train, folder, tmp_path):
    rows = [ROWS[0], ROWS[4], ROWS[5], ROWS[4], ROWS[1], ROWS[3]]
    overrides = (f"model.path={folder}", *STEPS, "train.batch_size=2", f"model.vision={vision}", "train.lr=1e-3")
    data = ("data=local", f"data.path={write_rows(tmp_path / 'two.jsonl', rows)}", "data.eval_fraction=0")
    launch(tmp_path, *overrides, *data, "train.precision=fp32", f"parallel={parallel}", "run_dir=two", ranks=2)
    one, two = train(*overrides, rows=rows), Result(tmp_path / "two")
    assert two.curve("train/grad_norm") == pytest.approx(one.curve("train/grad_norm"), rel=1e-4)
    torch.testing.assert_close(two.weights(), one.weights(), atol=1e-5, rtol=0)


def brightness(replies, image):
    return [picture.getpixel((0, 0))[0] for picture in image]


def test_generated_and_scored_files_carry_their_images(run, folder, tmp_path):
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "1.png").read_bytes()).decode()
    rows = [{"prompt": prompt, "completion": "So", "image": url} for prompt in ("Why?", ROWS[0]["prompt"])]
    given = (f"model.path={folder}", "reward=function", f"reward.function={__name__}:brightness")
    files = {"generations.jsonl": ("task=generate", "sampling.max_new_tokens=4"), "scores.jsonl": ("task=score",)}
    for name, task in files.items():
        written = run(*given, *task, rows=rows).folder.rename(tmp_path / f"moved-{name[:3]}")
        assert [line["reward"] for line in Result(written).lines(name)] == [picture(1).getpixel((0, 0))[0]] * 2
        shutil.rmtree(tmp_path / "cache")
        shown = run("task=inspect", "mode=grpo", *given, f"data.path={written / name}", "sampling.max_new_tokens=4")
        marks = [re.findall("<image:.*?>", line["prompt"]) for line in shown.lines("examples.jsonl")]
        assert marks == [[f"<image:{file_digest(tmp_path / '1.png')}>"]] * 2


def test_inspection_and_the_plan_count_the_images(train, capsys):
    train("task=inspect")
    assert re.search(r"0\.png\s+\(24 x 16 pixels, 8 tokens\)", capsys.readouterr().out)
    train("task=plan")
    assert "have 6 images, which take 48" in capsys.readouterr().out


def test_a_server_is_refused_before_any_weights_load(train):
    with pytest.raises(UserError, match=r"sampling\.engine=builtin"):
        train("mode=grpo", *REWARD, "sampling.engine=vllm", "sampling.url=http://127.0.0.1:9")


def test_a_chat_answers_as_generate_does_with_a_picture_and_after_it(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "stdin", io.StringIO(f"/image gone.png\n/image '{tmp_path / '2.png'}'\nWhy?\n/reset\nHow?\n")
    )
    given = ("sampling.temperature=0", "sampling.max_new_tokens=6", f"cache_dir={tmp_path / 'cache'}")
    replies, stream = [], SamplingEngine.stream
    monkeypatch.setattr(
        SamplingEngine, "stream", lambda self, turn, *rest: replies.append(turn) or stream(self, turn, *rest)
    )
    chat(configure("task=chat", f"model.path={folder}", "train.precision=fp32", *given), join_ranks())
    for turn, asked in zip(replies, [user(Image.open(tmp_path / "2.png"), "Why?"), user("How?")], strict=True):
        inputs, unused = plain_inputs(folder, [asked]), list(range(len(processor_of(folder).tokenizer), 300))
        expected = load(folder).generate(**inputs, do_sample=False, max_new_tokens=6, suppress_tokens=unused)
        assert [*map(int, turn.input.ids), *turn.ids] == expected[0].tolist()


def test_a_chat_in_16_bits_is_shown_its_picture(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("/image 2.png\nWhy?\n"))
    monkeypatch.chdir(tmp_path)
    replies, stream = [], SamplingEngine.stream
    monkeypatch.setattr(
        SamplingEngine, "stream", lambda self, turn, *rest: replies.append(turn) or stream(self, turn, *rest)
    )
    given = ("train.precision=bf16", "sampling.max_new_tokens=2", "cache_dir=cache")
    chat(configure("task=chat", f"model.path={folder_of('idefics3')}", *given), join_ranks())
    assert replies[0].ids and has_images(replies[0].input.ids)
