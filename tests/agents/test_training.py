"""Whole runs with agents, against a plain pass over each turn and against TRL."""

import io
import json
import shlex
import signal
import sys
import threading
import time
from functools import wraps
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import preftune
from conf.schema import Agent, Config
from data.errors import UserError
from pipeline.config.layers import merge_stored_run
from pipeline.reporting.report import report_page
from pipeline.rollouts.rollouts import Rollouts
from pipeline.tasks.chat import chat
from tests.agents.given import HERE, ROWS, Counter, add, totals, varied
from tests.pipeline.algorithms.test_grpo import EPS, SAMPLES, advantages, assert_follows, distributions
from tests.pipeline.runs.test_restarts import assert_identical
from tests.support import Result, configure, launch, write_rows
from tests.tiny import TOKENIZER
from tests.trainers.sampling.served import on
from tests.trainers.sampling.stand_in import StandIn
from trainers.distributed.ranks import join_ranks

TOOLS, ENVIRONMENT = f"agent.tools=[{HERE}:add]", f"agent.environment={HERE}:Counter"
FUNCTION, VARIED = f"agent.function={HERE}:forgetful", ("reward=function", f"reward.function={HERE}:varied")
SMALL = (f"mode.samples={SAMPLES}", "sampling.max_new_tokens=4", "agent.max_turns=3", "train.batch_size=2")
GRPO = ("mode=grpo", *SMALL, "train.schedule=constant", f"train.eps={EPS}", "train.max_steps=2")
slow = pytest.mark.slow


@pytest.fixture
def grpo(run, caller):
    return lambda *overrides, **options: run(*GRPO, f"model.path={caller}", *overrides, rows=ROWS, **options)


def plain_loop(result, folder, beta=0.0):
    """Each step's figures, with each turn alone through the model's own forward pass."""
    policy, reference, steps = *(AutoModelForCausalLM.from_pretrained(folder) for _ in range(2)), []
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3, eps=EPS, weight_decay=0)
    for _, lines in groupby(result.lines("samples.jsonl"), key=lambda line: line["step"]):
        batch, terms = list(lines), []
        for line, advantage in zip(batch, advantages(batch, scale=True), strict=True):
            for turn in line["turns"]:
                ids = turn["reply_ids"]
                ours, theirs = (distributions(model, turn, 1)[range(len(ids)), ids] for model in (policy, reference))
                gap = theirs.detach() - ours
                terms.append((ours - ours.detach()).exp() * (beta * (gap.exp() - gap - 1) - advantage))
        (loss := torch.cat(terms).mean()).backward()
        steps.append(
            {"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item()}
        )
        optimizer.step()
        optimizer.zero_grad()
    return steps


def forks(line):
    turns = line["turns"]
    seen = [turn["prompt_ids"] + turn["reply_ids"] for turn in turns]
    return any(turn["prompt_ids"][: len(ids)] != ids for ids, turn in zip(seen, turns[1:], strict=False))


def test_a_step_with_tools_equals_a_plain_pass_over_each_turn(grpo, caller, capsys):
    result = grpo(TOOLS, *VARIED, "train.show_replies=1", f"+reward.terms.other.function={HERE}:varied")
    lines = result.lines("samples.jsonl")
    assert {len(line["turns"]) for line in lines} == {1, 2, 3} and not any(map(forks, lines))
    assert {"role": "tool", "name": "add", "content": "7"} in [
        message for line in lines for message in line["messages"]
    ]
    assert_follows(result, plain_loop(result, caller))
    first = lines[: 2 * SAMPLES]
    assert result.curve("train/turns")[0] == sum(len(line["turns"]) for line in first) / len(first)
    assert result.curve("train/completions/mean_length")[0] == sum(len(line["reply_ids"]) for line in first) / len(
        first
    )
    cut = [line["turns"][-1]["finish_reason"] == "length" for line in first]
    assert result.curve("train/completions/clipped_ratio")[0] == sum(cut) / len(first)
    assert "An episode of step 1" in capsys.readouterr().out
    page = report_page(result.folder)
    for title in ("Reward: other", "Turns in an episode", "tool calls that fail", "Worst of the latest", "calls add("):
        assert title in page
    saved = AutoTokenizer.from_pretrained(result.folder / "model")
    asked = [{"role": "user", "content": lines[0]["prompt"]}]
    assert saved.apply_chat_template(asked, tools=[add], add_generation_prompt=True).input_ids == lines[0]["prompt_ids"]


@pytest.mark.parametrize(
    "split",
    [
        "train.micro_tokens=8",
        *(pytest.param(split, marks=slow) for split in ("train.layout=padded", "mode.kl=sampled")),
    ],
)
def test_a_forked_episode_trains_each_turn_once_on_any_split(grpo, caller, split):
    result = grpo(FUNCTION, "mode.beta=0.1", split)
    assert all(forks(line) and line["reward"] == line["terms"]["agent"] for line in result.lines("samples.jsonl"))
    assert_follows(result, plain_loop(result, caller, beta=0.1))


def test_an_environment_gives_a_reward_and_goes_to_the_reward_functions(grpo, caller):
    result = grpo(ENVIRONMENT, "reward=function", f"reward.function={HERE}:totals", "train.max_steps=1")
    for line in result.lines("samples.jsonl"):
        calls = [call for message in line["messages"][:-1] for call in message.get("tool_calls", ())]
        total = ROWS[line["index"]]["answer"] + sum(sum(call["function"]["arguments"].values()) for call in calls)
        assert line["terms"] == {"function": total, "Counter": total}
    assert_follows(result, plain_loop(result, caller))


def test_an_mcp_server_is_started_only_by_a_command_that_names_it():
    stored = Config(agent=Agent(mcp="python server.py"))
    with pytest.raises(UserError, match=r"Set agent\.mcp to it again"):
        merge_stored_run(stored, configure("mode=grpo"))
    for server in ("http://me:abc@host/mcp", "x postgres://me:abc@db", "x --access-token=abc", "x -H Bearer abc"):
        with pytest.raises(UserError, match=r"agent\.mcp may hold a key") as error:
            configure("mode=grpo", f"agent.mcp='{server}'")
        assert "abc" not in str(error.value)
    assert configure("mode=grpo", "agent.mcp='server-valkey localhost --primary-key id'").agent.starts_server


def test_a_call_that_outlasts_the_timeout_ends_its_episode(grpo, monkeypatch):
    monkeypatch.setattr(f"{HERE}.add", wraps(add)(lambda a, b: time.sleep(3)))
    result = grpo(TOOLS, *VARIED, "agent.timeout=0.05", "train.max_steps=1")
    assert result.curve("train/episodes/timed_out")[0] > 0 and "agent.timeout" in result.summary["warnings"][0]


@slow
@pytest.mark.parametrize("agent", [(TOOLS, *VARIED), (ENVIRONMENT, "mode.updates=2", "train.max_steps=4"), (FUNCTION,)])
def test_a_killed_run_ends_bit_identical(grpo, stop_at, caller, agent, tmp_path):
    overrides = ("train.max_steps=3", "train.save_every=1", *agent, "data.eval_fraction=0.5", "train.batch_size=1")
    whole = grpo(*overrides, "callbacks=[]")
    rows = ("data=local", f"data.path={write_rows(tmp_path / 'rows.jsonl', ROWS)}", *GRPO, f"model.path={caller}")
    stop_at(1, *rows, *overrides, number=signal.SIGTERM)
    resumed = grpo(*rows, *overrides, folder="stopped")
    assert_identical(whole, resumed)
    assert whole.lines("samples.jsonl") == resumed.lines("samples.jsonl")


@slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_sample_and_train_as_one(grpo, caller, tmp_path, parallel):
    agent = (ENVIRONMENT, "reward=function", f"reward.function={HERE}:totals")
    rows = ("data=local", f"data.path={write_rows(tmp_path / 'rows.jsonl', ROWS)}", "data.eval_fraction=0")
    given = (*GRPO, f"model.path={caller}", *rows, *agent, "train.lr=1e-3", "train.precision=fp32")
    launch(tmp_path, *given, f"parallel={parallel}", "run_dir=two", ranks=2)
    two = Result(tmp_path / "two")
    assert two.lines("samples.jsonl") == grpo(*agent).lines("samples.jsonl")
    assert_follows(two, plain_loop(two, caller))


@slow
@pytest.mark.parametrize("setting", ["sampling.ahead=false", "sampling.ahead=true", "sampling.colocate=true"])
def test_episodes_on_a_server_that_restarts_between_two_turns(grpo, caller, setting):
    server, later = StandIn(caller), []

    def before(route, body):
        if body.get("n") == 1 and body["prompt"].count(TOKENIZER.eos_token_id) > 1:
            later.append(body)
            if len(later) == 6:
                server.restart()

    server.before = before
    try:
        result = grpo(
            TOOLS, *VARIED, *on(server), setting, "train.max_steps=3", "data.eval_fraction=0.5", "data.max_length=1024"
        )
    finally:
        server.stop()
    assert len(later) > 6 and max(result.curve("train/turns")) > 1
    if "ahead=true" not in setting:
        assert max(result.curve("train/sampling/sampling_logp_difference/max")) < 1e-4
        assert_follows(result, plain_loop(result, caller))


@slow
@pytest.mark.parametrize("processor", ["iter_dpo", "labels", "rs"])
def test_rounds_train_on_episodes_and_their_pairs_can_be_read_as_data(run, caller, processor):
    given = ("mode=iterative", *SMALL, f"model.path={caller}", ENVIRONMENT, "mode.rounds=2", "data.eval_fraction=0.5")
    result = run(*given, *VARIED, f"mode.processor={processor}", rows=ROWS)
    assert min(result.curve("round/turns")) > 1 and len(result.curve("eval/reward/Counter")) == 3
    pairs = result.folder / "rounds/1/pairs.jsonl"
    assert all(line["tools"] for line in result.lines(pairs))
    read = run("mode=sft", "data=local", f"data.path={pairs}", "data.max_dropped=1", "task=inspect")
    assert "Tool result" in json.dumps(read.lines("examples.jsonl"))


@slow
def test_from_python_an_environment_needs_no_data_and_is_made_once_for_each_episode_of_a_batch(caller, tmp_path):
    made = []

    def factory():
        made.append(Counter())
        return made[-1]

    given = (*GRPO, f"model.path={caller}", f"cache_dir={tmp_path}", "sampling.eval_prompts=20")
    trained = preftune.train(*given, environment=factory, reward=totals, run_dir=tmp_path / "run")
    assert len(made) == 2 * SAMPLES and trained.summary["eval"]["reward/totals"] > 0
    assert {line["prompt"] for line in Result(trained.folder).lines("samples.jsonl")} == {" Start at 0."}
    with pytest.raises(UserError, match="Give it again"):
        preftune.evaluate(f"model.path={trained.folder}", run_dir=tmp_path / "refused")
    measured = preftune.evaluate(f"model.path={trained.folder}", environment=Counter, run_dir=tmp_path / "eval")
    assert measured.summary["eval"]["turns"] > 1 and "reward/Counter" in measured.summary["eval"]


@slow
def test_from_python_rewards_get_the_tools_messages_and_a_broken_agent_is_named(caller, tmp_path):
    given, roles = (*GRPO, f"model.path={caller}", f"cache_dir={tmp_path}"), set()

    def reward(completions, **others):
        roles.update(message["role"] for completion in completions for message in completion)
        return varied(**others)

    preftune.train(*given, data=ROWS, tools=[add], reward=reward, run_dir=tmp_path / "a")
    assert roles == {"assistant", "tool"}
    with pytest.raises(UserError, match=r"agent\.function failed in every episode: KeyError"):
        preftune.train(*given, data=ROWS, agent=lambda row, base_url: row["missing"], run_dir=tmp_path / "b")


@slow
def test_an_evaluation_takes_the_runs_tools_and_needs_no_reward(grpo, run, caller):
    trained = grpo(TOOLS, *VARIED, "data.eval_fraction=0.5")
    inherited = run("task=eval", f"model.path={trained.folder / 'model'}", rows=ROWS)
    alone = run("task=eval", f"model.path={caller}", TOOLS, "sampling.eval_samples=2", rows=ROWS)
    for result in (inherited, alone):
        assert result.summary["eval"]["tools/call_frequency"] > 0 and result.lines("samples.jsonl")[0]["turns"]
    assert "reward" in inherited.summary["eval"] and "reward" not in alone.summary["eval"]


@pytest.mark.parametrize("agent", [ENVIRONMENT, pytest.param(TOOLS, marks=slow)])
def test_a_chat_runs_tools_and_keeps_its_environment(caller, agent, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Sum?\n" * 4))
    sampling = ("sampling.temperature=1", "sampling.max_new_tokens=6")
    chat(configure("task=chat", f"model.path={caller}", agent, *sampling), join_ranks())
    lines = capsys.readouterr().err.splitlines()
    sums = [int(line[6:-1]) for line in lines if line.startswith("[add: ")]
    assert len(sums) > 2 and (sums == sorted(set(sums)) if agent == ENVIRONMENT else set(sums) == {3, 7})


@slow
def test_a_hung_tool_does_not_hold_up_the_exit_and_mcp_tools_are_trained_with(caller, tmp_path):
    source = (
        Path(sys.modules[HERE].__file__).read_text().replace("    return a + b", "    __import__('time').sleep(900)")
    )
    (tmp_path / "hung.py").write_text(source)
    given = (*GRPO, f"model.path={caller}", f"data.path={write_rows(tmp_path / 'rows.jsonl', ROWS)}", *VARIED)
    launch(tmp_path, *given, "agent.tools=[hung.py:add]", "agent.timeout=0.2", "run_dir=hung", fresh=True)
    assert Result(tmp_path / "hung").curve("train/episodes/timed_out")[0] > 0
    server = shlex.join([sys.executable, str(Path(__file__).with_name("mcp_tools.py"))])
    launch(tmp_path, *given, f"agent.mcp='{server}'", "run_dir=mcp", fresh=True)
    assert '"content": "7"' in (tmp_path / "mcp" / "samples.jsonl").read_text()


@slow
def test_the_loss_and_the_gradient_are_trls_on_the_same_episodes(tmp_path):
    from benchmarks import agent
    from benchmarks.sides import Tuning, Workload, curves_gap, run_preftune, run_trl
    from trainers.models import tiny

    model = agent.write_model(tiny.tiny_config(), tiny.tiny_tokenizer(), tmp_path / "model")
    rows, same = str(write_rows(tmp_path / "rows.jsonl", agent.prompts(4))), str(tmp_path / "same.jsonl")
    settings = {"shuffle": False, "samples": 3, "turns": 2, "same_samples": same, "lr": 1e-3, "beta": 0.1}
    workload = Workload("grpo", model, rows, 2, 4096, False, **settings)
    ours, theirs = run_preftune(workload, tmp_path / "ours"), run_trl(workload, Tuning(2), tmp_path / "trl")
    assert len(ours.norms) == 2 and curves_gap("grpo", vars(ours), vars(theirs)) < 1e-4


@slow
def test_a_round_that_had_no_checkpoint_keeps_its_episodes_until_the_environment_is_edited(
    run, stop_at, caller, tmp_path
):
    source = Path(sys.modules[HERE].__file__).read_text()
    (file := tmp_path / "own.py").write_text(source)
    given = ("mode=iterative", *SMALL, f"model.path={caller}", f"agent.environment={file}:Counter", *VARIED)
    given += ("mode.rounds=1", "data=local", f"data.path={write_rows(tmp_path / 'rows.jsonl', ROWS)}")

    def first_round():
        stopped = stop_at(1, *given)
        assert not (stopped.folder / "attempts").exists()
        return stopped.lines("rounds/1/samples.jsonl")

    before = first_round()
    with patch.object(Rollouts, "sample", side_effect=AssertionError):
        assert first_round() == before
    file.write_text(
        source.replace("def get_reward(self):\n        return self.total", "def get_reward(self):\n        return -1")
    )
    assert {line["terms"]["Counter"] for line in first_round()} == {-1}


@slow
def test_stages_leave_no_thread_of_an_agent_behind_and_a_table_needs_no_prompt(caller, tmp_path):
    (tmp_path / "tasks.csv").write_text("seed,level\n" + "".join(f"{at},easy\n" for at in range(4)))
    before, given = (
        set(threading.enumerate()),
        (*GRPO[1:], f"model.path={caller}", ENVIRONMENT, f"cache_dir={tmp_path}"),
    )
    given += (f"data.path={tmp_path / 'tasks.csv'}",)
    trained = preftune.train("stages=[grpo,grpo2]", *given, "train.max_steps=1", run_dir=tmp_path / "run")
    assert Result(trained.stages["grpo2"].folder).lines("samples.jsonl")[0]["prompt"].startswith(" Start at ")
    for task in ("plan", "inspect"):
        assert preftune.train("mode=grpo", f"task={task}", *given, run_dir=tmp_path / task).summary[task]
    for thread in set(threading.enumerate()) - before:
        if thread.name in ("tool", "episodes"):
            thread.join(10)
            assert not thread.is_alive()
