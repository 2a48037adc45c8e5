"""`task=chat`: talking to a model."""

from conf.schema import Config
from trainers.runtime.ranks import Ranks


def chat(config: Config, ranks: Ranks) -> None:
    raise NotImplementedError
