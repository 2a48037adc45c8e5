"""Whole runs of `mode=distill`, against TRL's trainer and against plain passes over the same samples."""

import json
import signal
from functools import partial

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import preftune
from benchmarks.peer import replay
from data.errors import ServerLost, UserError
from pipeline.reporting.verdict import verdict
from pipeline.runs.stored import StoredRun
from tests.agents import given as agents
from tests.support import REWARDS, Result, configure, launch, write_rows
from tests.teachers import (
    DISTILL,
    EPS,
    LR,
    ROWS,
    TOKENS,
    assert_follows,
    divergence,
    next_tokens,
    plain_steps,
    write_model,
)
from tests.trainers.sampling.stand_in import StandIn
from trainers.kernels import head
from trainers.models import tiny

slow = pytest.mark.slow
TOKENIZER = tiny.tiny_tokenizer()
REWARD = ("reward=function", f"reward.function={REWARDS}:letters")
ANSWERED = [row | {"completion": [{"role": "assistant", "content": f"Answer {at}"}]} for at, row in enumerate(ROWS)]


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("student"), 1)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("teacher"), 2, hidden_size=96, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    """Some of which are kept for the backward pass, and some not."""
    monkeypatch.setattr(head, "tile_width", lambda rows, device: 100)
    monkeypatch.setitem(head.KEPT, "cpu", 20_000)


@pytest.fixture
def distill(run, student, teacher):
    def start(*overrides, rows=ROWS, **options):
        return run(*DISTILL, f"model.path={student}", f"teacher.path={teacher}", *overrides, rows=rows, **options)

    return start


@pytest.fixture
def server(teacher):
    yield (server := StandIn(teacher))
    server.stop()


@pytest.mark.parametrize(
    ("settings", "beta", "temperature"),
    [
        pytest.param(["train.micro_tokens=16"], 1.0, 0.8, id="reverse_kl"),
        pytest.param(["mode.loss=jsd", "mode.mix=0.3"], 0.3, 1.3, id="jsd"),
        pytest.param(["mode.loss=forward_kl", "train.layout=padded"], 0.0, 1.0, id="forward_kl", marks=slow),
    ],
)
def test_on_the_same_samples_each_step_equals_trls(distill, student, teacher, tmp_path, settings, beta, temperature):
    result = distill(*settings, f"sampling.temperature={temperature}")
    arguments = trl.DistillationConfig(
        str(tmp_path / "trl"),
        **{"beta": beta, "temperature": temperature, "learning_rate": LR, "adam_epsilon": EPS, "logging_steps": 1},
        **{"per_device_train_batch_size": 3, "num_train_epochs": 1, "lr_scheduler_type": "constant", "bf16": False},
        **{"shuffle_dataset": False, "use_cpu": True, "report_to": "none", "save_strategy": "no"},
    )
    models = [AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (student, teacher)]
    trainer = trl.DistillationTrainer(
        *models, args=arguments, train_dataset=Dataset.from_list(ROWS), processing_class=TOKENIZER
    )
    replay(trainer, samples := result.lines("samples.jsonl"))
    trainer.train()
    assert {line["finished"] for line in samples} == {True, False}
    assert_follows(result, [(line["loss"], line["grad_norm"]) for line in trainer.state.log_history if "loss" in line])


@pytest.mark.parametrize(
    "loss", ["reverse_kl", pytest.param("forward_kl", marks=slow), pytest.param("jsd", marks=slow)]
)
def test_spare_rows_of_either_head_are_ignored(distill, tmp_path, loss):
    student, teacher = (write_model(tmp_path / str(n), n, vocab_size=TOKENS + 20 * n) for n in (1, 3))
    result = distill(f"model.path={student}", f"teacher.path={teacher}", f"mode.loss={loss}", "mode.samples=2")
    assert_follows(result, plain_steps(result, student, teacher, partial(divergence, loss=loss)))


def test_another_tokenizer_of_the_same_size_is_refused_before_any_weights_load(distill, tmp_path):
    other = write_model(tmp_path / "other", 2)
    stored = json.loads((other / "tokenizer.json").read_text())
    stored["model"]["vocab"]["a"], stored["model"]["vocab"]["b"] = (stored["model"]["vocab"][key] for key in "ba")
    (other / "tokenizer.json").write_text(json.dumps(stored))
    server = StandIn(other)
    (other / "model.safetensors").unlink()
    try:
        for where in ([f"teacher.path={other}"], ["teacher.path=null", f"teacher.url={server.url}"]):
            with pytest.raises(UserError, match=r"another tokenizer.*task=generate.*mode=sft"):
                distill(*where)
    finally:
        server.stop()


@pytest.mark.parametrize("lora", [0, pytest.param(4, marks=slow)])
def test_a_base_student_takes_a_chat_teachers_template_and_stops_where_it_does(distill, tmp_path, teacher, lora):
    plain = tiny.tiny_tokenizer()
    plain.chat_template, plain.eos_token = None, "<|pad|>"
    base = write_model(tmp_path / "base", 1, plain)
    result = distill(f"model.path={base}", f"model.lora.rank={lora}", "train.save_every=1")
    samples = result.lines("samples.jsonl")
    assert (
        samples[0]["prompt_ids"]
        == TOKENIZER.apply_chat_template(ROWS[0]["prompt"], add_generation_prompt=True).input_ids
    )
    assert any(line["reply_ids"][-1] == 2 and line["finished"] for line in samples)
    assert not any(2 in line["reply_ids"][:-1] for line in samples)
    preftune.train("task=export", f"checkpoint={result.folder / 'checkpoints' / 'step-1'}")
    for saved in (result.folder / "model", result.folder / "exports" / "step-1" / "model"):
        assert set(AutoModelForCausalLM.from_pretrained(saved).generation_config.eos_token_id) == {0, 2}
        assert (
            AutoTokenizer.from_pretrained(saved)
            .apply_chat_template(ROWS[0]["prompt"], add_generation_prompt=True)
            .input_ids
            == samples[0]["prompt_ids"]
        )


@slow
def test_a_student_gains_the_markers_that_its_teacher_gained_with_a_template(distill, run, tmp_path):
    plain = tiny.tiny_tokenizer()
    plain.chat_template = None
    base = f"model.path={write_model(tmp_path / 'base', 1, plain)}"
    teacher = run("mode=sft", base, rows=ANSWERED).folder / "model"
    student = distill(base, f"teacher.path={teacher}").folder / "model"
    vocabularies = [AutoTokenizer.from_pretrained(path).get_vocab() for path in (student, teacher)]
    assert vocabularies[0] == vocabularies[1] and len(vocabularies[0]) > TOKENS


def with_hint(line, prompt, rows=ROWS):
    hint, at = rows[line["index"]].get("hint"), prompt.index(TOKENIZER.convert_tokens_to_ids("<|user|>")) + 1
    return prompt[:at] + TOKENIZER.encode(f"{hint}\n\n" if hint else "", add_special_tokens=False) + prompt[at:]


@pytest.mark.parametrize("column", ["system", pytest.param("hint", marks=slow), pytest.param("History", marks=slow)])
def test_the_starting_model_teaches_with_a_context_that_the_student_does_not_see(distill, student, column):
    rows = [{"prompt": row["prompt"], column: row["hint"]} for row in ROWS]
    result = distill(
        "teacher.path=null", f"teacher.context={column}", "mode.samples=2", "train.micro_tokens=30", rows=rows
    )
    assert not any("Say" in TOKENIZER.decode(line["prompt_ids"]) for line in result.lines("samples.jsonl"))
    assert_follows(result, plain_steps(result, student, student, shown=with_hint))


@slow
def test_under_lora_the_teacher_with_a_context_is_still_the_starting_model(distill, student, tmp_path):
    given = ("teacher.context=hint", "model.lora.rank=4", "train.lr=1e-2")
    own, loaded = distill(*given, "teacher.path=null"), distill(*given, f"teacher.path={student}")
    assert own.curve() == pytest.approx(loaded.curve(), rel=1e-5)


def test_a_context_that_no_row_has_or_that_is_too_long_is_refused(distill, tmp_path):
    with pytest.raises(UserError, match=r"No row has text in teacher.context=hnit.*hint"):
        distill("teacher.context=hnit")
    short = write_model(tmp_path / "short", 2, max_position_embeddings=40)
    with pytest.raises(UserError, match=r"reads 40 tokens.*data.max_length=32"):
        distill("teacher.context=hint", f"teacher.path={short}")
    assert distill("teacher.context=hint", f"teacher.path={short}", "data.max_length=32").curve()


@pytest.mark.parametrize("share", [0.5, pytest.param(0, marks=slow)])
def test_rows_that_are_not_sampled_for_train_on_their_own_completion(distill, student, teacher, share):
    result = distill(f"mode.on_policy={share}", "mode.samples=2", rows=ANSWERED)
    samples = result.lines("samples.jsonl")
    given = [
        line["index"] for line in samples if TOKENIZER.decode(line["reply_ids"]) == f"Answer {line['index']}<|end|>"
    ]
    assert given == ([0, 2, 4] if share else list(range(6))) and len(samples) == 6 + 6 * share
    assert_follows(result, plain_steps(result, student, teacher))


@slow
def test_only_the_assistants_turns_of_a_given_conversation_count(distill, student, teacher):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    result = distill("mode.on_policy=0", rows=[{"messages": turns}])
    ids = TOKENIZER.apply_chat_template(turns).input_ids
    both = (AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (student, teacher))
    values = divergence(*(next_tokens(model, ids[:1], ids[1:]) for model in both))
    assert result.curve() == pytest.approx([values[[4, 5, 10, 11]].mean().item()], rel=1e-4)


def test_with_a_reward_the_teachers_term_adds_to_grpos(distill, run, student, teacher):
    both = distill(*REWARD, "teacher.weight=0.25", "train.max_steps=1")
    unweighted = distill(*REWARD, "teacher.weight=0", "train.max_steps=1")
    grpo = run(*DISTILL, "mode=grpo", *REWARD, f"model.path={student}", "train.max_steps=1", rows=ROWS)
    assert both.lines("samples.jsonl") == grpo.lines("samples.jsonl")
    ((term, _),) = plain_steps(both, student, teacher)
    assert both.curve("train/teacher_loss") == pytest.approx([term], rel=1e-4)
    assert both.curve() == pytest.approx([grpo.curve()[0] + 0.25 * term], rel=1e-4)
    assert unweighted.curve("train/grad_norm") == pytest.approx(grpo.curve("train/grad_norm"), rel=1e-4)
    assert both.curve("train/grad_norm") != pytest.approx(grpo.curve("train/grad_norm"), rel=1e-2)


def top_and_tail(count, loss, student, teacher):
    top = teacher.topk(count).indices
    parts = [side.gather(1, top) for side in (student, teacher)]
    return divergence(*(torch.cat([part, 1 - part.sum(1, keepdim=True)], 1) for part in parts), loss)


@pytest.mark.parametrize(
    "loss", ["reverse_kl", pytest.param("forward_kl", marks=slow), pytest.param("jsd", marks=slow)]
)
def test_a_server_teaches_by_its_top_tokens_and_a_tail(distill, student, teacher, server, loss):
    served = ("teacher.path=null", f"teacher.url={server.url}", "teacher.top_tokens=7", "teacher.context=hint")
    result = distill(*served, f"mode.loss={loss}", "train.micro_tokens=30")
    assert_follows(result, plain_steps(result, student, teacher, partial(top_and_tail, 7, loss), with_hint))


@slow
def test_a_base_student_stops_where_a_served_teacher_does_and_survives_its_loss(distill, tmp_path, server):
    plain = tiny.tiny_tokenizer()
    plain.chat_template, plain.eos_token = None, "<|pad|>"
    given = ("teacher.path=null", f"teacher.url={server.url}", f"model.path={write_model(tmp_path / 'base', 1, plain)}")
    given += (
        "sampling.patience=0.2",
        "data=local",
        f"data.path={write_rows(tmp_path / 'rows.jsonl', [{'prompt': f'{n}?'} for n in range(6)])}",
        "data.eval_fraction=0",
    )
    with pytest.raises(UserError, match=r"the student has none.*data.chat=false"):
        distill(*given)
    whole = distill(*(given := (*given, "data.chat=false")))
    assert whole.summary["added_stops"] == [2]
    server.requests.clear()
    server.before = lambda route, body: 500 if len(server.bodies("completions")) > 3 else None
    with pytest.raises(ServerLost):
        distill(*given, folder="lost")
    server.before = lambda route, body: None
    assert (tmp_path / "lost" / "checkpoints" / "step-1").exists()
    assert distill(*given, folder="lost").lines() == whole.lines()


def test_a_quantized_teacher_is_near_the_plain_one(distill):
    plain, quantized = (
        distill("train.max_steps=1", f"teacher.quantization={kind}").curve() for kind in ("none", "int8")
    )
    assert quantized == pytest.approx(plain, rel=0.05) and quantized != pytest.approx(plain, rel=1e-5)


def test_the_held_out_kl_is_that_of_plain_passes_and_falls(distill, student, teacher, tmp_path):
    held_out = f"data.eval_path={write_rows(tmp_path / 'held-out.jsonl', ANSWERED)}"
    result = distill(
        "mode.on_policy=0", "mode.loss=forward_kl", held_out, "train.max_steps=6", "train.lr=1e-2", rows=ANSWERED
    )
    models = [AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (student, teacher)]
    lines = result.lines("samples.jsonl")[:6]
    tables = [
        torch.cat([next_tokens(model, line["prompt_ids"], line["reply_ids"]) for line in lines]) for model in models
    ]
    before = result.summary["eval_before"]
    assert before["teacher_kl"] == pytest.approx(divergence(*tables).mean().item(), rel=1e-4)
    assert before["loss"] == pytest.approx(divergence(*tables, "forward_kl").mean().item(), rel=1e-4)
    assert verdict(StoredRun.read(result.folder)).startswith("The model improved: its held-out divergence")
    again = preftune.evaluate(
        f"model.path={result.folder}", f"cache_dir={tmp_path / 'cache'}", run_dir=tmp_path / "again"
    )
    assert again.summary["eval"] == pytest.approx(result.summary["eval"], rel=1e-5)


@slow
@pytest.mark.parametrize("more", [(), ("mode.on_policy=0.5", "mode.updates=2", "teacher.context=hint"), REWARD])
def test_a_killed_run_ends_bit_identical(distill, stop_at, student, teacher, tmp_path, more):
    rows = ("data=local", f"data.path={write_rows(tmp_path / 'rows.jsonl', ANSWERED)}", "data.eval_fraction=0.3")
    given = (*DISTILL, f"model.path={student}", f"teacher.path={teacher}", *rows, "train.max_steps=3", *more)
    whole = distill(*given)
    stop_at(1, *given, number=signal.SIGTERM)
    resumed = distill(*given, folder="stopped")
    assert whole.lines() == resumed.lines() and whole.lines("samples.jsonl") == resumed.lines("samples.jsonl")
    torch.testing.assert_close(whole.weights(), resumed.weights(), rtol=0, atol=0)


@slow
def test_a_changed_teacher_is_refused_on_resuming(distill, stop_at, student, tmp_path):
    rows = ("data=local", f"data.path={write_rows(tmp_path / 'rows.jsonl', ROWS)}", "data.eval_fraction=0")
    given = (*DISTILL, f"model.path={student}", f"teacher.path={write_model(tmp_path / 'own', 2)}", *rows)
    stop_at(1, *given, number=signal.SIGTERM)
    write_model(tmp_path / "own", 3)
    with pytest.raises(UserError, match=r"The model at teacher.path=.* changed"):
        distill(*given, folder="stopped")


@slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("served", [False, True])
def test_two_ranks_take_the_steps_of_a_plain_loop(student, teacher, server, tmp_path, parallel, served):
    rows = (
        "data=local",
        f"data.path={write_rows(tmp_path / 'rows.jsonl', ROWS[:4])}",
        f"data.eval_path={tmp_path / 'rows.jsonl'}",
    )
    where = f"teacher.url={server.url}" if served else f"teacher.path={teacher}"
    given = (*DISTILL, f"model.path={student}", where, "teacher.context=hint", *rows, "train.precision=fp32")
    launch(tmp_path, *given, f"parallel={parallel}", "run_dir=two", ranks=2)
    compare = partial(top_and_tail, 20, "reverse_kl") if served else divergence
    assert_follows(two := Result(tmp_path / "two"), plain_steps(two, student, teacher, compare, with_hint))


@slow
@pytest.mark.parametrize("agent", [f"agent.tools=[{agents.HERE}:add]", f"agent.environment={agents.HERE}:Counter"])
def test_an_agents_turns_are_distilled_and_its_tools_results_are_not(distill, tmp_path, monkeypatch, agent):
    caller, rows = agents.write_caller(tmp_path / "caller"), [row | {"hint": "Add."} for row in agents.ROWS]
    monkeypatch.setattr("tests.teachers.TOKENS", None)
    tokenizer = AutoTokenizer.from_pretrained(caller)
    teacher = write_model(tmp_path / "teacher", 2, tokenizer, vocab_size=len(tokenizer))
    given = (f"model.path={caller}", f"teacher.path={teacher}", "teacher.context=hint", "sampling.max_new_tokens=3")
    result = distill(
        *given,
        agent,
        "agent.max_turns=3",
        "data.max_length=2000",
        "train.batch_size=4",
        "mode.samples=1",
        "train.max_steps=3",
        rows=rows,
    )
    assert any(len(line["turns"]) > 1 for line in result.lines("samples.jsonl"))
    assert_follows(result, plain_steps(result, caller, teacher, shown=partial(with_hint, rows=rows)))


@slow
def test_a_student_samples_on_vllm(distill, student, teacher):
    sampler = StandIn(student, processed=False)
    try:
        result = distill("sampling.engine=vllm", f"sampling.url={sampler.url}", "sampling.top_p=0.9")
    finally:
        sampler.stop()
    assert_follows(result, plain_steps(result, student, teacher))


@slow
def test_distillation_is_a_stage_and_can_be_continued(student, teacher, tmp_path):
    given = ("stages=[sft,distill]", f"model.path={student}", "sampling.max_new_tokens=8", "mode.loss=jsd")
    staged = preftune.train(*given, f"cache_dir={tmp_path}", data=ANSWERED, teacher=teacher, run_dir=tmp_path / "run")
    assert staged.config["model"]["path"] == str(tmp_path / "run" / "sft" / "model")
    assert staged.stages["sft"].config["teacher"]["path"] is None and staged.config["mode"]["loss"] == "jsd"
    longer = preftune.train(
        f"continue_from={tmp_path / 'run'}", "train.max_steps=1", f"cache_dir={tmp_path}", run_dir=tmp_path / "more"
    )
    assert longer.summary["steps"] == staged.summary["steps"] + 1


def test_the_plan_counts_the_teachers_weights_and_time(distill, teacher):
    weights = AutoModelForCausalLM.from_pretrained(teacher).num_parameters()
    plan = distill("task=plan", "plan.gpu=h100", "train.precision=bf16").summary["plan"]
    assert plan["parts"]["teacher"] == round(2 * weights / 1e9, 3) and plan["step_parts"]["teacher"] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("mode=distill", "needs a teacher"),
        ("mode=grpo teacher.path=a", "teacher.path has no effect with mode=grpo.*set mode=distill"),
        ("mode=distill teacher.path=a teacher.url=http://127.0.0.1:1", "each name a teacher"),
        ("mode=distill teacher.path=a mode.mix=0.2", "mode.mix has no effect"),
        ("mode=distill teacher.path=a sampling.temperature=0", "must be above 0"),
        ("mode=distill teacher.url=http://127.0.0.1:1 sampling.temperature=0.5", "temperature of 1 only"),
        ("mode=distill teacher.url=http://me:secret@127.0.0.1:1", "not a plain address"),
        ("mode=distill teacher.path=a reward=exact mode.on_policy=0.5", "needs the student to sample"),
        ("mode=distill teacher.path=a reward=exact mode.samples=1", "must differ"),
        (
            "mode=distill teacher.url=http://localhost:1/v1 sampling.engine=vllm sampling.url=http://127.0.0.1:1",
            "another server",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        configure(*overrides.split())
