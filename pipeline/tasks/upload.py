"""Uploading a model folder to a repository on the Hugging Face hub, in one commit."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from conf.schema import Hub
from data.errors import UserError, excerpt, first_line
from data.hub import is_hub_id
from pipeline.process.console import say

log = logging.getLogger("preftune")

CARD = "README.md"
_TIMEOUT_SECONDS = 30
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write"
# `from_pretrained` reads these files if they exist, so leftovers of an earlier model would shadow or alter the new one.
_MODEL_FILE = re.compile(
    r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|((adapter|generation|tokenizer|processor|preprocessor|video_preprocessor)_)?config\.json"
    r"|(tokenizer|vocab|special_tokens_map|added_tokens|chat_template)\.json"
    r"|tokenizer\.model|merges\.txt|vocab\.txt|chat_template\.jinja|additional_chat_templates/.*\.jinja"
)


def prepare_repository(hub: Hub) -> None:
    """Create the repository if it is new, and refuse whatever would stop the upload later."""
    repo = str(hub.id)
    if repo.count("/") != 1 or not is_hub_id(repo):
        raise UserError(
            f"hub.id={excerpt(repo)} is not a repository id. Write it as owner/name, in letters, digits and -_."
        )
    if constants.HF_HUB_OFFLINE:
        raise UserError("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids an upload. Unset it, or leave hub.id out.")
    with _hub_client(repo) as api:
        try:
            is_private = api.model_info(repo, timeout=_TIMEOUT_SECONDS).private
        except RepositoryNotFoundError:
            api.create_repo(repo, private=hub.private)
            return
        if hub.private and not is_private:
            raise UserError(
                f"{repo} exists and is public, so anyone could read the upload. "
                "Set hub.private=false to publish it there, or choose another hub.id."
            )
        api.auth_check(repo, write=True)
    if is_private and not hub.private:
        log.warning(f"{repo} exists and is private, and stays so. Its settings on the hub can make it public.")


def upload(repo: str, folder: Path, card: str | None) -> None:
    """Commit the folder's files, with `card` as the README, and remove what is left of an earlier model."""
    files: dict[str, Path | bytes] = {**_files(folder), **({CARD: card.encode()} if card else {})}
    say(f"Uploading {folder} to {repo}: {', '.join(files)}")
    with _hub_client(repo) as api:
        before = api.model_info(repo, timeout=_TIMEOUT_SECONDS)
        existing = sorted(file.rfilename for file in before.siblings or [])
        stale = [name for name in existing if name not in files and _MODEL_FILE.fullmatch(name)]
        changes: list[CommitOperation] = [CommitOperationDelete(name) for name in stale]
        changes += [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(repo, changes, commit_message="Upload a model trained with preftune")
    if replaced := [name for name in existing if name in files]:
        say(f"Replaced, and still in the repository's history: {', '.join(replaced)}")
    if stale:
        say(f"Removed as part of an earlier model, and still in the repository's history: {', '.join(stale)}")
    say(f"The model is at {api.endpoint}/{repo}, which is {'private' if before.private else 'public'}.")


@contextmanager
def _hub_client(repo: str) -> Iterator[HfApi]:
    """Yield a client, and turn its failures into messages that do not hold the token."""
    if not (token := get_token()):
        raise UserError(f"An upload needs a Hugging Face token, and none is set. {_LOG_IN}.")
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"The Hugging Face token holds characters that no token has. {_LOG_IN}.")
    try:
        yield HfApi(token=token)
    except UserError:
        raise
    except Exception as error:  # HTTP, Xet and the file system each have errors of their own
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        cause = first_line(Exception(str(getattr(error, "server_message", "") or error).replace(token, "***")))
        if status in (401, 403):
            problem = f"The hub refused to let this token write to {repo} ({cause}). {_LOG_IN} there"
            raise UserError(f"{problem}, and check the owner in hub.id.") from None
        raise UserError(
            f"The upload to {repo} at {constants.ENDPOINT} failed: {cause}. "
            "Check the network and HF_ENDPOINT, and repeat the command."
        ) from None


def _files(folder: Path) -> dict[str, Path]:
    """A model folder's files by their paths in it, without hidden ones and without an adapter/ inside it."""
    paths = {path.relative_to(folder): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {
        name.as_posix(): path
        for name, path in paths.items()
        if name.parts[0] != "adapter" and not any(part.startswith(".") for part in name.parts)
    }
