import shutil

import pytest
from filelock import FileLock, Timeout

from data.locks import FolderLost, exclusive, hold_lock
from data.storage import atomic_write
from tests.data.waiting import held_until_announced


def test_a_free_lock_is_taken_in_silence_and_given_back(tmp_path, caplog):
    with exclusive(tmp_path / "lock", "counting"), pytest.raises(Timeout):
        FileLock(tmp_path / "lock").acquire(blocking=False)
    with FileLock(tmp_path / "lock", blocking=False):
        assert not caplog.text


def test_a_wait_says_what_it_is_for(tmp_path):
    with held_until_announced(tmp_path / "lock") as waits, exclusive(tmp_path / "lock", "counting"):
        assert waits == [f"Waiting for another process, which is counting and holds {tmp_path / 'lock'}."]


def test_a_write_that_was_under_way_when_its_folder_was_lost_touches_nothing(tmp_path):
    (folder := tmp_path / "run").mkdir()
    with pytest.raises(FolderLost), hold_lock(folder / ".lock"), atomic_write(folder / "model", folder / ".model.part"):
        shutil.rmtree(folder)
        folder.mkdir()
        for name in (".lock", "model", ".model.part"):
            (folder / name).write_text("theirs")
    assert [path.read_text() for path in folder.iterdir()] == ["theirs"] * 3
