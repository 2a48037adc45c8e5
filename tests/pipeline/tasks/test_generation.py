"""`task=generate`, against transformers' own decoding and against rewards worked out again."""

import json
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

import preftune
from data.errors import UserError
from pipeline.runs.row_file import RowFile
from pipeline.tasks import generation
from tests.agents import given as agents
from tests.hooks import Crash
from tests.rewards import letters
from tests.support import REWARDS, Result, configure, launch, phrase, write_rows
from tests.teachers import write_model
from tests.trainers.sampling.stand_in import StandIn
from trainers.models import tiny

slow = pytest.mark.slow
FILE, TOKENIZER = "generations.jsonl", tiny.tiny_tokenizer()
REWARD = ("reward=function", f"reward.function={REWARDS}:letters")
ROWS = [{"prompt": [{"role": "user", "content": f"{at}. {phrase(at, 1 + at % 3)}?"}], "id": at} for at in range(7)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), 1)


@pytest.fixture
def generate(run, model, tmp_path):
    def start(*overrides, rows=ROWS, **options):
        data = ("data=local", f"data.path={write_rows(tmp_path / 'prompts.jsonl', rows)}")
        return run("task=generate", f"model.path={model}", "sampling.max_new_tokens=8", *data, *overrides, **options)

    return start


def text(completion):
    return completion[0]["content"]


def greedy(model, rows):
    plain = AutoModelForCausalLM.from_pretrained(model)
    for row in rows:
        prompt = TOKENIZER.apply_chat_template(row["prompt"], add_generation_prompt=True).input_ids
        ids = plain.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)[0, len(prompt) :]
        yield TOKENIZER.decode(ids, skip_special_tokens=True), ids[-1].item() == TOKENIZER.eos_token_id


def test_every_row_gets_the_completion_of_plain_decoding_in_order(generate, model, monkeypatch):
    monkeypatch.setattr(generation, "_ON_CPU", 3)
    lines = generate("sampling.temperature=0").lines(FILE)
    assert [{"prompt": line["prompt"], "id": line["id"]} for line in lines] == ROWS
    assert [(text(line["completion"]), line["finished"]) for line in lines] == list(greedy(model, ROWS))


def test_the_best_and_the_pairs_are_chosen_among_the_same_samples(generate):
    everything, best, pairs = (
        generate(*REWARD, "generate.samples=3", f"generate.keep={keep}") for keep in ("all", "best", "pairs")
    )
    lines = everything.lines(FILE)
    rewards = [line["reward"] for line in lines]
    assert len(lines) == 21 and rewards == letters(None, [text(line["completion"]) for line in lines])
    groups = [lines[at : at + 3] for at in range(0, 21, 3)]
    tops = [max(line["reward"] for line in group) for group in groups]
    bottoms = [min(line["reward"] for line in group if text(line["completion"])) for group in groups]
    assert [line["reward"] for line in best.lines(FILE)] == tops
    assert [letters(None, [text(line["chosen"]), text(line["rejected"])]) for line in pairs.lines(FILE)] == [
        [top, bottom] for top, bottom in zip(tops, bottoms, strict=True) if top > bottom
    ]
    means = torch.tensor(rewards).view(7, 3).mean(1)
    assert everything.summary["eval"]["reward"] == pytest.approx(means.mean().item())
    assert everything.summary["eval"]["reward_stderr"] == pytest.approx(means.std().item() / 7**0.5)


@pytest.mark.parametrize(("keep", "mode"), [("pairs", "dpo"), pytest.param("best", "sft", marks=slow)])
def test_what_is_written_trains_as_it_is_whatever_else_the_rows_held(generate, run, keep, mode):
    old = {"score_chosen": 1, "score_rejected": 1, "answer": "An old answer", "reward": 5, "feedback": "👎"}
    result = generate(*REWARD, "generate.samples=4", f"generate.keep={keep}", rows=[row | old for row in ROWS])
    lines = result.lines(FILE)
    assert {name: lines[0].get(f"original_{name}", lines[0].get(name)) for name in old} == old
    plain = [
        {name: line[name] for name in ("prompt", "completion", "chosen", "rejected") if name in line} for line in lines
    ]
    whole, bare = (run(f"mode={mode}", rows=rows) for rows in (lines, plain))
    assert whole.summary["data"]["train"]["examples"] > 3 and whole.lines() == bare.lines()


@slow
def test_questions_that_a_model_without_a_template_read_as_a_transcript_train_as_one(generate, run, tmp_path):
    plain = tiny.tiny_tokenizer()
    plain.chat_template = None
    base = f"model.path={write_model(tmp_path / 'base', 1, plain)}"
    lines = generate(base, rows=[{"instruction": f"Count to {at}."} for at in range(6)]).lines(FILE)
    assert lines[1]["prompt"] == "\n\nHuman: Count to 1.\n\nAssistant:"
    assert not run("mode=sft", base, rows=lines).summary.get("added_template")


def test_empty_samples_do_not_stop_the_training(generate, run):
    lines = generate("generate.samples=2").lines(FILE)
    empty = sum(not text(line["completion"]).strip() for line in lines)
    assert empty > 0.05 * len(lines)
    assert run("mode=sft", rows=lines).summary["data"]["train"]["dropped"] == {"empty sample": empty}


@pytest.fixture
def killed(generate, monkeypatch):
    """A run that dies after it has written its second chunk, and before it has recorded that."""
    monkeypatch.setattr(generation, "_ON_CPU", 4)
    append = RowFile.append

    def dying(self, lines, groups):
        if self.written.rows:
            self.path.write_bytes(self.path.read_bytes() + b'{"prompt": "half a li')
            raise Crash
        append(self, lines, groups)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(RowFile, "append", dying)
        generate(*REWARD, "generate.samples=2", folder="killed")
    return lambda *more, **options: generate(*REWARD, "generate.samples=2", *more, **options)


def test_a_killed_run_resumes_with_no_row_lost_or_repeated(killed):
    resumed, whole = killed(folder="killed"), killed()
    assert (resumed.folder / FILE).read_bytes() == (whole.folder / FILE).read_bytes()
    assert resumed.summary["eval"] == whole.summary["eval"] and len(whole.lines(FILE)) == 14


@slow
def test_other_rows_other_settings_or_an_edited_file_are_refused_and_nothing_is_lost(killed, tmp_path):
    path = tmp_path / "killed" / FILE
    before = path.read_bytes()
    for change, message in (({"rows": ROWS[::-1]}, "changed"), ({}, "sampling.temperature")):
        with pytest.raises(UserError, match=message):
            killed(*["sampling.temperature=0.5"] * (not change), folder="killed", **change)
        assert path.read_bytes() == before
    path.write_bytes(edited := before.replace(b"user", b"User"))
    with pytest.raises(UserError, match="has changed since it was written"):
        killed(folder="killed")
    assert path.read_bytes() == edited


@slow
def test_a_signal_stops_it_between_chunks_and_the_same_command_finishes(model, tmp_path):
    (tmp_path / "stop.py").write_text(
        "import os\n"
        "def reward(prompts, replies, id):\n"
        "    if 70 in id and os.environ.get('STOP'):\n"
        "        os.kill(os.getpid(), int(os.environ['STOP']))\n"
        "    return [float(len(reply)) for reply in replies]\n"
    )
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{at}?", "id": at} for at in range(200)])
    given = ("task=generate", f"model.path={model}", "data.path=rows.jsonl", "sampling.max_new_tokens=4")
    given += ("reward=function", "reward.function=stop.py:reward")
    launch(tmp_path, *given, "run_dir=whole")
    for number in (signal.SIGTERM, signal.SIGKILL):
        assert launch(tmp_path, *given, f"run_dir={number.name}", check=False, STOP=str(number.value)).returncode
        assert 0 < len(Result(tmp_path / number.name).lines(FILE)) < 200
        assert "Resuming after" in launch(tmp_path, *given, f"run_dir={number.name}").stdout
        assert (tmp_path / number.name / FILE).read_bytes() == (tmp_path / "whole" / FILE).read_bytes()


@slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_write_what_one_process_writes(generate, model, tmp_path, parallel):
    given = (*REWARD, "generate.samples=2", "train.precision=fp32", "sampling.max_new_tokens=8")
    one = generate(*given)
    where = (f"model.path={model}", "data.path=prompts.jsonl", "run_dir=two", f"parallel={parallel}")
    launch(tmp_path, "task=generate", *given, *where, ranks=2)
    assert Result(tmp_path / "two").lines(FILE) == one.lines(FILE)


@slow
def test_a_vllm_server_is_given_the_weights_once(generate, model, monkeypatch, tmp_path):
    monkeypatch.setattr(generation, "_ON_SERVER", 3)
    server = StandIn(write_model(tmp_path / "other", 5))
    try:
        lines = generate("sampling.engine=vllm", f"sampling.url={server.url}", "sampling.temperature=0").lines(FILE)
    finally:
        server.stop()
    assert [(text(line["completion"]), line["finished"]) for line in lines] == list(greedy(model, ROWS))


@slow
def test_an_agents_episodes_are_written_as_conversations_that_train(generate, run, tmp_path):
    caller = f"model.path={agents.write_caller(tmp_path / 'caller')}"
    given = (
        f"agent.tools=[{agents.HERE}:add]",
        "sampling.max_new_tokens=3",
        "agent.max_turns=3",
        "data.max_length=2000",
    )
    lines = generate(caller, *given, "generate.samples=4", rows=agents.ROWS).lines(FILE)
    assert any(turn["role"] == "tool" for line in lines for turn in line["completion"])
    assert {line["tools"][0]["function"]["name"] for line in lines} == {"add"}
    assert run("mode=sft", caller, "data.max_length=2000", rows=lines).summary["steps"]


@slow
def test_as_a_stage_it_samples_from_the_stage_before_and_feeds_the_next(model, tmp_path):
    rows = [row | {"completion": [{"role": "assistant", "content": "Yes."}]} for row in ROWS]
    given = ("stages=[sft,generate,dpo]", f"model.path={model}", "generate.samples=4", "generate.keep=pairs")
    given += ("sampling.max_new_tokens=8", f"cache_dir={tmp_path}", "data.eval_fraction=0")
    staged = preftune.train(*given, data=rows, reward=letters, run_dir=tmp_path / "run")
    sft, written = staged.stages["sft"], staged.stages["generate"]
    assert written.config["model"]["path"] == staged.config["model"]["path"] == str(sft.model_path)
    assert staged.summary["data"]["train"]["rows"] == len(written.rows_path.read_text().splitlines()) > 3
    again = preftune.train(*given, data=rows, reward=letters, run_dir=(tmp_path / "run").rename(tmp_path / "moved"))
    assert again.summary == staged.summary


def test_from_python_the_result_names_its_file(model, tmp_path):
    given = (f"model.path={model}", "sampling.max_new_tokens=4", f"cache_dir={tmp_path}")
    result = preftune.generate(*given, data=ROWS, reward=letters, run_dir=tmp_path / "run")
    assert [json.loads(line)["id"] for line in result.rows_path.read_text().splitlines()] == list(range(7))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=generate generate.keep=best generate.samples=2", "compares rewards"),
        ("task=generate generate.keep=pairs reward=exact", "must differ"),
        ("task=generate mode=distill teacher.path=a", "name the model in model.path"),
        ("generate.samples=2", "task=generate"),
        ("task=score", "needs a reward"),
    ],
)
def test_a_job_on_rows_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        configure(*overrides.split())
