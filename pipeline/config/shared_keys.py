"""Giving a key that is set for all stages only to the stages that read it."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

from conf.conditions import TRAINING
from conf.schema import Config
from data.errors import UserError
from pipeline.config.overrides import is_within
from pipeline.config.usage import CONDITIONS, is_set, is_used


def reset_unused_keys(configs: Sequence[Config], own_keys: Sequence[Sequence[str]]) -> None:
    """Reset each shared key to its default in the stages that do not read it. `own_keys` are each stage's own.

    A key that no stage reads stays in one stage, so that the checks refuse it. A stage's own keys stay as well.
    """
    tracks_metric = partial(_tracks_metric, last=configs[-1])
    # The first keys depend on the losses' code or on the other stages, so the schema has no condition for them.
    # The order matters: other conditions read the loss, the reference and the reward terms.
    readers: dict[str, Callable[[Config], bool]] = {"mode.loss": _has_loss, "model.reference": _uses_reference}
    readers |= {"metric": tracks_metric, "metric_best": tracks_metric}
    readers |= {key: partial(is_used, key) for key in ("reward.terms", *CONDITIONS)}

    def sharing(key: str) -> list[Config]:
        stages = zip(configs, own_keys, strict=True)
        return [config for config, own in stages if is_set(key, config) and not _is_among(key, own)]

    # A shared custom loss is a preference loss wherever some stage takes one.
    custom = [config for config in sharing("mode.loss") if config.mode.has_custom_loss]
    takers = [config for config in custom if config.mode.loss_input in ("pairs", "labels")] or custom
    _require_one_kind("loss", takers, "loss_input")
    for config in custom:
        config.mode.loss = config.mode.loss if any(config is taker for taker in takers) else None
    _require_one_kind("algorithm", sharing("mode.algorithm"), "traits.algorithm")
    for key, reads in readers.items():
        ignoring = [config for config in sharing(key) if not reads(config)]
        if ignoring and not any(map(reads, configs)):  # keep it outside SFT if possible, whose message is the vaguest
            ignoring = sorted(ignoring, key=lambda config: config.mode.loss_input != "targets")[:-1]
        section, _, name = key.rpartition(".")
        for config in ignoring:
            setattr(attrgetter(section)(config) if section else config, name, attrgetter(key)(Config()))


def _is_among(key: str, own_keys: Sequence[str]) -> bool:
    return any(is_within(own, key) or (own, key) == ("reward", "reward.terms") for own in own_keys)


def _require_one_kind(name: str, configs: Sequence[Config], trait: str) -> None:
    """Refuse a custom loss or algorithm that is shared by stages whose modes differ in the trait."""
    modes = {attrgetter(trait)(config.mode): config.mode.name for config in configs}
    if len(modes) > 1:
        raise UserError(
            f"The custom {name} could be for {' or '.join(modes.values())}. "
            f"Give it to one stage, as +stage.NAME.mode.{name}=..."
        )


def _tracks_metric(config: Config, last: Config) -> bool:
    """`metric` is meant for the last stage. An earlier stage picks its best model by it only if it logs that metric."""
    mode, name = config.mode, config.metric or ""
    if "/rewards/" in name or "/logps/" in name:
        always_logs = mode.has_implicit_reward and not mode.is_online
    else:
        always_logs = config.learns_from_reward and name in ("eval/reward", "eval/win_rate", "eval/kl")
    return config is last or (config.train.keeps_best and (mode.name == last.mode.name or always_logs))


def _has_loss(config: Config) -> bool:
    """Whether `mode.loss` names a loss of this stage's mode."""
    mode = config.mode
    if not TRAINING.holds(config):
        return False
    if mode.loss is None or mode.has_custom_loss:
        return mode.has_custom_loss and not mode.has_teacher
    # Imported here, so that other mistakes in the config do not wait for torch.
    from trainers.losses.distillation import DIVERGENCES
    from trainers.losses.objectives import make_objective
    from trainers.losses.policy_gradient import LOSSES

    if mode.samples_each_step:
        return mode.loss in (DIVERGENCES if mode.has_teacher else LOSSES)
    try:
        make_objective(mode)
    except UserError:
        return False
    return True


def _uses_reference(config: Config) -> bool:
    from trainers.losses.objectives import make_objective

    return bool(TRAINING.holds(config)) and (config.mode.is_online or make_objective(config.mode).uses_reference)
