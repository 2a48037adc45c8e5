"""A large model's adapter is merged, saved and checked a block at a time. Here the tiny models count as large."""

import json
import shutil
import weakref

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from data.errors import UserError
from pipeline.tasks.export import export
from tests.support import configure
from tests.tiny import TOKENIZER, saved
from tests.trainers.architectures import build
from tests.trainers.models.test_published import QUICK, add_tensors, tensors
from trainers.distributed.ranks import join_ranks
from trainers.memory.shapes import ModelShape
from trainers.models import blockwise, leftovers, shards
from trainers.scoring.loaded import LoadedModel

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")  # from peft, where a test calls it itself
LORA = ("model.lora.rank=2", *QUICK)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def by_block(monkeypatch, caplog):
    monkeypatch.setattr(blockwise, "MAX_WHOLE_WEIGHTS", 0)
    yield
    assert not [record for record in caplog.get_records("call") if "could not be compared" in record.message]


def exported(result, *more):
    export(configure("task=export", f"run_dir={result.folder}", *more), join_ranks())
    (folder,) = result.folder.glob("exports/*/model")
    return folder


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


OTHERS = ("gpt2", "gpt_neox", "gpt_oss", "llama4_text", "qwen3_next", "mamba", "qwen3_5_moe", "mistral3")


@pytest.mark.parametrize("family", ["mixtral", *(pytest.param(name, marks=slow) for name in OTHERS)])
def test_the_shards_hold_what_peft_merges_under_the_names_of_the_source(family, run, tmp_path):
    source = saved(model := build(family), tmp_path / "source")
    folder = run(f"model.path={source}", *LORA, "model.lora.stop_tokens=false").folder
    expected = PeftModel.from_pretrained(type(model).from_pretrained(source), folder / "adapter").merge_and_unload()
    assert_same(found := tensors(folder / "model"), tensors(saved(expected, tmp_path / "expected")))
    assert_same(type(model).from_pretrained(folder / "model").state_dict(), expected.state_dict())
    index = json.loads((folder / "model" / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors(source).keys() and len(set(index["weight_map"].values())) == 3
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in found.values())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", "data.template=chatml data.chat=true model.save_dtype=bf16"),  # with rows for new tokens
        pytest.param("llama", "data.template=chatml data.chat=true model.lora.stop_tokens=false", marks=slow),
        pytest.param("llama", "model.lora.targets=[q_proj,lm_head]", marks=slow),
        pytest.param("llama", "mode=reward model.quantization=nf4", marks=slow),
        pytest.param("lfm2", "mode=reward", marks=slow),
        pytest.param("qwen3_moe", "model.quantization=int8 train.precision=bf16", marks=slow),
    ],
)
def test_a_run_and_an_export_save_by_block_what_is_saved_whole(family, settings, run, tmp_path, monkeypatch):
    source = saved(model := build(family, tie_word_embeddings=True, vocab_size=len(TOKENIZER)), tmp_path / "source")
    add_tensors(source, **{"lm_head.weight": model.lm_head.weight.detach(), "mtp.fc.weight": torch.ones(2, 3)})
    usual = (f"model.path={source}", *LORA, *settings.split())
    alone = run(*usual, "model.save_merged=false", "train.final_state=false")
    folders = [
        exported(alone, *(item for item in usual if "save_dtype" in item)),
        (sharded := run(*usual)).folder / "model",
    ]
    monkeypatch.setattr(blockwise, "MAX_WHOLE_WEIGHTS", 10**9)
    whole = run(*usual)
    assert_same(tensors(folders[1]), whole.weights())
    torch.testing.assert_close(tensors(folders[0]), whole.weights())  # an adapter stores a row, and not its change
    assert sharded.summary.get("lost_to_rounding") == whole.summary.get("lost_to_rounding")
    others = {file.name for file in (whole.folder / "model").iterdir()} - {"model.safetensors"}
    for folder in folders:
        assert {file.name for file in folder.iterdir() if not file.name.startswith(("model-", "model.s"))} == others
        assert (folder / "config.json").read_text() == (whole.folder / "model" / "config.json").read_text()


class LiveBytes(TorchDispatchMode):
    """The peak of the bytes in tensors that were made on the host, or mapped from a file, within the context."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        def storages(values):
            return {value.untyped_storage() for value in tree_leaves(values) if torch.is_tensor(value) and value.is_cpu}

        given, output = storages((args, kwargs)), operation(*args, **kwargs or {})
        self.live.update({storage: storage.nbytes() for storage in storages(output) - given})
        self.peak = max(self.peak, sum(self.live.values()))
        return output


def counting(monkeypatch, method):
    """Count the calls of a method of `LoadedModel`. Returns a list that gets each one's peak."""
    peaks, plain = [], getattr(LoadedModel, method)

    def counted(*given, **options):
        with LiveBytes() as count:
            result = plain(*given, **options)
        peaks.append(count.peak)
        return result

    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the count does not see other threads
    monkeypatch.setattr(LoadedModel, method, counted)
    return peaks


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", "model.quantization=int8"),
        pytest.param("llama", "train.precision=bf16 model.save_dtype=bf16", marks=slow),
        pytest.param("mixtral", "train.precision=bf16 model.quantization=int8", marks=slow),
    ],
)
def test_an_export_takes_the_stated_memory_which_is_far_less_than_the_model(
    family, settings, run, tmp_path, monkeypatch
):
    model = build(family, num_hidden_layers=10, hidden_size=128, intermediate_size=1024 if family == "llama" else 256)
    source = saved(model.bfloat16(), tmp_path / "source")
    usual = (f"model.path={source}", *LORA, "model.lora.targets=[up_proj]", *settings.split())
    alone = run(*usual, "model.save_merged=false", "train.final_state=false")
    taking, saving = counting(monkeypatch, "take_weights"), counting(monkeypatch, "save")
    exported(alone, *(item for item in usual if "save_dtype" in item))
    stated = ModelShape.of(model, torch.float32, "cpu").merge_bytes(4)
    assert stated / 2 < saving[0] <= stated < 0.35 * 4 * model.num_parameters()
    assert taking[0] < stated / 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensor: tensor.flip(0), "does not score as the trained model does"),
        pytest.param(lambda tensor: tensor[1:], r"lacks model\.layers\.1\.mlp\.up_proj\.weight", marks=slow),
    ],
)
def test_the_check_reads_each_shard(change, message, run, tmp_path, monkeypatch):
    def damaged(state, file, metadata):
        name = "model.layers.1.mlp.up_proj.weight"
        save_file(state | {name: change(state[name])} if name in state else state, file, metadata)

    monkeypatch.setattr(shards, "save_file", damaged)
    with pytest.raises(UserError, match=message):
        run(f"model.path={saved(build('llama'), tmp_path / 'source')}", *LORA)


@pytest.mark.parametrize("most", [0, pytest.param(10**9, marks=slow)])
def test_an_adapter_is_merged_into_the_stored_fp32_base_and_not_its_rounded_copy(most, run, tmp_path, monkeypatch):
    monkeypatch.setattr(blockwise, "MAX_WHOLE_WEIGHTS", most)
    source = saved(build("mixtral"), tmp_path / "source")
    add_tensors(source, **{"model.layers.0.self_attn.bias": torch.ones(2, dtype=torch.uint8)})  # an old mask
    folder = run(f"model.path={source}", *LORA, "train.precision=bf16", "model.lora.stop_tokens=false").folder
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), folder / "adapter")
    assert_same(tensors(folder / "model"), tensors(saved(expected.merge_and_unload(), tmp_path / "expected")))


@slow
@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_matrix_is_restored_whether_it_is_stored_as_the_head_or_beside_another(differs, run, tmp_path):
    source = saved(build("llama", tie_word_embeddings=True), tmp_path / "source")
    stored, name = tensors(source), "model.embed_tokens.weight"
    stored["lm_head.weight"] = stored[name].flip(0) if differs else stored.pop(name)
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    folder = run(f"model.path={source}", *LORA, "train.precision=bf16", "model.lora.stop_tokens=false").folder
    assert_same(AutoModelForCausalLM.from_pretrained(folder / "model").lm_head.weight, stored["lm_head.weight"])


@slow
def test_a_stored_buffer_is_restored_too(run, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48, "head_dim": 8, "global_head_dim": 8}
    config = AutoConfig.for_model("gemma4_text", vocab_size=700, hidden_size_per_layer_input=0, **sizes)
    source, name = saved(AutoModelForCausalLM.from_config(config), tmp_path / "source"), "model.layers.0.layer_scalar"
    add_tensors(source, **{name: (scalar := torch.tensor([1.001]))})
    assert_same(tensors(run(f"model.path={source}", *LORA, "train.precision=bf16").folder / "model")[name], scalar)


@slow
def test_a_model_is_saved_although_another_has_replaced_its_source(run, tmp_path, monkeypatch, caplog):
    source, save = saved(build("llama"), tmp_path / "source"), LoadedModel.save

    def replacing(*given, **options):
        shutil.move(source, tmp_path / "earlier")
        saved(build("llama", num_hidden_layers=1), source)
        return save(*given, **options)

    monkeypatch.setattr(LoadedModel, "save", replacing)
    folder = run(f"model.path={source}", *LORA, "train.precision=bf16").folder
    assert tensors(folder / "model").keys() == tensors(tmp_path / "earlier").keys()
    assert "now holds another model" in caplog.text


@slow
def test_unused_tensors_are_added_without_a_second_copy_of_the_embeddings(run, tmp_path, monkeypatch):
    add_tensors(source := saved(build("llama"), tmp_path / "source"), **{"mtp.fc.weight": torch.ones(2, 3)})
    read = {}
    monkeypatch.setattr(leftovers, "load_file", lambda file, **_: read.update(found := load_file(file)) or found)
    assert "mtp.fc.weight" in tensors(run(f"model.path={source}", *LORA).folder / "model")
    assert read and "lm_head.weight" not in read


@slow
@pytest.mark.parametrize(
    "settings", ["mode=reward", "data.template=chatml data.chat=true model.lora.stop_tokens=false"]
)
def test_an_adapter_trains_on_from_its_head_and_embeddings_and_not_their_rounded_copies(settings, run, tmp_path):
    source = saved(build("llama", vocab_size=len(TOKENIZER)), tmp_path / "source")
    usual = (*LORA, "train.precision=bf16", *settings.split())
    first = run(f"model.path={source}", *usual).folder
    second = run(f"model.path={first / 'adapter'}", *usual, "train.lr=1e-12").folder
    torch.testing.assert_close(tensors(second / "model"), tensors(first / "model"))


@slow
@pytest.mark.parametrize(("share", "merges"), [(0.7, True), (0.2, False)])
def test_auto_merges_where_a_few_blocks_fit_the_memory(share, merges, run, tmp_path, monkeypatch):
    source = saved(model := build("llama", num_hidden_layers=8, intermediate_size=512), tmp_path / "source")
    monkeypatch.setattr("pipeline.runs.space.cgroup_limits", lambda: [share * 4 * model.num_parameters()])
    assert (run(f"model.path={source}", *LORA).folder / "model").exists() == merges
