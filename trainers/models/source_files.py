"""A saved model's config and tokenizer files: those of its source, with the changes that training made.

transformers writes a config and a tokenizer in the format of its own version, which older versions and other programs
misread or reject. So the source's files are kept. The differences between what transformers writes for the source and
for the trained model are then applied to those files.
"""

import json
import logging
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import PreTrainedTokenizerBase

from data.errors import UserError
from trainers.models.files import ModelFiles

log = logging.getLogger("preftune")

Json = dict[str, Any]

_LEGAL = re.compile(r"(.*[-_])?(licen[cs]es?|notices?|copying|use_policy)([-_.].*)?", re.IGNORECASE)
_NO_LEGAL_TEXT = re.compile(  # data, code and licence keys
    r"\.(jsonl?|[ct]sv|parquet|py|ya?ml|lic|dat|bin|pem|env)$|key|token|secret|serial|passw|credential|activation|server",
    re.IGNORECASE,
)
_CODE = re.compile(r"(configuration|modeling|tokenization|(\w+_)?processing)_\w+\.py")
_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json|(merges|vocab)\.txt"
    r"|.*\.(model(\.v\d+)?|tiktoken)"
)
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
_LOCAL_PATH_KEYS = re.compile(r"_?name_or_path|(tokenizer|vocab|merges|\w+_map|added_tokens)_file|is_local|cache_dir")
_NO_SETTINGS = ("transformers_version", "transformers_weights", "dtype", "_name_or_path")


def copy_notices(source: ModelFiles, folder: Path) -> None:
    """Copy the source's licence and notice files."""
    source.copy_files((n for n in source.names if _LEGAL.fullmatch(n) and not _NO_LEGAL_TEXT.search(n)), folder)


def keep_config(source: ModelFiles, folder: Path) -> None:
    """Replace the config.json that transformers wrote by the source's, with the same changes."""
    file, saved = folder / "config.json", source.saved_in(folder)
    own, before, after = _read(source.file(file.name)), json.loads(source.config().to_json_string()), _read(file)
    if before.get("model_type") != after.get("model_type"):  # only the language model was loaded
        return
    wanted = _settings(saved.config().to_dict())
    own.pop("transformers_weights", None)  # the weights are in the usual files
    changed = _with_changes(own, before, after)
    # The second candidate is for a source whose keys are arranged differently from those of transformers.
    for config in (changed, changed | after, after):
        _write(file, config | dict.fromkeys(("dtype", "torch_dtype"), after["dtype"]))
        if _settings(saved.config().to_dict()) == wanted:
            return


def keep_tokenizer(source: ModelFiles, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Replace the files that `tokenizer` has written into `folder` by the source's, with the same changes."""
    source.copy_files(filter(_CODE.fullmatch, source.names), folder)
    with TemporaryDirectory() as scratch:
        before, kept = Path(scratch, "before"), Path(scratch, "kept")
        original = source.tokenizer()
        original.save_pretrained(before)
        shutil.copytree(folder, kept)
        source.config().save_pretrained(kept)  # the config may be all that names the tokenizer's class
        names = source.copy_files(filter(_TOKENIZER.fullmatch, source.names), kept)
        new = {
            number: {name: getattr(token, name) for name in _TOKEN_FIELDS}
            for number, token in tokenizer.added_tokens_decoder.items()
            if original.added_tokens_decoder.get(number) != token
        }
        was, now = _read(before / _TOKENIZER_CONFIG), _read(folder / _TOKENIZER_CONFIG)
        own = _read(kept / _TOKENIZER_CONFIG) if _TOKENIZER_CONFIG in names else {}
        config = _with_changes(own, was, now)
        if new and "added_tokens_decoder" in own:
            config["added_tokens_decoder"] = own["added_tokens_decoder"] | {str(n): token for n, token in new.items()}
        if isinstance(extra := config.get("extra_special_tokens"), list) and extra != own.get("extra_special_tokens"):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")  # as transformers 4 calls them
        template = tokenizer.chat_template
        if template != original.chat_template and ("chat_template" in own or not source.file("chat_template.jinja")):
            named = isinstance(template, dict) and [{"name": name, "template": text} for name, text in template.items()]
            config["chat_template"] = named or template
        _write(kept / _TOKENIZER_CONFIG, config)
        roles = {key: now[key] for key in now if key.endswith("_token") and now[key] != was.get(key)}
        _add_tokens(kept, names, new, roles)
        if _is_same(source.saved_in(kept), tokenizer):
            for name in {*names, _TOKENIZER_CONFIG}:
                shutil.copyfile(kept / name, folder / name)
        else:  # the adapter came with a different tokenizer from its base's
            log.warning(f"The tokenizer differs too much from that of {source.path} to be saved in the same format.")


def _add_tokens(folder: Path, names: list[str], new: dict[int, Json], roles: Json) -> None:
    """Add new tokens, and new `roles` such as eos_token, to those of the source's other files that list them."""
    if roles and "special_tokens_map.json" in names:
        _write(file := folder / "special_tokens_map.json", _read(file) | roles)
    if new and "added_tokens.json" in names:
        _write(file := folder / "added_tokens.json", _read(file) | {token["content"]: n for n, token in new.items()})
    if new and "tokenizer.json" in names:
        core = _read(file := folder / "tokenizer.json")
        added = {token["id"]: token for token in core["added_tokens"]} | {n: {"id": n} | new[n] for n in new}
        _write(file, core | {"added_tokens": [added[number] for number in sorted(added)]})


def _is_same(files: ModelFiles, tokenizer: PreTrainedTokenizerBase) -> bool:
    try:
        found = files.tokenizer()
    except UserError:
        return False
    text = f" It's 12,345.\n\n  Ωmega {''.join(tokenizer.get_added_vocab())} end"

    def facts(one: PreTrainedTokenizerBase) -> tuple[object, ...]:
        return one.get_vocab(), one.chat_template or None, one.eos_token, one.pad_token, one(text).input_ids

    return facts(found) == facts(tokenizer)


def remove_local_paths(folder: Path) -> None:
    """Remove the settings that hold local paths from a saved model's files."""

    def cleaned(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: cleaned(part) for key, part in value.items() if not _LOCAL_PATH_KEYS.fullmatch(key)}

    for file in (*folder.glob("*config.json"), *folder.glob("special_tokens_map.json")):
        if (settings := cleaned(stored := _read(file))) != stored:
            _write(file, settings)


def _with_changes(own: Json, before: Json, after: Json) -> Json:
    """`own` with the differences between `before` and `after`."""
    changed = {key: value for key, value in own.items() if key in after or key not in before}
    for key, value in after.items():
        if key == "dtype":
            changed |= {name: value for name in ("dtype", "torch_dtype") if name in own}
        elif isinstance(value, dict) and isinstance(before.get(key), dict) and isinstance(own.get(key), dict):
            changed[key] = _with_changes(own[key], before[key], value)
        elif _settings({key: value}) != _settings({key: before.get(key, ...)}):
            changed[key] = value
    return changed


def _settings(value: Any) -> Any:
    """A config's values, without those that only say how it was saved."""
    if not isinstance(value, dict):
        return value
    return {key: _settings(part) for key, part in value.items() if key not in _NO_SETTINGS}


def _read(file: Path | None) -> Json:
    return json.loads(file.read_bytes()) if file else {}


def _write(file: Path, content: Json) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
