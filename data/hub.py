"""Model and dataset names on the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

_TIMEOUT_SECONDS = 30
_USUAL_FILES = (
    *("tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md"),
)


def is_hub_id(name: str) -> bool:
    """Whether the name has the form of a model or dataset id. A relative path may also have that form."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def is_model_folder(folder: Path) -> bool:
    """Whether a folder has the config of a model or of an adapter."""
    return any((folder / name).exists() for name in ("config.json", "adapter_config.json"))


def listed_files(model_id: str, commit: str) -> list[str]:
    """The top-level files of a Hub model: none if the Hub is unreachable, and the usual names if it gives no list."""
    from huggingface_hub import HfApi

    try:
        found = HfApi().model_info(model_id, revision=commit, timeout=_TIMEOUT_SECONDS).siblings or []
    except HfHubHTTPError:  # for example from a mirror that only serves files
        return list(_USUAL_FILES)
    except Exception:  # offline mode and each HTTP client have errors of their own
        return []
    return [file.rfilename for file in found if "/" not in file.rfilename]
