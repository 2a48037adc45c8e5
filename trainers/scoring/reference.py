"""Reference scores: one for each sequence, computed before training and cached on disk.

A folder belongs to one set of weights, model config and precision. Each file in it holds a batch of
(key, score) entries and is never changed, so jobs and machines can share the folder.
"""

import json
import logging
import uuid
from array import array
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from data.errors import UserError
from data.examples import Example, Response
from data.images import images_in
from data.locks import exclusive
from data.storage import atomic_write, make_folder
from trainers.models.builder import QUESTIONS_SETTING
from trainers.runtime.weights import digest_weights
from trainers.scoring.executor import Executor, OnProgress

log = logging.getLogger("preftune")

FORMAT_VERSION = 1
_ENTRY = np.dtype([("key", "V16"), ("score", "<f4")])
_EXAMPLES_PER_FILE = 2048
# Config entries that cannot change a score.
_IRRELEVANT_KEYS = {"_name_or_path", "transformers_version", "use_cache", "dtype", "architectures"}
_IRRELEVANT_KEYS |= {"bos_token_id", "eos_token_id", QUESTIONS_SETTING}


def sequence_key(prompt: list[int], response: Response) -> bytes:
    response = response.flat()
    scored = b"" if response.mask is None or all(response.mask) else bytes(response.mask)
    ids = array("i", [len(prompt), len(response.ids), *prompt, *response.ids])
    images = images_in(prompt) + images_in(response.ids)
    return xxhash.xxh3_128_digest(ids.tobytes() + scored + (json.dumps(images).encode() if images else b""))


def model_fingerprint(model: PreTrainedModel, precision: torch.dtype, *, new_adapters: bool) -> str:
    """A hash of everything that determines a score, except the tokens. The model's path is not included."""
    config = {name: value for name, value in model.config.to_dict().items() if name not in _IRRELEVANT_KEYS}
    weights = model.state_dict()
    scales = [module.scaling for module in model.modules() if hasattr(module, "lora_B")]
    if new_adapters:
        # New adapters add nothing yet, so runs with any rank share their base model's scores.
        weights, scales = {name: weight for name, weight in weights.items() if "lora_" not in name}, []
    return digest_weights(weights.values(), [config, precision, scales])


@dataclass
class ReferenceScores:
    scores: dict[bytes, float] = field(default_factory=dict)
    scored: int = 0  # sequences computed for this run
    cached: int = 0  # sequences found on disk

    def __call__(self, examples: Sequence[Example]) -> Tensor:
        keys = (sequence_key(example.prompt, response) for example in examples for response in example.responses)
        return torch.tensor([self.scores[key] for key in keys], dtype=torch.float32)


def cache_folder(cache_dir: Path, fingerprint: str) -> Path:
    return cache_dir / f"reference-v{FORMAT_VERSION}" / fingerprint


def score_reference(
    executor: Executor,
    examples: Callable[[], Iterable[Example]],
    folder: Path,
    on_progress: OnProgress,
    *,
    stored_only: bool = False,
) -> ReferenceScores:
    """The scores of all sequences that `examples` yields: from `folder`, or else computed and stored there.

    Only rank 0 touches the files, and it locks the folder only if there is something to compute.
    """
    ranks, store = executor.ranks, _Store(folder, examples)
    if ranks.on_main(store.has_all):
        return ranks.on_main(store.found)
    if stored_only:
        raise UserError(
            f"Reference scores are missing from {folder}, and the weights that gave them are gone. "
            "Restore the folder, or train again in another run_dir."
        )
    ranks.on_main(lambda: make_folder(folder, "cache_dir"))
    # Parallel jobs of a sweep wait here for the first, and then find its scores.
    with exclusive(folder / "lock", "computing this reference's scores") if ranks.main else nullcontext():
        reference = ranks.on_main(store.found)
        remaining = iter(examples())
        while chunk := list(islice(remaining, _EXAMPLES_PER_FILE)):
            if scores := _score_missing(executor, chunk, reference.scores, on_progress):
                reference.scores |= scores
                reference.scored += len(scores)
                ranks.on_main(partial(_write, folder, scores))
    return reference


def is_intact(folder: Path) -> bool:
    """Whether a folder holds scores, and none of its files is damaged."""
    paths = list(folder.glob("*.scores"))
    return bool(paths) and all(_entries(path) is not None for path in paths)


def _score_missing(
    executor: Executor, examples: list[Example], known: Container[bytes], on_progress: OnProgress
) -> dict[bytes, float]:
    missing: dict[tuple[int, ...], dict[bytes, Response]] = {}  # grouped by prompt, so that each is computed once
    for example in examples:
        for response in example.responses:
            if (key := sequence_key(example.prompt, response)) not in known:
                missing.setdefault(tuple(example.prompt), {})[key] = response
    if not missing:
        on_progress(len(examples))
        return {}
    merged = [Example(list(prompt), list(group.values())) for prompt, group in missing.items()]
    scores = executor.score(merged, lambda amount: on_progress(amount * len(examples) / len(merged))).tolist()
    return dict(zip((key for group in missing.values() for key in group), scores, strict=True))


class _Store:
    """Reads a folder's files, each once, and keeps only the scores of the given examples."""

    def __init__(self, folder: Path, examples: Callable[[], Iterable[Example]]) -> None:
        self.folder, self.examples = folder, examples
        self._scores: dict[bytes, float] = {}
        self._read: set[Path] = set()

    @cached_property
    def _wanted(self) -> np.ndarray:
        """The examples' keys, sorted. They are not computed if the folder is empty."""
        keys = {sequence_key(example.prompt, response) for example in self.examples() for response in example.responses}
        return np.array(sorted(keys), _ENTRY["key"])

    def has_all(self) -> bool:
        return bool(self.found().scores) and len(self._scores) == len(self._wanted)

    def found(self) -> ReferenceScores:
        """The scores that have been stored so far."""
        for path in sorted(set(self.folder.glob("*.scores")) - self._read):
            if len(self._scores) == len(self._wanted):
                break
            self._read.add(path)
            if (entries := _entries(path)) is None:
                log.warning(f"{path} is damaged and is removed. Its scores are computed again.")
                path.unlink(missing_ok=True)
                continue
            nearest = self._wanted.take(self._wanted.searchsorted(entries["key"]), mode="clip")
            self._scores.update(entries[nearest == entries["key"]].tolist())
        return ReferenceScores(self._scores, cached=len(self._scores))


def _entries(path: Path) -> np.ndarray | None:
    """A file's entries, or None if it does not match the checksum in its name."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:  # another job has just removed it as damaged
        return None
    intact = path.name.endswith(f"-{xxhash.xxh3_64_hexdigest(content)}.scores")
    return np.frombuffer(content, _ENTRY) if intact else None


def _write(folder: Path, scores: dict[bytes, float]) -> None:
    entries = np.array(list(scores.items()), _ENTRY)
    content = entries[np.isfinite(entries["score"])].tobytes()
    with atomic_write(folder / f"{uuid.uuid4().hex}-{xxhash.xxh3_64_hexdigest(content)}.scores") as scratch:
        scratch.write_bytes(content)
