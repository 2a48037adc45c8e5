"""Assigns a folder's files to splits."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from data.errors import UserError
from data.images import IMAGE_SUFFIXES
from data.reading.files import FORMATS, WORKBOOK, file_format

log = logging.getLogger("preftune")

_SPLIT_WORDS = {"train": "train", "test": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval"), "validation"
)
_EVAL_WORD = re.compile(rf"(?<![a-z])({'|'.join(word for word in _SPLIT_WORDS if word != 'train')})(?![a-z])")
_SHARD = r"([-_.]?\d+(-of-\d+(-[0-9a-f]+)?)?)?"
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "state.json", "dataset_dict.json"}


def is_lock_file(file: Path) -> bool:
    """Whether this is the file that Excel keeps beside an open workbook."""
    return file.name.startswith("~$")


def _contents(folder: Path) -> list[Path]:
    """All files under a folder, except hidden files, images and dataset metadata."""
    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file()
        and file.name not in _NOT_DATA
        and file.suffix.lower()[1:] not in ("", "md", *IMAGE_SUFFIXES)
        and not is_lock_file(file)
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]


def files_by_split(folder: Path, *named: str | None) -> dict[str, list[Path]]:
    """A folder's data files, by split.

    Files named for a split (test.csv, validation/0.parquet) form that split, and the others are for training. Workbooks
    count only if there are no other data files, because a workbook often lies beside its own export.
    """
    kinds = {file: kind for file in _contents(folder) if (kind := file_format(file))}
    kinds = {file: kind for file, kind in kinds.items() if kind != WORKBOOK} or kinds
    stems = {
        file: file.relative_to(folder).as_posix().lower().removesuffix(".gz").removesuffix(kind)
        for file, kind in kinds.items()
    }
    if not stems:
        raise UserError(f"{folder} holds no data files. Put files in it that end in {', '.join(FORMATS)}.")
    words = {name.lower(): name for name in named if name and name not in _SPLIT_WORDS.values()}
    words |= {word: split for word, split in _SPLIT_WORDS.items() if word not in words}
    exact = re.compile(rf"(?:^|/)({'|'.join(map(re.escape, words))}){_SHARD}(?:/|$)")
    present = set(stems.values())

    def split_of(stem: str) -> str:
        if found := exact.search(stem):
            return words[found[1]]
        # A word inside a longer name counts only if its training counterpart exists: hh_test needs hh_train.
        for word in _EVAL_WORD.finditer(stem):
            if f"{stem[: word.start()]}train{stem[word.end() :]}" in present:
                return words[word[1]]
        return "train"

    splits: dict[str, list[Path]] = {}
    for file, stem in stems.items():
        splits.setdefault(split_of(stem), []).append(file)
    return splits


def abbreviated_list(files: Collection[object], limit: int = 8) -> str:
    """The first few names and a count of the rest, for a message."""
    more = f" and {len(files) - limit:,} more" if len(files) > limit else ""
    return ", ".join(map(str, list(files)[:limit])) + more


def warn_of_unexpected_files(
    origin: str, folder: Path | None, train: Collection[Path], held_out: Collection[Path]
) -> None:
    """Log how the files were assigned, if a file is unused or is trained on although its name suggests evaluation."""
    used = {file.resolve() for file in (*train, *held_out)}
    unused = [file for file in _contents(folder) if file.resolve() not in used] if folder else []
    names = (str(file.relative_to(folder)) if folder else file.name for file in train)
    if unused or any(_EVAL_WORD.search(name.lower()) for name in names):
        sides = {"Trained on": train, "Held out": held_out, "Not used": unused}
        listing = " ".join(f"{side}: {abbreviated_list(files)}." for side, files in sides.items() if files)
        log.warning(f"{origin}: {listing} To choose otherwise, set the source's path and eval_path.")
