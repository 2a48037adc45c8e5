"""Under LoRA, the rows of tokens that the model has never learned are trained."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from conf.schema import Lora
from tests.support import Result, launch, pair_rows
from tests.tiny import TOKENIZER, log_prob, saved
from tests.trainers.architectures import build
from tests.trainers.models.test_published import ROW, assert_scores_as_trained, held_out
from trainers.kernels import head as tiled
from trainers.models.adapters import add_adapter
from trainers.models.token_rows import train_rows, untrained
from trainers.sampling.transfer import merge_reason

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|no longer tied)")  # from peft, called here

STOP = TOKENIZER.eos_token_id
LORA = ("model.lora.rank=2", "train.max_steps=2", "train.batch_size=2", "train.lr=1e-2", "train.warmup_steps=0")


def base_model(folder, family="llama", **settings):
    model = build(family, **settings)
    model.get_input_embeddings().weight.data[STOP] = model.get_output_embeddings().weight.data[STOP] = 0
    return saved(model, folder / "base")


def test_a_row_is_untrained_if_it_is_next_to_zero_the_mean_or_another():
    table = torch.randn(300, 16, generator=torch.Generator().manual_seed(0)) + 1
    table[1], table[2], table[3] = 0, table[299] + 1e-3, table.mean(0)
    assert untrained(table.bfloat16(), [0, 1, 2, 3, 4]) == [1, 2, 3]


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("gemma3_text", True)])
def test_an_untrained_stop_token_is_trained_alone_and_saved_for_plain_peft(family, tied, run, pairs, tmp_path):
    source = base_model(tmp_path, family, tie_word_embeddings=tied)
    result = run(f"model.path={source}", *LORA, *held_out(pairs))
    start, model = (AutoModelForCausalLM.from_pretrained(folder) for folder in (source, result.folder / "model"))
    assert (model.lm_head.weight != start.lm_head.weight).any(1).nonzero().flatten().tolist() == [STOP]
    assert model.config.tie_word_embeddings == tied and result.summary["layout"] == "packed"
    assert result.curve()[0] == pytest.approx(0.6931472)
    adapted, ids = PeftModel.from_pretrained(start, result.folder / "adapter"), torch.tensor([[9, STOP, 8]])
    assert_scores_as_trained(model, result)
    torch.testing.assert_close(adapted(ids).logits, model(ids).logits)


def test_without_stop_tokens_the_head_stays_frozen(run, tmp_path):
    result = run(f"model.path={base_model(tmp_path)}", *LORA, "model.lora.stop_tokens=false")
    assert not result.weights()["lm_head.weight"][STOP].any()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kept", [0, 1 << 28], ids=["tiles computed again", "tiles kept"])
def test_trained_rows_give_the_scores_and_the_gradients_of_a_changed_matrix(tied, kept, monkeypatch):
    monkeypatch.setattr(tiled, "CPU_TILE", 1)
    monkeypatch.setattr(tiled, "KEPT", {"cpu": kept})
    model, plain = (build("gemma3_text", tie_word_embeddings=tied) for _ in range(2))
    plain.load_state_dict(model.state_dict())
    tokens, ids = [5, 600], torch.tensor([[7, 5, 600, 9, 5]])  # in two tiles
    ends = [(own.get_input_embeddings(), own.lm_head)[: 2 - tied] for own in (model, plain)]
    for layer, other in zip(*ends, strict=True):
        other.weight.data[tokens] = values = torch.randn(2, 32)
        train_rows(model, layer, tokens, values)
    hidden = model.model(ids).last_hidden_state[0, :-1]
    found = tiled.token_log_probs(hidden, model.lm_head, ids[0, 1:], tiled.LogitTransform(), tiled.Kernels())
    expected = plain(ids).logits[0, :-1].log_softmax(1)[range(4), ids[0, 1:]]
    torch.testing.assert_close((found, model(ids).logits), (expected, plain(ids).logits))
    (found.sum() + expected.sum()).backward()
    for layer, other in zip(*ends, strict=True):
        torch.testing.assert_close(layer.rows_lora_delta.grad, other.weight.grad[tokens])


def test_vllm_gets_merged_weights_where_rows_train():
    model = add_adapter(build("llama"), Lora(rank=2)).get_base_model()
    assert merge_reason(model) is None
    train_rows(model, model.lm_head, [STOP])
    assert merge_reason(model)


def test_a_templates_new_tokens_train_only_their_rows_and_continue_from_the_adapter(run, tmp_path):
    usual = ("mode=sft", "data.chat=true", "data.template=chatml", *LORA, "train.schedule=constant")
    first = run(*usual, "train.final_state=false")
    adapter = first.folder / "adapter"
    stored = load_file(adapter / "adapter_model.safetensors")
    new = len(AutoTokenizer.from_pretrained(adapter)) - len(TOKENIZER)
    assert [len(rows) for name, rows in stored.items() if "lora_" not in name] == [new, new]
    again = run(*usual, f"continue_from={first.folder}", "train.lr=0")
    torch.testing.assert_close(again.weights(), first.weights())


@pytest.mark.parametrize(
    ("tied", "size", "settings"),
    [
        (False, 300, {}),
        (True, 720, {}),
        (False, 720, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, 300, {"target_modules": ["embed_tokens", "lm_head"]}),
        (True, 720, {"trainable_token_indices": [STOP, 710]}),
    ],
)
def test_an_adapter_with_resized_embeddings_gives_pefts_loss(tied, size, settings, run, pairs, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(saved(build("llama", tie_word_embeddings=tied), tmp_path / "base"))
    model.resize_token_embeddings(size, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | settings)).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += torch.randn_like(weight) / 10
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    usual = ("task=eval", "mode=sft")
    result = run(*usual, f"model.path={tmp_path / 'adapter'}", *held_out(pairs), rows=pair_rows(1))
    expected = log_prob(model, ROW["prompt"], ROW["chosen"]).item()
    assert result.summary["eval"]["logps/chosen"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_rows_beside_resized_embeddings_are_saved_so_that_peft_loads_both(tied, run, tmp_path):
    source = saved(build("llama", tie_word_embeddings=tied), tmp_path / "base")

    def resized():
        model = AutoModelForCausalLM.from_pretrained(source)
        model.resize_token_embeddings(720, mean_resizing=False)
        return model

    model = get_peft_model(resized(), LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[STOP, 710]))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    folder, ids = run("mode=sft", f"model.path={tmp_path / 'adapter'}", *LORA).folder, torch.tensor([[9, 710, 715]])
    merged, adapted = (
        AutoModelForCausalLM.from_pretrained(folder / "model"),
        PeftModel.from_pretrained(resized(), folder / "adapter"),
    )
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [("model.quantization=nf4",), ("train.precision=bf16",), ("train.optimizer=adamw_bf16",)]
)
def test_rows_train_on_any_base_and_resume_after_a_crash(more, run, stop_at, tmp_path):
    usual = (f"model.path={base_model(tmp_path, tie_word_embeddings=True)}", *LORA, "train.save_every=1", *more)
    stop_at(2, *usual)
    resumed, whole = run(*usual, folder="stopped").weights(), run(*usual).weights()
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert whole["model.embed_tokens.weight"][STOP].any()


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_rows_train_on_two_ranks_as_on_one(parallel, run, pairs, tmp_path):
    usual = (f"model.path={base_model(tmp_path, tie_word_embeddings=True)}", *LORA)
    data = ("data=local", f"data.path={pairs}", "data.eval_fraction=0", "train.show_replies=0")
    launch(tmp_path, *usual, *data, f"parallel={parallel}", "run_dir=two", ranks=2)
    torch.testing.assert_close(Result(tmp_path / "two").weights(), run(*usual).weights(), rtol=0, atol=1e-4)
