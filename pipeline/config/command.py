"""A job's overrides, with the loader that can compose the config from them again."""

from collections.abc import Sequence
from dataclasses import dataclass

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from pipeline.config.hydra_errors import SWEEP_HINT, as_user_error


@dataclass(frozen=True)
class Command:
    overrides: tuple[str, ...]
    loader: ConfigLoader
    config_name: str = "config"

    @classmethod
    def of(cls, overrides: Sequence[str]) -> "Command":
        """A command on preftune's own presets. It does not need or change a running Hydra application."""
        return cls(tuple(overrides), ConfigLoaderImpl(create_config_search_path("pkg://conf")))

    @classmethod
    def running(cls) -> "Command":
        """The command of the job that Hydra has started, including any folder of the user's presets."""
        if not (HydraConfig.initialized() and GlobalHydra.instance().is_initialized()):
            return cls.of([])
        hydra = HydraConfig.get()
        overrides = OmegaConf.to_container(hydra.overrides.task, resolve=False)
        assert isinstance(overrides, list)
        return cls(tuple(overrides), GlobalHydra.instance().config_loader(), str(hydra.job.config_name))

    def compose(self, sweep: str = SWEEP_HINT) -> DictConfig:
        """Hydra's tree. `sweep` is the advice to give if an override holds several values."""
        try:
            raw = self.loader.load_configuration(self.config_name, list(self.overrides), RunMode.RUN, from_shell=False)
        except Exception as error:  # Hydra also lets its parsers' errors and its failed assertions through
            raise as_user_error(error, sweep) from None
        with open_dict(raw):
            del raw["hydra"]
        return raw
