"""A command's config laid over a stored run's, so that the keys which it does not give keep the run's values."""

from dataclasses import asdict, replace
from typing import Any

from conf.schema import Config, Source, Term
from pipeline.config.command import Command
from pipeline.config.conversion import to_config, typed_config
from pipeline.config.overrides import OF_ONE_COMMAND, REPLACED_BY

# The mappings whose entries a group's presets choose, each with that group and an entry's defaults.
_ENTRIES = {"data.sources": ("data", asdict(Source())), "reward.terms": ("reward", asdict(Term()))}


def laid_over(stored: Config, config: Config) -> Config:
    """A key counts as given if the command names it, or if a preset gives it another value than its mode's own."""
    usual = asdict(to_config(Command.of([f"mode={config.mode.name}"]).compose()))
    usual["mode"]["name"] = Config().mode.name
    typed = config.typed | {key for name in config.typed & {"mode", "model"} for key in REPLACED_BY[name]}

    def merged(key: str, was: Any, now: Any, default: Any) -> Any:
        if key in OF_ONE_COMMAND:
            return now
        if not (isinstance(was, dict) and isinstance(now, dict)):
            is_given = key not in config.auto and (key in typed or now != default)
            return now if is_given else was
        names, default = was | now, default or {}
        if key in _ENTRIES:
            group, blank = _ENTRIES[key]
            names = now if group in typed or (now and now.keys() != default.keys()) else was
            default = dict.fromkeys(now, blank)
        shared = (name for name in names if name in was and name in now)
        return names | {n: merged(f"{key}.{n}".lstrip("."), was[n], now[n], default.get(n)) for n in shared}

    return replace(typed_config(merged("", asdict(stored), asdict(config), usual)), typed=config.typed)
