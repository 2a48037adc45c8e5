"""A resumable loader that shards a dataset over ranks."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset


def read_column(dataset: Dataset, name: str) -> pa.ChunkedArray:
    """One column as an Arrow array, read without touching the others."""
    if dataset._indices is None:  # no row selection, so skip two deep copies of the features
        return dataset.data.column(name)
    return dataset.select_columns(name).with_format("arrow")[:][name]


class HFDataLoader:
    """Batches of a dataset that has an `index` column.

    Each epoch shuffles the rows with `seed + epoch` and cuts them into global batches, of which rank r takes positions
    r, r + W, and so on. A `for` loop ends with the epoch; `next()` continues into the next epoch if
    `automatic_reshuffle` is set. `work_dir` and `fs_local_rank` are only stored: the loader writes no files.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        seed: int,
        dp_rank: int,
        dp_world_size: int,
        work_dir: str,
        automatic_reshuffle: bool = False,
        collator: Callable[[list[dict[str, Any]]], Any] | None = None,
        device: torch.device | None = None,
        drop_last: bool = True,
        fs_local_rank: int | None = None,
        *,
        shuffle: bool = True,
    ) -> None:
        if "index" not in dataset.column_names:
            raise ValueError("The dataset needs an 'index' column: dataset.add_column('index', range(len(dataset))).")
        if not 0 <= dp_rank < dp_world_size:
            raise ValueError(f"dp_rank={dp_rank} must be from 0 to dp_world_size - 1 = {dp_world_size - 1}.")
        if batch_size < dp_world_size:
            raise ValueError(
                f"batch_size={batch_size} is global, so it must be at least dp_world_size={dp_world_size}."
            )
        self.batch_size = batch_size - batch_size % dp_world_size
        if self.batch_size != batch_size:
            warnings.warn(
                f"batch_size={batch_size} does not divide over {dp_world_size} ranks; using {self.batch_size}.",
                stacklevel=2,
            )
        self.dataset, self.seed, self.shuffle, self.drop_last = dataset, seed, shuffle, drop_last
        self.dp_rank, self.dp_world_size = dp_rank, dp_world_size
        self.work_dir, self.fs_local_rank = work_dir, fs_local_rank
        self.automatic_reshuffle, self.device = automatic_reshuffle, device
        self.collator = collator or (lambda examples: {"examples": examples})
        self._indices = np.asarray(read_column(dataset, "index"))
        self._excluded: set[int] = set()
        self.reshuffle(0)

    @property
    def order(self) -> np.ndarray:
        """The dataset indices of this epoch's rows, in the order in which they are batched."""
        return self._order

    def __len__(self) -> int:
        whole, rest = divmod(len(self._order), self.batch_size)
        return whole + 1 if rest and not self.drop_last else whole

    def __iter__(self) -> Iterator[Any]:
        while self.batches_processed < len(self):
            yield self._take()

    def __next__(self) -> Any:
        if self.batches_processed >= len(self):
            self.reshuffle()
            if not self.automatic_reshuffle:
                raise StopIteration
            if not len(self):
                raise RuntimeError(f"{len(self._order)} rows are left, too few for a batch of {self.batch_size}.")
        return self._take()

    def reshuffle(self, epoch: int | None = None) -> None:
        """Go to the start of the next or the given epoch. Exclusions take effect here."""
        self._start_epoch(self.epoch + 1 if epoch is None else epoch, self._excluded)

    def exclude_index(self, index: int) -> None:
        """Leave the rows with this `index` out of later epochs."""
        self._excluded.add(int(index))

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "batches_processed": self.batches_processed,
            "excluded_indices": sorted(self._excluded),
            "epoch_excluded_indices": sorted(self._excluded_this_epoch),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._excluded = set(state_dict["excluded_indices"])
        self._start_epoch(state_dict["epoch"], set(state_dict.get("epoch_excluded_indices", self._excluded)))
        self.batches_processed = state_dict["batches_processed"]

    def get_mock_batch(self) -> Any:
        """This rank's first batch, without `prompt_id` and without advancing."""
        return self._collate(self._rows(0))

    def _start_epoch(self, epoch: int, excluded: set[int]) -> None:
        self.epoch: int = epoch
        self.batches_processed = 0
        self._excluded_this_epoch = set(excluded)
        self._order = np.flatnonzero(~np.isin(self._indices, list(excluded)))
        if self.shuffle:
            # RandomState's stream is frozen, so a resumed run keeps its order under a newer NumPy.
            np.random.RandomState((self.seed + epoch) % 2**32).shuffle(self._order)

    def _rows(self, batch: int) -> list[dict[str, Any]]:
        if not len(self._order):
            raise RuntimeError("No rows are left: the dataset is empty, or all of it is excluded.")
        return self.dataset.__getitems__(self._in_batch(batch).tolist())

    def _in_batch(self, batch: int) -> np.ndarray:
        """The dataset indices of this rank's rows. A partial batch is padded with rows from the start of the epoch."""
        start = batch * self.batch_size
        positions = np.arange(start + self.dp_rank, start + self.batch_size, self.dp_world_size)
        return self._order[positions % len(self._order)]

    def _take(self) -> Any:
        rows = self._rows(self.batches_processed)
        ids = [f"{self.epoch}_{row['index']}" for row in rows]
        batch = self._collate([row | {"prompt_id": id_} for row, id_ in zip(rows, ids, strict=True)])
        if isinstance(batch, dict):
            batch.setdefault("prompt_id", ids)
        self.batches_processed += 1
        return batch

    def _collate(self, rows: list[dict[str, Any]]) -> Any:
        batch = self.collator(rows)
        if self.device is None or not isinstance(batch, dict):
            return batch
        return {name: item.to(self.device) if torch.is_tensor(item) else item for name, item in batch.items()}


class GlobalLoader(HFDataLoader):
    """Yields the same global batches on every rank, for any number of epochs. A partial batch is not padded."""

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        seed: int,
        collator: Callable[[list[dict[str, Any]]], Any] | None = None,
        *,
        shuffle: bool,
        drop_last: bool = True,
    ) -> None:
        super().__init__(dataset, batch_size, seed, 0, 1, "", True, collator, drop_last=drop_last, shuffle=shuffle)

    @property
    def epochs(self) -> float:
        return self.epoch + self.batches_processed / len(self)

    def _in_batch(self, batch: int) -> np.ndarray:
        return self._order[batch * self.batch_size : (batch + 1) * self.batch_size]
