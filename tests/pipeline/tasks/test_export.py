import json
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard, constants
from safetensors.torch import load_file

import preftune
from data.errors import UserError
from pipeline.reporting.card import is_on_the_hub, model_card
from pipeline.runs import migrate
from pipeline.runs.run import AlreadyFinished
from pipeline.runs.stored import StoredRun
from pipeline.runs.summary import Best, Continued, Summary
from pipeline.saving import export as exporting
from pipeline.setup.named_runs import model_of
from pipeline.tasks import export as task
from tests.pipeline.tasks.hub_stand_in import READ_TOKEN, TOKEN, Repo, serving
from tests.support import ROOT, Result, configure, free_port, launch, pair_rows, run_in_process, snapshot, write_rows
from trainers.distributed.ranks import join_ranks
from trainers.models.files import ModelFiles
from trainers.rewards.classifier import Classifier

ID = "hub.id=me/mine"
RELEASED = ROOT / "tests" / "released" / "v1"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving() as stand_in:
        # The library reads these from the environment as it is imported.
        monkeypatch.setattr(constants, "ENDPOINT", stand_in.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield stand_in


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("private_place")
    data = ("data=local", f"data.path={write_rows(root / 'my_pairs.jsonl', pair_rows(16))}", "data.eval_fraction=0")
    steps = ("train.lr=1e-3", "train.max_steps=3", "train.save_every=2", "train.precision=fp32")
    return run_in_process(root / "run", "model=tiny", *data, *steps, f"cache_dir={root / 'cache'}").folder


@pytest.fixture
def folder(trained, tmp_path):
    """A finished run of 3 steps, with a checkpoint of step 2."""
    return shutil.copytree(trained, tmp_path / "run")


def export(*overrides):
    task.export(configure("task=export", *overrides), join_ranks())


def assert_holds(repo, model):
    files = {path.name: path.read_bytes() for path in model.iterdir() if path.is_file()}
    assert repo.files.keys() == files.keys()
    assert repo.files | {"README.md": b""} == files | {"README.md": b""}


def test_a_finished_runs_model_goes_to_a_private_repository(hub, folder):
    before = snapshot(folder)
    export(f"run_dir={folder}", ID)
    repo = hub.repos["me/mine"]
    assert_holds(repo, folder / "model")
    assert (repo.private, repo.commits, snapshot(folder)) == (True, 1, before)
    card = ModelCard(repo.files["README.md"].decode())
    assert card.data.tags == ["preftune", "dpo"] and "- local: local data" in card.text
    assert not any(b"private_place" in content for content in repo.files.values())


def test_a_folder_under_the_wrong_key_is_told_its_key(folder):
    cases = {f"checkpoint={folder}": "as run_dir", f"run_dir={folder}/model": "as checkpoint"}
    for override, said in cases.items():
        with pytest.raises(UserError, match=said):
            export(override)


def test_a_repository_is_public_only_if_asked_for(hub, folder, caplog):
    export(f"run_dir={folder}", ID, "hub.private=false")
    assert not hub.repos["me/mine"].private
    with pytest.raises(UserError, match=r"exists and is public.*hub\.private=false"):
        export(f"run_dir={folder}", ID)
    hub.repos["me/mine"].private = True
    export(f"run_dir={folder}", ID, "hub.private=false")
    assert hub.repos["me/mine"].commits == 2 and "is private, and stays so" in caplog.text


def test_a_released_run_is_uploaded_without_any_checkpoint(hub, tmp_path):
    folder = shutil.copytree(RELEASED / "runs" / "finished", tmp_path / "old", ignore=shutil.ignore_patterns("step-*"))
    export(f"run_dir={folder}", ID)
    assert_holds(hub.repos["me/mine"], folder / "model")


def test_a_staged_run_gives_its_last_stage(hub, folder, tmp_path):
    shutil.copytree(RELEASED / "runs" / "finished", tmp_path / "staged" / "sft")
    (tmp_path / "staged" / "stages.json").write_text(json.dumps({"format_version": 1, "stages": ["sft", "dpo"]}))
    with pytest.raises(UserError, match=r"dpo of .* has not started"):
        export(f"run_dir={tmp_path / 'staged'}", ID)
    last = folder.rename(tmp_path / "staged" / "dpo")
    export(f"run_dir={tmp_path / 'staged'}", ID)
    assert_holds(hub.repos["me/mine"], last / "model")


def test_a_checkpoint_is_uploaded_also_after_a_failed_upload(hub, folder, monkeypatch):
    request = (f"checkpoint={folder}/checkpoints/step-2", ID)
    hub.refuses_commits = True
    with pytest.raises(UserError, match=r"Out of storage.*repeat the command"):
        export(*request)
    hub.refuses_commits = False
    monkeypatch.setattr(exporting, "rebuild_model", None)
    export(*request)
    assert_holds(hub.repos["me/mine"], folder / "exports" / "step-2" / "model")
    assert hub.repos["me/mine"].files["model.safetensors"] != (folder / "model" / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match="not in bf16"):
        export(*request, "model.save_dtype=bf16")
    with pytest.raises(UserError, match="exists already"):  # this model/ is not that checkpoint's
        export(*request, f"run_dir={shutil.copytree(folder, folder.with_name('other'))}")


def test_checkpoints_of_one_step_are_exported_apart(folder):
    for kind in ("kept", "final", "best-checkpoint"):
        export(f"checkpoint={shutil.copytree(folder / 'checkpoints' / 'step-2', folder / kind / 'step-2')}")
    assert {path.name for path in (folder / "exports").iterdir()} == {
        "step-2",
        "final-step-2",
        "best-checkpoint-step-2",
    }


def test_under_lora_the_merged_model_is_uploaded_and_an_adapter_if_its_base_is_there(hub, run, pairs):
    folder = run(
        "model.lora.rank=2", "train.keep_best=true", f"data.eval_path={pairs}", "data.max_eval_examples=2"
    ).folder
    best, adapter = folder / "best", folder / "best" / "adapter"
    with pytest.raises(UserError, match="a model folder already"):
        export(f"checkpoint={best}")
    with pytest.raises(UserError, match="not on the hub"):
        export(f"checkpoint={adapter}", ID)
    export(f"run_dir={folder}", ID)
    assert_holds(hub.repos["me/mine"], best)
    settings = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": "them/base"}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    for model in (adapter, best):
        export(f"checkpoint={model}", ID)
        assert_holds(hub.repos["me/mine"], model)
    assert b"These are its weights." in hub.repos["me/mine"].files["README.md"]


def test_an_earlier_models_files_go_and_others_stay(hub, folder, capsys):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "vocab.json"]
    others = dict.fromkeys(["LICENSE", "notes/model.safetensors", "model-q4.gguf", "extra.safetensors"], b"mine")
    repo = hub.repos["me/mine"] = Repo(True, dict.fromkeys([*stale, "README.md"], b"old") | others)
    with (folder / "model" / "README.md").open("a") as card:
        card.write("My own words.")
    export(f"run_dir={folder}", ID)
    assert {name: repo.files.pop(name) for name in others} == others
    assert_holds(repo, folder / "model")
    assert repo.files["README.md"].endswith(b"My own words.")
    said = capsys.readouterr().out
    assert ", ".join(stale) in said and "history: README.md" in said


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"token": ""}, "needs a Hugging Face token.*hf auth login"),
        ({"token": "hf_wrong"}, "refused to let this token write"),
        ({"token": "hf_wröng"}, "characters that no token has"),
        ({"token": READ_TOKEN}, "refused to let this token write"),
        ({"token": READ_TOKEN, "id": "me/old"}, "refused to let this token write"),
        ({"id": "mine"}, "owner/name"),
        ({"id": "me/a--b"}, "owner/name"),
        ({"id": "me/open"}, "exists and is public"),
        ({"offline": True}, "HF_HUB_OFFLINE"),
        ({"dead": True}, "Check the network"),
    ],
)
def test_what_would_stop_an_upload_is_refused_before_weights_load(hub, folder, monkeypatch, change, said):
    hub.repos |= {"me/old": Repo(True), "me/open": Repo(False)}
    monkeypatch.setattr(exporting, "rebuild_model", None)
    monkeypatch.setenv("HF_TOKEN", change.get("token", TOKEN))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", "offline" in change)
    if "dead" in change:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(UserError, match=said) as raised:
        export(f"checkpoint={folder}/checkpoints/step-2", f"hub.id={change.get('id', 'me/mine')}")
    assert "hf_" not in str(raised.value) and "me/mine" not in hub.repos


@pytest.mark.parametrize("source", ["run_dir={}", "checkpoint={}/model"])
def test_a_model_that_is_cut_short_does_not_go_up(hub, folder, source):
    weights = folder / "model" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(UserError, match=r"is truncated|is incomplete"):
        export(source.format(folder), ID)
    assert not hub.repos


def test_the_card_says_the_best_step_and_the_run_that_was_continued():
    continued = Continued("/home/me/first", 2, exact=True)
    summary = Summary(steps=6, best=Best(4, "eval/loss", 0.25, {}), continued=continued)
    card = model_card(configure(), summary)
    assert "**Best step:** 4, where eval/loss was 0.2500. These are the weights of a later step." in card
    assert "an earlier run, from its step 2\n" in card and "/home" not in card
    assert "Best step" not in model_card(configure(), replace(summary, best=None))


def test_a_card_keeps_hub_ids_but_no_path_address_or_rubric():
    config = configure(
        *("mode=grpo", "reward=judge", "reward.url=http://127.0.0.1:1/v1", "reward.model=/home/judge"),
        *(
            "reward.rubric='1/2 is secret'",
            "data.template=secret.jinja",
            "+data.template_options.enable_thinking=false",
        ),
        *("model.path=/home/_me/sft/model", "model.reference=them/base", "mode.loss=/home/_me/mine.py:loss"),
        *("data=local", "data.path='https://127.0.0.1/home/rows.jsonl?key=secret/x'", "+data.sources.b.path=them/rows"),
    )
    card = model_card(config, Summary(revisions={"model.reference": "a" * 40}))
    assert not any(word in card for word in ("home", "secret", "127.0.0.1", "sft", "mine", "rows.jsonl"))
    assert all(word in card for word in ("them/base", "them/rows", "enable_thinking=False"))
    older = "# /home/\\_me/sft/model, after\n| reward.rubric | 1/2 is secret |\nthem/base"
    cleaned = migrate.model_card(older, config, is_on_the_hub)
    assert cleaned == "# not shown, after\n| reward.rubric | not shown |\nthem/base"


def test_every_way_to_name_a_run_takes_the_best_else_the_final_else_the_last_checkpoint(folder, capsys):
    def taken():
        export(f"run_dir={folder}")
        return capsys.readouterr().out, preftune.load(folder).weights_path, model_of(str(folder), "model.path")

    def change_summary(**changes):
        (folder / "summary.json").write_text(json.dumps(Result(folder).summary | changes))

    said, loaded, named = taken()
    assert f"is {folder / 'model'}, which needs no export" in said and str(loaded) == named == str(folder / "model")
    shutil.copytree(folder / "model", folder / "best")
    change_summary(best={"step": 1, "metric": "eval/loss", "value": 0.5, "eval": {}})
    said, loaded, named = taken()
    assert f"is {folder / 'best'}, which needs no export" in said and str(loaded) == named == str(folder / "best")
    change_summary(status="interrupted")
    _, loaded, named = taken()
    assert (loaded, named) == (folder / "final" / "step-3", str(folder / "exports" / "final-step-3" / "model"))
    shutil.rmtree(folder / "final")
    assert model_of(str(folder), "model.path") == str(folder / "exports" / "step-2" / "model")  # exported for it
    shutil.copytree(folder / "checkpoints" / "step-2", folder / "best-checkpoint" / "step-1")
    assert preftune.load(folder).weights_path == folder / "best-checkpoint" / "step-1"


def test_a_finished_runs_model_is_exported_in_bf16(folder):
    export(f"run_dir={folder}", "model.save_dtype=bf16")
    rounded = {name: weight.bfloat16() for name, weight in Result(folder).weights().items()}
    torch.testing.assert_close(Result(folder / "exports" / "final").weights(), rounded, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["dpo", "reward"])
def test_an_adapter_that_was_saved_alone_serves_and_is_merged_by_an_export(mode, run, pairs):
    usual = (f"mode={mode}", "model.lora.rank=2", "train.keep_best=true", "train.max_steps=1", "train.lr=1e-2")
    usual += (f"data.eval_path={pairs}", "data.max_eval_examples=2", "train.warmup_steps=0")
    folder = run(*usual, "model.save_merged=false", folder="alone").folder
    assert not [*folder.rglob("model.safetensors")]
    with pytest.raises(AlreadyFinished):
        run(*usual, folder="alone")
    assert model_of(str(folder / "model"), "model.path") == str(folder / "adapter")
    assert model_of(str(folder), "model.path", reward=True) == str(folder / "best" / "adapter")
    export(f"run_dir={folder}")
    exported, merged = folder / "exports" / "best" / "model", run(*usual).folder / "best"
    torch.testing.assert_close(*(load_file(model / "model.safetensors") for model in (exported, merged)))
    if mode == "reward":
        scorers = [ModelFiles(str(model), "reward.path") for model in (folder / "best" / "adapter", merged)]
        models = [Classifier(files, None, torch.device("cpu"), torch.float32)._model for files in scorers]
        torch.testing.assert_close(*(model(torch.tensor([[5, 6, 2]])).logits for model in models))


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("model.lora.rank=2",), ("model.lora.rank=2", "model.save_merged=false")])
def test_a_moved_staged_run_is_exported_evaluated_continued_and_known_as_finished(more, pairs, tmp_path):
    data = ("data=local", f"data.path={pairs}", f"data.eval_path={pairs}", "data.max_eval_examples=2")
    usual = ("model=tiny", *data, "stages=[sft,dpo]", "train.max_steps=1", "train.show_replies=0", *more)
    launch(tmp_path, *usual, "run_dir=root")
    (tmp_path / "root").rename(tmp_path / "moved")
    launch(tmp_path, "task=export", "run_dir=moved", "model.save_dtype=bf16")
    assert (tmp_path / "moved" / "dpo" / "exports" / "final" / "model" / "model.safetensors").exists()
    launch(tmp_path, "task=eval", "model.path=moved", *data, "train.show_replies=0")
    launch(tmp_path, "continue_from=moved", "run_dir=longer")
    assert launch(tmp_path, *usual, "run_dir=moved").stdout.count("is finished") == 2


def test_a_stage_names_the_earlier_stages_model_where_it_is_now(folder, tmp_path):
    (root := tmp_path / "moved").mkdir()
    (root / "stages.json").write_text(json.dumps({"format_version": 1, "stages": ["sft", "dpo"]}))
    config = folder.rename(root / "dpo") / "config.yaml"
    config.write_text(config.read_text().replace("path: tiny", "path: root/sft/model"))
    assert StoredRun.read(root / "dpo").config.model.path == str(root / "sft" / "model")


@pytest.mark.slow
def test_the_command_follows_hf_endpoint_and_leaves_the_token_nowhere(hub, folder, tmp_path):
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HOME": str(tmp_path / "hf")}
    done = launch(tmp_path, "task=export", f"checkpoint={folder}/checkpoints/step-2", ID, ranks=2, fresh=True, **env)
    assert_holds(hub.repos["me/mine"], folder / "exports" / "step-2" / "model")
    assert hub.repos["me/mine"].commits == 1 and f"{hub.url}/me/mine, which is private" in done.stdout
    assert TOKEN.encode() not in b"".join([*snapshot(tmp_path).values(), (done.stdout + done.stderr).encode()])


def test_a_run_with_relative_paths_is_exported_from_another_folder(run, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(trained)
    given = ("model.path=model", "model.reference=./model", "model.lora.rank=2", "model.save_merged=false")
    folder = run(*given, "train.max_steps=1").folder
    monkeypatch.chdir(tmp_path)
    task.export(configure("task=export", f"run_dir={folder}"), join_ranks())
    merged, base = (load_file(home / "model/model.safetensors") for home in (folder / "exports/final", trained))
    assert torch.equal(merged["model.embed_tokens.weight"], base["model.embed_tokens.weight"])
    assert str(trained) not in (folder / "exports/final/model/README.md").read_text()
