"""Refusing the keys of sampling and rewards that a task without a reward does not read."""

from collections.abc import Collection

from conf.schema import Config
from data.errors import UserError
from pipeline.config.settings import settings


def refuse_unread(config: Config, read: Collection[str], where: str) -> None:
    """Raise if a `reward.*` key is set, or a `sampling.*` key other than those `read`. `where` ends the message."""
    given = (*settings(config.sampling, "sampling."), *settings(config.reward, "reward."))
    names = [name for name, value, item in given if value != item.default and item.name not in read]
    if names:
        raise UserError("\n".join(f"{name} has no effect {where}" for name in names))
