"""The server computes what the policy does, whatever kind of model that is, and the policy is left as it was."""

import errno
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from data.errors import Halted, UserError
from tests.trainers.architectures import build
from tests.trainers.sampling.served import on, opened, plain_model, saved
from trainers.sampling import transfer

LORA = ("model.lora.rank=4",)
HEAD = (*LORA, "model.lora.targets=[q_proj,lm_head]")
# The model, the run's settings, and how often whole weights are sent in two draws.
CASES = {
    "tied": (lambda: plain_model(tie_word_embeddings=True), (), 2),
    "tied, LoRA": (lambda: plain_model(tie_word_embeddings=True), LORA, 0),
    "adapted head": (plain_model, HEAD, 2),
    "merged on request": (plain_model, (*LORA, "sampling.merge_lora=true"), 2),
    "quantized": (plain_model, (*LORA, "model.quantization=nf4"), 1),
    "quantized, merged": (plain_model, (*HEAD, "model.quantization=int8"), 2),
    "transposed, LoRA": (lambda: build("gpt2"), LORA, 2),
    "experts": (lambda: build("qwen3_moe"), (), 2),
    "experts, LoRA": (lambda: build("mixtral"), LORA, 2),
    "quantized experts": (lambda: build("mixtral"), (*LORA, "model.quantization=nf4"), 2),
    "multimodal": (lambda: build("mistral3"), (), 2),
}
QUICK = ("tied, LoRA", "merged on request", "quantized", "multimodal")


def samples_as_the_policy(session):
    model = session.policy.scorer.model
    for _ in range(2):
        session.update()
        before = {name: (tensor.data_ptr(), tensor.clone()) for name, tensor in model.state_dict().items()}
        assert session.error(session.sample()) < 1e-4
        after = model.state_dict()
        assert after.keys() == before.keys()
        assert all(after[name].data_ptr() == at and torch.equal(after[name], was) for name, (at, was) in before.items())


@pytest.mark.parametrize(
    "case", [case if case in QUICK else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_the_server_is_given_what_the_policy_computes_with(case, serve, tmp_path):
    model, settings, reloads = CASES[case]
    server = serve(saved(model(), tmp_path / "model"))
    with opened(tmp_path, *on(server), "sampling.max_new_tokens=2", "sampling.temperature=0.7", *settings) as session:
        samples_as_the_policy(session)
    assert len(server.bodies("collective_rpc")) == reloads
    assert len(server.bodies("load_lora_adapter")) == (2 if reloads < 2 else 0)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "reloads"), [({}, 0), ({"use_dora": True}, 2)])
def test_a_run_that_starts_from_an_adapter_is_served_on_its_base(kind, reloads, serve, base, tmp_path, capsys):
    server, settings = serve(), LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, **kind)
    adapted = get_peft_model(plain_model(), settings)
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    with opened(tmp_path, *on(server), f"model.path={saved(adapted, tmp_path / 'adapter')}", *LORA) as session:
        samples_as_the_policy(session)
    assert f"vllm serve {base} " in capsys.readouterr().out
    assert len(server.bodies("collective_rpc")) == reloads


@pytest.mark.slow
def test_added_tokens_are_sent_in_spare_rows_and_refused_without_any(serve, tmp_path):
    chatml = (*LORA, "data.chat=true", "data.template=chatml")
    with (
        pytest.raises(UserError, match=r"give the policy 265 embeddings.* room for 263"),
        opened(tmp_path, *on(serve()), *chatml),
    ):
        pass
    server = serve(saved(plain_model(vocab_size=270), tmp_path / "model"))
    with opened(tmp_path, *on(server), *chatml) as session:
        assert max(session.prompts[0].ids) >= 263
        samples_as_the_policy(session)


def test_an_adapter_on_a_tied_head_is_refused(serve, tmp_path):
    server = serve(saved(plain_model(tie_word_embeddings=True), tmp_path / "model"))
    with pytest.raises(UserError, match=r"Leave both out of model.lora.targets"), opened(tmp_path, *on(server), *HEAD):
        pass


def test_a_model_that_was_published_quantized_is_refused(serve, tmp_path):
    folder = saved(plain_model(quantization_config={"quant_method": "fp8"}), tmp_path / "model")
    with (
        pytest.raises(UserError, match=r"would hold .* in fp8"),
        opened(tmp_path, *on(serve()), f"model.path={folder}"),
    ):
        pass


@pytest.mark.slow
def test_an_adapter_gets_its_base_back_after_a_run_that_replaced_the_weights(serve, tmp_path):
    server = serve()
    for name, settings in (("whole", ()), ("adapter", LORA)):
        (folder := tmp_path / name).mkdir()
        with opened(folder, *on(server), *settings) as session:
            samples_as_the_policy(session)
    assert len(server.bodies("collective_rpc")) == 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_server_in_16_bits_is_sent_matrices_of_half_the_size(dtype, serve, base, tmp_path):
    with opened(tmp_path, *on(serve(dtype=dtype))) as session:
        assert 1e-4 < session.error(session.sample()) < 0.1
        sent = sum(file.stat().st_size for file in session.run.folder.glob(".vllm/*/*.safetensors"))
        assert 0.49 < sent / (base / "model.safetensors").stat().st_size < 0.51


def test_the_host_holds_few_blocks_at_a_time_and_a_full_disk_halts_the_run(serve, tmp_path, monkeypatch):
    server = serve(saved(plain_model(num_hidden_layers=8), tmp_path / "model"))
    gather, save, gathered, written, held = transfer.gather_state, transfer.save_file, [], [], []

    def counted_gather(state, *arguments):
        gathered.extend(state)
        held.append(len(gathered) - len(written))
        return gather(state, *arguments)

    def counted_save(tensors, *arguments):
        save(tensors, *arguments)
        written.extend(tensors)

    with opened(tmp_path, *on(server), "sampling.max_new_tokens=1") as session:
        monkeypatch.setattr(transfer, "_WRITERS", 1)
        monkeypatch.setattr(transfer, "gather_state", counted_gather)
        monkeypatch.setattr(transfer, "save_file", counted_save)
        assert session.error(session.sample()) < 1e-4
        assert len(written) == 8 * 9 + 3 and max(held) <= 2 * 9
        monkeypatch.setattr(transfer, "save_file", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        with pytest.raises(Halted, match="Free some disk space"):
            session.sample()
