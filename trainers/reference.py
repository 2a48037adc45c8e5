"""Reference scores: computed before training, one for each sequence, and kept on disk.

A folder belongs to one set of weights, model config and precision. Each file in it holds a batch of
(key, score) entries and is never changed, so jobs and machines can share the folder.
"""

import json
import logging
import uuid
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import xxhash
from filelock import FileLock
from torch import Tensor

from data.examples import Example, Response
from data.storage import atomic_file, make_folder
from trainers.passes import Advance, Passes
from trainers.scorer import Scorer

log = logging.getLogger("preftune")

FORMAT_VERSION = 1
_ENTRY = np.dtype([("key", "V16"), ("score", "<f4")])
_EXAMPLES_PER_FILE = 2048
# Config entries that cannot change a score.
_INERT = {"_name_or_path", "transformers_version", "use_cache", "dtype", "architectures"}
_INERT |= {"bos_token_id", "eos_token_id"}


def sequence_key(prompt: list[int], response: Response) -> bytes:
    scored = b"" if response.mask is None or all(response.mask) else bytes(response.mask)
    ids = array("i", [len(prompt), len(response.ids), *prompt, *response.ids])
    return xxhash.xxh3_128_digest(ids.tobytes() + scored)


def model_fingerprint(scorer: Scorer) -> str:
    """Of all that decides a score, but for the tokens. The model's path is not part of it."""
    config = {name: value for name, value in scorer.model.config.to_dict().items() if name not in _INERT}
    digest = xxhash.xxh3_128(json.dumps([config, scorer.precision], sort_keys=True, default=str).encode())
    for weight in scorer.model.state_dict().values():
        digest.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


@dataclass
class Reference:
    scores: dict[bytes, float] = field(default_factory=dict)
    scored: int = 0  # sequences computed for this run
    cached: int = 0  # sequences found on disk

    def __call__(self, examples: Sequence[Example]) -> Tensor:
        keys = (sequence_key(example.prompt, response) for example in examples for response in example.responses)
        return torch.tensor([self.scores[key] for key in keys], dtype=torch.float32)


def score_reference(
    passes: Passes, batches: Iterable[Sequence[Example]], cache_dir: Path, advance: Advance
) -> Reference:
    """Score every sequence of the batches that is not on disk yet. Only rank 0 touches the files."""
    ranks, reference = passes.ranks, Reference()
    folder = cache_dir / f"reference-v{FORMAT_VERSION}" / model_fingerprint(passes.scorer)
    ranks.on_main(lambda: make_folder(folder, "cache_dir"))
    # Parallel jobs of a sweep wait here for the first, and then find its scores.
    lock: Callable[[Path], AbstractContextManager[object]] = FileLock if ranks.main else nullcontext
    with lock(folder / "lock"):
        stored = ranks.on_main(lambda: _read(folder))
        waiting: dict[tuple[int, ...], dict[bytes, Response]] = {}  # by prompt, which is computed once
        unreported = 0

        def flush() -> None:
            nonlocal unreported
            examples = [Example(list(prompt), list(group.values())) for prompt, group in waiting.items()]
            if examples:
                keys = [key for group in waiting.values() for key in group]
                weight = unreported / len(examples)
                scores = passes.score(examples, lambda done: advance(done * weight)).tolist()
                reference.scores.update(zip(keys, scores, strict=True))
                reference.scored += len(keys)
                ranks.on_main(lambda: _write(folder, keys, scores))
            waiting.clear()
            unreported = 0

        for batch in batches:
            for example in batch:
                for response in example.responses:
                    if (key := sequence_key(example.prompt, response)) in reference.scores:
                        continue
                    if key in stored:
                        reference.scores[key] = stored[key]
                        reference.cached += 1
                    else:
                        waiting.setdefault(tuple(example.prompt), {})[key] = response
            if waiting:
                unreported += 1
            else:
                advance(1)
            if len(waiting) >= _EXAMPLES_PER_FILE:
                flush()
        flush()
    return reference


def _read(folder: Path) -> dict[bytes, float]:
    scores: dict[bytes, float] = {}
    for path in sorted(folder.glob("*.scores")):
        content = path.read_bytes()
        if not path.name.endswith(f"-{xxhash.xxh3_64_hexdigest(content)}.scores"):
            log.warning(f"{path} is damaged and is removed. Its scores are computed again.")
            path.unlink()
            continue
        scores.update(np.frombuffer(content, _ENTRY).tolist())
    return scores


def _write(folder: Path, keys: list[bytes], scores: list[float]) -> None:
    entries = np.array(list(zip(keys, scores, strict=True)), _ENTRY)
    content = entries[np.isfinite(entries["score"])].tobytes()
    with atomic_file(folder / f"{uuid.uuid4().hex}-{xxhash.xxh3_64_hexdigest(content)}.scores") as scratch:
        scratch.write_bytes(content)
