"""Names on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id


def is_hub_id(name: str) -> bool:
    """Whether the name has the form of a model's or a dataset's id. A relative path may have it too."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def holds_model(folder: Path) -> bool:
    """Whether a folder has the config of a model or of an adapter."""
    return any((folder / name).exists() for name in ("config.json", "adapter_config.json"))
