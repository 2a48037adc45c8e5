"""Opens run folders of earlier releases. Stored values are converted to the current format in memory, as they are read.
Caches and saved models lie outside the run folder, and `data/migrate.py` does the same for them.

Two version numbers in the summary say how a run began, and a resumed run keeps both. `build_version` 1 is the first
release's way of building a model. `defaults_version` 1 is the first two releases' defaults and row readers.
"""

import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any

from conf.schema import Config
from data.layouts.turns import ASSISTANT
from data.tokens.drafts import TEMPLATE, TEXT, TRANSCRIPT
from pipeline.config.conversion import config_from_values
from pipeline.config.overrides import leaves, set_leaf
from pipeline.config.settings import settings
from pipeline.process.console import printable
from pipeline.runs.summary import Summary

Stored = dict[str, Any]
_FIRST_LEARNING_RATES = {"sft": 2e-5, "reward": 2e-5, "grpo": 1e-6}
_DOCUMENT_LAYOUTS = {"text", "review", "monologue"}
_CONVERSATION_LAYOUTS = {"hh", "shp", "se", "colossal", "conversation", "swift"}


def config(stored: Stored) -> Stored:
    """config.yaml. A key that is newer than the file gets the value that describes the old behaviour."""
    train = stored.get("train")
    if not isinstance(train, dict) or "data" not in stored or "drop_last" in train:
        return stored
    return _updated(stored, _implicit_settings(stored))


def with_first_defaults(given: Config) -> Config:
    """The config of an old run that has no stored config: the file is lost, or it is a stage that has not started.

    The schema's placeholders for `auto` keys are their first defaults, except for the learning rate.
    """
    values = asdict(given)
    first = _implicit_settings(values) | {"data.overlong": "truncate", "data.max_dropped": 0.5}
    usual = dict(leaves("", asdict(Config())))
    named = {key for key, value in leaves("", values) if key in given.overridden or value != usual.get(key, value)}
    rate = {"train.lr": _FIRST_LEARNING_RATES.get(given.mode.name, 5e-6)} if "train.lr" in given.auto else {}
    changes = {key: value for key, value in first.items() if key not in named} | rate
    return replace(config_from_values(_updated(values, changes)), overridden=given.overridden)


def has_first_defaults(run: Summary) -> bool:
    return run.defaults_version == 1


def summary(stored: Stored) -> Stored:
    """summary.json. Version 1 was not recorded."""
    versions = {"defaults_version": 1} | ({"build_version": 1} if stored.get("inputs") else {})
    return versions | stored


def comparable_digests(stored: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    """From a summary's `code`. Functions given in Python used to be hashed differently, and without a prefix."""
    return {key: digest for key, digest in stored.items() if key in now and (":" in digest) == (":" in now[key])}


def train_state(stored: Stored) -> Stored:
    """A checkpoint's state.json. GRPO's batch was a set of parallel lists, without the prompts' rows."""
    state = stored | {"summary": summary(stored["summary"])}
    if stored.get("config"):
        state["config"] = config(stored["config"])
    if groups := stored.get("loader", {}).get("groups"):
        state["loader"] = stored["loader"] | {"batch": _episode_batch(groups)}
    return state


def metrics_line(line: Any) -> Any:
    """A line of metrics.jsonl. The step at which a run resumed was written as a float."""
    step = line.get("step") if isinstance(line, dict) else None
    return line | {"step": int(step)} if isinstance(step, float) and step.is_integer() else line


def is_intact_sample(line: Stored, text: str) -> bool:
    """For a line of samples.jsonl without a checksum. Its text must be `text`, which is what its ids decode to."""
    keys = {"index", "prompt", "reply", "prompt_ids", "reply_ids", "finished", "reward", "terms"}
    return line.keys() == keys and line["reply"] == text


def data_digests(run: Summary, sources: list[str]) -> dict[tuple[str, str], str]:
    """By source and split, the digests of examples that the current readers might build differently."""
    keys = {(name, side): f"data.sources.{name}.{side}" for name in sources for side in ("train", "eval")}
    return {pair: run.inputs[key] for pair, key in keys.items() if has_first_defaults(run) and key in run.inputs}


def drops_partial_batch(run: Summary, size: int, least: int) -> bool:
    """For a round's last batch. Release 1 dropped any partial batch, and release 2 one too small for KTO."""
    return run.build_version == 1 or (has_first_defaults(run) and size < least)


def rewards_on_plain_base(run: Summary) -> bool:
    """The first two releases loaded a reward model's QLoRA adapter on an unquantized base."""
    return has_first_defaults(run)


def samples_all_prompts(run: Summary) -> bool:
    """The first release had no default limit on the held-out prompts that it sampled from."""
    return run.build_version == 1


def start_date(folder: Path, names: tuple[str, ...]) -> str:
    """For a summary without a date: the day in the folder's name, or that of the oldest file under `names`."""
    if named := re.fullmatch(r"(\d{4}-\d\d-\d\d)_\d\d-\d\d-\d\d_[a-z]+_[0-9a-f]{6}", folder.resolve().name):
        return named[1]
    ours = [path for name in names if (path := folder / name).exists()]
    files = [file for path in ours for file in (path, *path.rglob("*")) if file.is_file()]
    return date.fromtimestamp(min(file.stat().st_mtime for file in files)).isoformat()


def job_folder(root: Path, overrides: str, digest: str) -> Path | None:
    """A sweep's job folder without a .job file. Its name was all its sorted overrides, or ended in their hash."""
    named = (
        path for path in root.glob("*") if path.name == (overrides or "default") or path.name.endswith(f"-{digest}")
    )
    return next((path for path in named if not (path / ".job").exists()), None)


def usual_outputs(run: Config, found: dict[str, int]) -> list[str]:
    """For a summary that lists no outputs: the files that any such run has written."""
    if run.task != "train":
        return ["examples.jsonl" if run.task == "inspect" else "metrics.jsonl"]
    weights = "model/model.safetensors"
    index = f"{weights}.index.json"
    names = ["metrics.jsonl", "model/config.json", "model/tokenizer_config.json", index if index in found else weights]
    return [*names, "adapter/adapter_model.safetensors"] if run.model.lora.rank else names


def prompt_form(layouts: set[str], prompts: list[str], chat: bool | str, header: str | None) -> str:
    """For a summary that does not count its prompts' forms: a guess from its layouts and some stored prompts.

    `header` is how the chat template ends a prompt, or None if the run used no template.
    """
    if layouts and layouts <= _DOCUMENT_LAYOUTS:
        return TEXT
    if header is not None and (chat is True or not prompts or any(text.strip().endswith(header) for text in prompts)):
        return TEMPLATE
    is_transcript = prompts[0].endswith(ASSISTANT) if prompts else bool(layouts & _CONVERSATION_LAYOUTS)
    return TRANSCRIPT if is_transcript else TEXT


def model_card(card: str, run: Config, is_public: Callable[[str], bool]) -> str:
    """A model's README.md, which its user may have edited. Earlier releases put paths, URLs and rubrics there."""
    keys = ("path", "eval_path", "reference", "template", "loss", "function", "rubric", "url")
    values = {value for _, value, item in settings(run) if item.name in keys and value and re.search(r"[/.\s]", value)}
    forms = {form for value in values if not is_public(value) for form in (value, " ".join(printable(value).split()))}
    # Any character may have been escaped for Markdown.
    patterns = ["".join(rf"\\?{re.escape(char)}" for char in form) for form in sorted(forms, key=len, reverse=True)]
    return re.sub(rf"(?<!\S)({'|'.join(patterns)})(?=[\s,]|$)", "not shown", card) if forms else card


def _implicit_settings(values: Stored) -> Stored:
    return {
        "train.drop_last": values["mode"]["name"] != "iterative",
        "data.take": "first",
        "data.ties": "keep",
        "data.reasoning": "drop",
        "model.lora.stop_tokens": not values["model"]["lora"]["rank"],
    } | {f"data.sources.{name}.chat": False for name in values["data"]["sources"]}


def _updated(values: Stored, changes: Stored) -> Stored:
    values = deepcopy(values)
    for key, value in changes.items():
        set_leaf(values, key, value)
    return values


def _episode_batch(old: Stored) -> Stored:
    size = len(old["replies"]) // len(old["prompts"])

    def episode(at: int) -> Stored:
        prompt, reason = old["prompts"][at // size], "stop" if old["finished"][at] else "length"
        turn = {"input": {"ids": prompt}, "ids": old["replies"][at], "logprobs": old["sampler"][at]}
        row = {"index": at // size, "ids": prompt, "record": {"prompt": ""}}
        return {"row": row, "turns": [turn | {"finish_reason": reason}], "reward": old["rewards"][at]}

    groups = [list(map(episode, range(first, first + size))) for first in range(0, len(old["replies"]), size)]
    return {"groups": groups} | {name: old[name] for name in ("metrics", "old", "reference")}
