"""The keys that a run chooses, and keeps when it is resumed."""

import signal

import pytest
import yaml
from transformers import AutoModelForCausalLM

from data.errors import UserError
from pipeline.runs.run import AlreadyFinished
from tests.support import pair_rows, run_in_process, write_rows
from trainers.models import tiny

AUTO = ("train.lr=auto", "train.epochs=auto", "data.eval_fraction=auto")


def stored(result):
    return yaml.safe_load((result.folder / "config.yaml").read_text())


def test_a_run_prints_and_stores_what_it_chose_and_trains_with_it(run, capsys):
    result = run(*AUTO, "mode.loss=simpo", "train.schedule=constant", rows=pair_rows(60))
    config, said = stored(result), capsys.readouterr().out
    assert result.summary["data"]["eval"]["examples"] == 10
    assert result.curve("train/learning_rate") == [config["train"]["lr"]] * 35 and config["train"]["epochs"] == 5
    assert (config["mode"]["beta"], config["data"]["max_length"]) == (2.0, 1024)
    for text in (f"train.lr={config['train']['lr']}", "mode.beta=2.0", "train.epochs=5", "data.max_length=1024"):
        assert text in said and text.partition("=")[0] in result.summary["chosen"]


def test_the_shared_beginning_of_two_documents_is_no_question(run):
    rows = [{"chosen": "The sky is blue.", "rejected": "The sky is green."}]
    assert (
        run("task=inspect", "data.sources.local.chat=true", rows=rows).lines("examples.jsonl")[0]["prompt"]
        == "<|begin|>The sky is"
    )


def test_a_given_value_wins_even_where_it_is_the_schemas_own(run):
    result = run("mode.loss=simpo", "mode.beta=0.1", "train.lr=1e-5", "data.max_length=1024")
    config = stored(result)
    assert (config["mode"]["beta"], config["train"]["lr"], config["data"]["max_length"]) == (0.1, 1e-5, 1024)
    assert "chosen" not in result.summary and result.summary["steps"] == 2


def test_a_model_with_a_short_context_trains_at_that_length(run, tmp_path):
    config = tiny.tiny_config()
    config.max_position_embeddings = 200
    tiny.tiny_model(AutoModelForCausalLM, config).save_pretrained(tmp_path / "short")
    tiny.tiny_tokenizer().save_pretrained(tmp_path / "short")
    settings = ("mode=grpo", "reward=brevity", "mode.samples=2", "train.batch_size=1", "train.max_steps=1")
    config = stored(run(f"model.path={tmp_path / 'short'}", *settings, "sampling.max_new_tokens=auto"))
    assert (config["data"]["max_length"], config["sampling"]["max_new_tokens"]) == (200, 100)


@pytest.mark.parametrize(("words", "length"), [(100, 1024), (300, 2048), (600, 4096)])
def test_the_length_is_what_the_longest_example_needs(run, words, length):
    result = run("task=inspect", "mode=sft", rows=[{"prompt": "Q?", "completion": "word " * n} for n in (3, words)])
    assert (stored(result)["data"]["max_length"], result.summary["data"]["train"]["truncated"]) == (length, 0)


def test_a_run_is_known_again_although_its_limit_left_out_a_longer_example(run, tmp_path):
    long = write_rows(tmp_path / "long.jsonl", [*pair_rows(3), pair_rows(4)[3] | {"chosen": "word " * 300}])
    settings = (f"+data.sources.long.path={long}", "data.max_examples=4", "data.take=first")
    assert stored(run(*settings, folder="same"))["data"]["max_length"] == 1024
    with pytest.raises(AlreadyFinished):
        run(*settings, folder="same")


def test_a_continued_run_chooses_again_what_its_new_loss_decides(run):
    first = run()
    assert stored(run(f"continue_from={first.folder}", "mode.loss=sigmoid_norm"))["mode"]["beta"] == 5
    assert stored(run(f"continue_from={run('mode.beta=0.3').folder}", "mode.loss=sigmoid_norm"))["mode"]["beta"] == 0.3


def test_the_length_falls_to_what_the_memory_holds(run):
    rows = [{"prompt": f"{at}?", "completion": "word " * 700} for at in range(4)]

    def plan(*overrides):
        return run("task=plan", "mode=sft", *overrides, rows=rows)

    roomy = plan("plan.gpu_gb=80")
    assert stored(roomy)["data"]["max_length"] == tiny.CONTEXT
    least = ("train.micro_tokens=128", "train.gradient_checkpointing=false")
    needs = [plan("plan.gpu_gb=80", *least, f"data.max_length={n}").summary["plan"]["peak_gb"] for n in (2048, 4096)]
    tight = plan(f"plan.gpu_gb={sum(needs) / 2}", *least)
    assert stored(tight)["data"]["max_length"] == 2048 and tight.summary["plan"]["fits"]


@pytest.mark.parametrize("mode", ["sft", "kto"])
def test_every_row_is_trained_unless_the_partial_batch_is_to_be_dropped(run, mode):
    rows = [{"prompt": "Q?", "completion": letter, "label": mode == "sft" or letter < "F"} for letter in "ABCDEFGHI"]
    tokens = tiny.tiny_tokenizer().convert_tokens_to_ids(list("ABCDEFGHI"))
    first = tiny.tiny_model(AutoModelForCausalLM, tiny.tiny_config()).get_input_embeddings().weight[tokens]

    def trained(*overrides):
        last = run(f"mode={mode}", "train.schedule=constant", *overrides, rows=rows).weights()
        return int((last["model.embed_tokens.weight"][tokens] != first).any(1).sum())

    assert trained() == trained("train.batch_size=16") == 9
    assert trained("train.drop_last=true") == 8


def test_a_resumed_run_keeps_the_values_that_it_chose_and_those_that_are_not_given(run, stop_at, monkeypatch, tmp_path):
    settings = ("train.lr=auto", "train.epochs=auto", "train.batch_size=8", "seed=3", "mode.beta=0.3")
    whole = run(*settings)
    stop_at(3, *settings, number=signal.SIGTERM)
    monkeypatch.setattr("pipeline.config.rules._FEW_STEPS", 4)
    monkeypatch.setattr("pipeline.config.rules.learning_rate", lambda *_: pytest.fail("it is chosen again"))
    for other in ("seed=0", "mode.beta=0.1", "mode=kto", "data=demo", "model=smollm2"):
        with pytest.raises(UserError, match="holds a run with other settings"):
            run_in_process(tmp_path / "stopped", other)
    resumed = run_in_process(tmp_path / "stopped", f"cache_dir={tmp_path / 'cache'}")
    assert resumed.lines() == whole.lines() and resumed.summary["chosen"] == whole.summary["chosen"]
