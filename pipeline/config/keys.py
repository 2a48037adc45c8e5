"""Finding a dotted key in the schema, and suggesting one for a key that does not exist."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import Field, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

import conf
from conf.schema import Config
from data.errors import UserError
from pipeline.config.settings import settings

GENERATE, GENERATIONS = "generate", "generations.jsonl"  # a task that can be a stage, and the file that it writes
# The names that TRL and transformers' Trainer give to our settings. docs/from-trl.md says where their meanings differ.
_TRL_NAMES = {
    "train.lr": ["learning_rate"],
    "train.epochs": ["num_train_epochs", "num_epochs", "n_epochs"],
    "train.batch_size": ["per_device_train_batch_size", "gradient_accumulation_steps", "train_batch_size"],
    "train.micro_tokens": ["per_device_eval_batch_size", "micro_batch_size"],
    "train.schedule": ["lr_scheduler_type", "lr_scheduler"],
    "train.optimizer": ["optim"],
    "train.betas": ["adam_beta1", "adam_beta2"],
    "train.eps": ["adam_epsilon"],
    "train.precision": ["bf16", "fp16", "dtype", "torch_dtype", "mixed_precision"],
    "train.layout": ["packing", "padding_free"],
    "train.log_every": ["logging_steps", "logging_strategy"],
    "train.eval_every": ["eval_steps", "eval_strategy", "evaluation_strategy"],
    "train.save_every": ["save_steps", "save_strategy"],
    "train.keep_checkpoints": ["save_total_limit"],
    "mode.loss": ["loss_type"],
    "mode.sft_weight": ["cpo_alpha", "rpo_alpha", "loss_weights"],
    "mode.gamma": ["simpo_gamma"],
    "mode.tau": ["discopop_tau"],
    "mode.router_weight": ["router_aux_loss_coef"],
    "mode.samples": ["num_generations"],
    "model.path": ["model_name_or_path", "model_name"],
    "model.revision": ["model_revision"],
    "model.reference": ["ref_model", "ref_model_name_or_path", "precompute_ref_log_probs"],
    "teacher.path": ["teacher_model", "teacher_model_name_or_path"],
    "teacher.revision": ["teacher_model_revision"],
    "mode.on_policy": ["lmbda"],
    "model.quantization": ["load_in_4bit", "load_in_8bit", "quantization_config"],
    "model.lora.rank": ["lora_r", "r", "use_peft", "peft_config"],
    "model.lora.alpha": ["lora_alpha"],
    "model.lora.dropout": ["lora_dropout"],
    "model.lora.rslora": ["use_rslora"],
    "model.lora.dora": ["use_dora"],
    "model.lora.modules_to_save": ["lora_modules_to_save"],
    "model.lora.targets": ["lora_target_modules", "target_modules"],
    "data.path": ["dataset_name", "dataset", "data_files", "train_dataset"],
    "data.eval_path": ["eval_dataset"],
    "data.max_length": ["max_seq_length"],
    "data.columns.text": ["dataset_text_field"],
    "data.template": ["chat_template", "chat_template_path"],
    "data.template_options": ["chat_template_kwargs"],
    "data.shuffle": ["shuffle_dataset"],
    "sampling.max_new_tokens": ["max_completion_length"],
    "sampling.engine": ["use_vllm"],
    "sampling.colocate": ["vllm_mode", "vllm_enable_sleep_mode"],
    "reward.path": ["reward_model", "reward_model_path", "reward_model_name_or_path"],
    "reward.function": ["reward_funcs"],
    "run_dir": ["output_dir", "resume_from_checkpoint"],
    "train.keep_best": ["load_best_model_at_end"],
    "train.patience": ["early_stopping_patience"],
    "metric": ["metric_for_best_model"],
    "metric_best": ["greater_is_better"],
    "hub.id": ["hub_model_id", "push_to_hub"],
    "hub.private": ["hub_private_repo"],
    "trackers or wandb.mode": ["report_to"],
    "parallel": ["fsdp", "deepspeed"],
}
_FROM_TRL = {theirs: ours for ours, names in _TRL_NAMES.items() for theirs in names}


def find_key(key: str) -> tuple[Any, Field[Any]]:
    """A key's type and the field that declares it. A key that the schema cannot hold is a UserError."""
    stage, setting = split_stage(key)
    if stage is not None:
        mode_of_stage(stage)
        try:
            return find_key(setting)
        except UserError as error:
            raise UserError(f"In {key}: {error}") from None
    if key.startswith("stages."):
        raise UserError(f"There is no setting {key}. Did you mean {key.replace('stages', 'stage', 1)}?")
    kind: Any = Config
    in_entry = False
    for name in key.split("."):
        if get_origin(kind) in (dict, list):  # the user names its entries
            kind, in_entry = get_args(kind)[-1], True
        elif is_dataclass(kind):
            known = {item.name: item for item in fields(kind)}
            if name not in known:
                raise _unknown_key(key, name, list(known), in_entry)
            item = known[name]
            kind = item.type
        else:  # the key reaches into a value, which OmegaConf will check
            kind = Any
    return kind, item


def is_text(kind: Any, item: Field[Any]) -> bool:
    """Whether a key takes any string, or a list of strings."""
    return kind in (str, str | None, list[str] | None) and "choices" not in item.metadata


def split_stage(key: str) -> tuple[str | None, str]:
    """The stage that a key such as stage.dpo.train.lr is for, if any, and the key within it."""
    found = re.fullmatch(r"stage\.([^.]+)\.(.+)", key)
    return (found[1], found[2]) if found else (None, key)


def mode_of_stage(name: str) -> str:
    """The mode that a stage's name begins with, or GENERATE. A number, or a word after _ or -, may follow it."""
    modes = (*find_key("mode.name")[1].metadata["choices"], GENERATE)
    if found := re.fullmatch(rf"({'|'.join(modes)})(\d+|[_-]\w+)?", name, re.ASCII):
        return found[1]
    raise UserError(
        f"There is no stage {name}. {nearest(name, modes)}A stage is named by its mode: {', '.join(modes)}. "
        "For a mode's second stage, add to the name, as in dpo2 or dpo_safety."
    )


def presets(group: str) -> list[str]:
    """The names of a group's shipped presets."""
    return sorted(path.stem for path in (Path(conf.__file__).parent / group).glob("*.yaml"))


def nearest(name: str, names: Sequence[str]) -> str:
    """A "Did you mean" question with the nearest of the names, or an empty string if none is near."""
    near = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    return f"Did you mean {near[0]}? " if near else ""


def _unknown_key(key: str, name: str, siblings: list[str], in_entry: bool) -> UserError:
    near = difflib.get_close_matches(name, siblings, n=1, cutoff=0.5) if in_entry else _suggestions(key)
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    return UserError(f"There is no setting {key}. {hint}Its neighbours: {', '.join(siblings)}.")


def _suggestions(key: str) -> list[str]:
    """Our key for one of TRL's, or the same name in another section, or else the nearest spelling."""
    section, _, leaf = key.replace("-", "_").rpartition(".")
    if leaf in _FROM_TRL:
        return [_FROM_TRL[leaf]]
    ours = [name for name, _, _ in settings(Config())]
    if same := [name for name in ours if f".{name}".endswith(f".{leaf}")]:
        return difflib.get_close_matches(key, same, n=1, cutoff=0) if section else same
    # A long section name makes any two keys look alike, so a TRL name must also be near without the section.
    theirs = difflib.get_close_matches(leaf, _FROM_TRL, cutoff=0.7)
    spellings = {name: name for name in ours} | {f"{section}.{name}".lstrip("."): _FROM_TRL[name] for name in theirs}
    return [spellings[name] for name in difflib.get_close_matches(key, spellings, n=1, cutoff=0.7)]
