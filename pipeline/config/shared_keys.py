"""Which stages read a key that is set for all of them."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import fields
from operator import attrgetter

from conf.schema import Config, Mode, Reward, Sampling
from data.errors import UserError
from pipeline.config.checks import is_read
from pipeline.config.overrides import KEYS_OF_LOCAL, is_within

Reads = Callable[[Config], bool]
_OF_SHOWN_REPLIES = ("max_new_tokens", "batch_tokens")  # every mode draws those


def drop_unread(configs: Sequence[Config], own_keys: Sequence[Sequence[str]]) -> None:
    """Give a shared key its default in each stage that does not read it.

    One that no stage reads stays in one of them, whose checks then refuse it. So does a stage's own key.
    """
    for key, reads in _readers(configs).items():
        default, (section, _, name) = attrgetter(key)(Config()), key.rpartition(".")
        sharing = [config for config, own in zip(configs, own_keys, strict=True) if not _is_own(key, own)]
        idle = [config for config in sharing if attrgetter(key)(config) != default and not reads(config)]
        if idle and not any(map(reads, configs)):
            idle = sorted(idle, key=lambda config: config.mode.loss_input != "targets")[:-1]  # SFT's message is vague
        for config in idle:
            setattr(attrgetter(section)(config) if section else config, name, deepcopy(default))
        if key == "mode.loss":
            _require_one_kind(sharing)


def _is_own(key: str, own_keys: Sequence[str]) -> bool:
    return any(is_within(own, key) or (own, key) == ("reward", "reward.terms") for own in own_keys)


def _readers(configs: Sequence[Config]) -> dict[str, Reads]:
    """For each key that only some stages read, the test of a stage. The loss is first, as other keys depend on it."""

    def by_rule(name: str) -> Reads:
        (item,) = (item for item in fields(Mode) if item.name == name)
        return lambda config: is_read(item, config.mode)

    def follows_metric(config: Config) -> bool:
        """Another mode than the last stage's may lack its metric."""
        return config.train.keeps_best and (config.mode.name == configs[-1].mode.name or _logs_its_metric(config))

    of_samples = [f"sampling.{item.name}" for item in fields(Sampling) if item.name not in _OF_SHOWN_REPLIES]
    of_samples += [f"reward.{item.name}" for item in fields(Reward)]
    readers: dict[str, Reads] = {"mode.loss": _has_loss}
    readers |= {f"mode.{item.name}": by_rule(item.name) for item in fields(Mode) if "modes" in item.metadata}
    readers |= dict.fromkeys(of_samples, lambda config: config.mode.is_online)
    readers |= {f"data.{name}": lambda c: "local" in c.data.sources for name in KEYS_OF_LOCAL}
    readers |= dict.fromkeys(("model.lora.alpha", "model.lora.targets"), lambda config: config.model.lora.rank > 0)
    return readers | {
        "metric": lambda config: config is configs[-1] or follows_metric(config),
        "metric_best": lambda config: config is configs[-1] or follows_metric(config),
        "mode.options": lambda config: config.mode.has_own_loss or bool(config.mode.algorithm),
        "sampling.ahead": lambda config: config.mode.samples_each_step,
        "train.eval_every": lambda config: not config.mode.has_rounds,
        "model.reference": _has_reference,
        "model.reference_revision": _has_reference,
        "model.save_merged": lambda config: config.model.lora.rank > 0,
    }


def _logs_its_metric(config: Config) -> bool:
    """Whether the metric is one that every run of this mode has."""
    mode, name = config.mode, config.metric or ""
    if "/rewards/" in name or "/logps/" in name:
        return mode.has_implicit_reward and not mode.is_online
    return config.mode.is_online and name in ("eval/reward", "eval/win_rate", "eval/kl")


def _has_loss(config: Config) -> bool:
    # Imported here, so that other mistakes in the config do not wait for torch.
    from trainers.losses.objectives import make_objective
    from trainers.losses.policy_gradient import LOSSES

    mode = config.mode
    if mode.loss is None:  # it is not the one that was asked for
        return False
    if mode.has_own_loss:
        return True
    if mode.samples_each_step:
        return mode.loss in LOSSES
    try:
        make_objective(mode)
    except UserError:
        return False
    return True


def _has_reference(config: Config) -> bool:
    from trainers.losses.objectives import make_objective

    return config.mode.is_online or make_objective(config.mode).uses_reference


def _require_one_kind(configs: Sequence[Config]) -> None:
    """Refuse a user's loss that is shared by stages which would call it with different things."""
    kinds = {config.mode.loss_input: config.mode.trains_as for config in configs if config.mode.has_own_loss}
    if len(kinds) > 1:
        raise UserError(
            f"Your own loss could be for {' or '.join(kinds.values())}. "
            "Give it to its stage, as +stage.NAME.mode.loss=..."
        )
