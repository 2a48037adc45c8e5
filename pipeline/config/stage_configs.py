"""The config of each stage of `stages`, which equals the config of the command that would run that stage alone."""

import logging
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from conf.schema import Config, Data, Source, Term
from data.errors import UserError
from pipeline.config.command import Command
from pipeline.config.conversion import finalize, resolved
from pipeline.config.keys import GENERATE, GENERATIONS, find_key, mode_of_stage, nearest, split_stage
from pipeline.config.layers import surviving
from pipeline.config.overrides import GROUPS, as_override, is_within, key_of, leaves, overrides_between
from pipeline.config.shared_keys import reset_unused_keys

log = logging.getLogger("preftune")

_WHOLE_RUN_KEYS = ("task", "run_dir", "stages", "stage", "checkpoint", "continue_from", "hub")
_STARTING_MODEL_KEYS = ("model", "model.path", "model.revision")


@dataclass
class Stage:
    """One stage. Until `under` gives it a root folder, its config names the first stage's model as a placeholder."""

    name: str
    config: Config
    start: str | None = None  # the model that it takes from an earlier stage, such as sft/model
    reward: str | None = None  # the reward model that it takes from an earlier stage
    rows: str | None = None  # the data that it takes from the stage before it

    @property
    def generates(self) -> bool:
        return self.config.task == GENERATE

    @property
    def trains_policy(self) -> bool:
        return not (self.config.mode.trains_reward_model or self.generates)

    @property
    def source(self) -> str | None:
        """The name of the stage whose model it starts from."""
        return self.start and self.start.partition("/")[0]

    def under(self, root: Path) -> Config:
        """The config with the paths of the earlier stages' models."""
        config = deepcopy(self.config)
        if self.start:
            config.model.path, config.model.revision = str(root / self.start), None
        if self.reward:
            config.reward.path = config.reward.terms["model"].path = str(root / self.reward)
        if self.rows:
            config.data.path = config.data.sources["local"].path = str(root / self.rows)
        return config


def stages_of(raw: DictConfig, command: Command) -> list[Stage]:
    """The checked stages of a config that sets `stages`."""
    command = _reproducing_command(raw, command)
    shared = [item for item in command.overrides if not is_within(key_of(item), "stage")]
    whole = resolved(replace(command, overrides=tuple(shared)).compose(), shared)
    names = _checked_names(whole)
    from_preset = _overrides_by_stage(command, leaves("stage", whole.stage))
    if "stages" in whole.overridden:  # the command may pick some of an experiment's stages
        from_preset = {name: items for name, items in from_preset.items() if name in names}
    given = _overrides_by_stage(command, _parsed_values([item for item in command.overrides if item not in shared]))
    for name in (*from_preset, *given):
        if name not in names:
            raise UserError(f"There is no stage {name}. {nearest(name, names)}The stages are {', '.join(names)}.")
    for item in shared:
        if not any(surviving([item], given.get(name, [])) for name in names):
            log.warning(f"{key_of(item)} has no effect, because every stage overrides it.")

    stages: list[Stage] = []
    own_keys = []
    for name in names:
        # From weakest to strongest: an experiment's settings for the stage, the shared overrides, the stage's own.
        mode, own = mode_of_stage(name), given.get(name, [])
        own = [*surviving(from_preset.get(name, []), [*shared, *own]), *own]
        chosen = [f"task={mode}"] if mode == GENERATE else [f"mode={mode}", f"mode.name={mode}"]
        overrides = (*surviving(shared, own), *own, *chosen)
        try:
            stage = Stage(name, resolved(replace(command, overrides=overrides).compose(), overrides))
        except UserError as error:
            raise UserError(f"Stage {name}: {error}") from None
        own_keys.append([key_of(item) for item in own])
        _link_policy(stages, stage, own_keys[-1])
        _link_reward_model(stages, stage)
        _link_rows(stages, stage, own_keys[-1])
        stages.append(stage)
    reset_unused_keys([stage.config for stage in stages], own_keys)
    _finalize_all(stages)
    return stages


def without_stages(config: Config) -> Config:
    """The config of a plain run. Stage settings are refused, unless `stages=null` has disabled an experiment's."""
    if config.stage and (
        "stages" not in config.overridden or any(is_within(key, "stage") for key in config.overridden)
    ):
        key, _ = next(leaves("stage", config.stage), ("stage", None))
        raise UserError(f"{key} has no effect without stages. Leave it out, or name them, as in 'stages=[sft,dpo]'.")
    return replace(config, stage={})


def _reproducing_command(raw: DictConfig, command: Command) -> Command:
    """A command that composes exactly this tree, which a Python caller may have composed or edited itself."""
    tree, composed = _tree(raw), _tree(command.compose())
    if "stages" not in composed:  # the command belongs to the caller's own Hydra application
        command = Command.of([])
    if composed == tree:
        return command
    mode = [f"mode={raw.mode.name}"] if "mode" not in map(key_of, command.overrides) else []
    composed = _tree(replace(command, overrides=(*command.overrides, *mode)).compose())
    return replace(command, overrides=(*command.overrides, *overrides_between(composed, tree)))


def _tree(raw: DictConfig) -> dict[str, Any]:
    tree: Any = OmegaConf.to_container(raw, resolve=False)
    return tree


def _checked_names(whole: Config) -> list[str]:
    """The stages' names, after checking that the shared settings are compatible with stages."""
    names = whole.stages or []
    if not names:
        raise UserError("stages is empty. Name the modes, as in 'stages=[sft,dpo]', or leave it out.")
    for at, name in enumerate(names):
        mode = mode_of_stage(name)
        if name.lower() in map(str.lower, names[:at]):
            raise UserError(f"Two stages are named {name}, and each needs a folder. Name the second {mode}2.")
    if {"mode", "mode.name"} & whole.overridden:
        raise UserError(
            "mode has no effect with stages, whose names are their modes. Leave it out, or set stages=null."
        )
    if whole.continue_from:
        raise UserError(
            "continue_from does not go with stages. To add a stage, repeat the command with a longer list. "
            "To train one longer, leave out stages and any experiment or recipe that sets them, and name its folder, "
            f"as in continue_from=RUN/{names[-1]}."
        )
    if whole.task != "train" and GENERATE in map(mode_of_stage, names) and whole.task in ("plan", "inspect"):
        raise UserError(
            f"task={whole.task} needs every stage's data, which a generate stage has yet to write. "
            "Set stages=null and the mode, for one stage at a time."
        )
    if whole.task in ("eval", "chat", "generate", "score"):
        raise UserError(
            f"task={whole.task} takes one model, and no stages. Leave them out, or set stages=null, and name a "
            f"stage's model, as in model.path={Path(whole.run_dir or 'RUN', names[-1], 'model')}."
        )
    return names


def _parsed_values(overrides: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for item in OverridesParser.create().parse_overrides(list(overrides)):
        if item.is_delete():
            raise UserError(f"{item.input_line}: a stage's setting cannot be removed. Give it another value.")
        yield from leaves(item.key_or_group, item.value())


def _overrides_by_stage(command: Command, values: Iterator[tuple[str, Any]]) -> dict[str, list[str]]:
    """The values under `stage`, as overrides for each stage's own command."""
    found: dict[str, list[str]] = {}
    for key, value in values:
        name, setting = split_stage(key)
        if name is None:
            raise UserError(f"{key} names no setting. Write one as in +stage.dpo.train.lr=1e-6.")
        if setting in ("mode", "mode.name"):
            raise UserError(f"{key} cannot be set, as a stage's name gives its mode. Change the name in stages.")
        if any(is_within(setting, other) for other in _WHOLE_RUN_KEYS):
            raise UserError(f"{key} cannot be set for one stage. Leave it out.")
        if setting in GROUPS or setting not in command.loader.list_groups(""):
            find_key(key)
            override = as_override(setting, value)
        else:  # a user's config group
            override = f"{'' if setting in map(key_of, command.overrides) else '+'}{setting}={value}"
        found.setdefault(name, []).append(override)
    return found


def _link_policy(earlier: Sequence[Stage], stage: Stage, own_keys: Sequence[str]) -> None:
    """Make a stage start from the last policy that was trained before it."""
    previous = next((other for other in reversed(earlier) if other.trains_policy), None)
    model_keys = [key for key in own_keys if key in _STARTING_MODEL_KEYS]
    if previous is None or (model_keys and not stage.trains_policy):
        return
    if model_keys:
        raise UserError(
            f"stage.{stage.name}.{model_keys[0]} cannot be set, because {stage.name} starts from the model of "
            f"{previous.name}. Leave it out."
        )
    before, model = previous.config.model, stage.config.model
    model.path, model.revision = before.path, before.revision
    stage.start = f"{previous.name}/{_result_folder(previous.config)}"
    if "none" in (before.quantization, model.quantization) or stage.config.mode.trains_reward_model:
        return
    # Quantizing the merged model would round most of what was learned away, so the same adapters keep training.
    if (before.quantization, before.lora) != (model.quantization, model.lora):
        raise UserError(
            f"Quantizing the model of {previous.name} again for {stage.name} would lose most of what it has learned. "
            "Give both the same model.lora and model.quantization, so that its adapters keep training."
        )
    stage.start = f"{previous.name}/best/adapter" if previous.config.train.keeps_best else f"{previous.name}/adapter"


def _link_reward_model(earlier: Sequence[Stage], stage: Stage) -> None:
    """Add the last reward model that was trained before an online stage to its rewards."""
    previous = next((other for other in reversed(earlier) if other.config.mode.trains_reward_model), None)
    mode = stage.config.mode
    if previous is None or not (stage.generates or (mode.is_online and mode.on_policy == 1)):
        return
    reward = stage.config.reward
    term = reward.terms.setdefault("model", Term())
    if term.path or reward.path:
        raise UserError(
            f"The stage {previous.name} is the reward model of {stage.name}, so reward.path cannot name another. "
            f"Leave it out, or add that model as +stage.{stage.name}.reward.terms.other.path=..."
        )
    term.path = reward.path = previous.config.model.path
    stage.reward = f"{previous.name}/{_result_folder(previous.config)}"


def _link_rows(earlier: Sequence[Stage], stage: Stage, own_keys: Sequence[str]) -> None:
    """Make a stage read what the stage before it generates, unless it has data of its own.

    The shared keys that describe a file are then those of the prompts. Only the stage's own apply to the new rows.
    """
    if not earlier or not earlier[-1].generates or {"data", "data.path"} & set(own_keys):
        return
    data, blank, stage.rows = stage.config.data, Data(), f"{earlier[-1].name}/{GENERATIONS}"
    for name in ("eval_path", "columns", "votes", "max_examples"):
        if not any(is_within(key, f"data.{name}") for key in own_keys):
            setattr(data, name, getattr(blank, name))
    is_chat = any(source.chat for source in data.sources.values())
    data.path, data.sources = stage.rows, {"local": Source(stage.rows, data.eval_path, chat=is_chat)}


def _result_folder(config: Config) -> str:
    return "best" if config.train.keeps_best else "model"


def _finalize_all(stages: Sequence[Stage]) -> None:
    """Finalize each config. One error lists all problems, and names the stages of those that only some have."""
    problems: dict[str, list[str]] = {}
    for stage in stages:
        try:
            stage.config = finalize(replace(stage.config, stages=None, stage={}))
        except UserError as error:
            for problem in str(error).split("\n"):
                problems.setdefault(problem, []).append(stage.name)
    lines = [
        problem if len(names) == len(stages) else f"Stage {' and '.join(names)}: {problem}"
        for problem, names in problems.items()
    ]
    if lines:
        raise UserError("\n".join(lines))
