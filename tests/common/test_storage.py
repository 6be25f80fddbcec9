"""What every storage must hold to, whenever its writer is frozen."""

import contextlib
import errno
import itertools
import os
import sys

import pytest

from volery.common import files
from volery.common.files import LocalStorage
from volery.common.locations import write_atomically
from volery.common.storage import ClaimLost, line_appender


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@contextlib.contextmanager
def frozen_at(line, meanwhile):
    """Calls `meanwhile` before the storage's line of this number is run."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            meanwhile()
        return trace if frame.f_code.co_filename == files.__file__ else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


CHANGES = {
    "replace": lambda root: (root / "a" / "file").write(b"stale"),
    "add": lambda root: (root / "b" / "c" / "file").write(b"stale"),
    "delete": lambda root: (root / "a").delete(),
    "take": lambda root: (root / "a" / "file").take(),
    "replace under two claims": lambda root: (root / "a" / "file").write(b"stale"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_writer_that_wakes_after_a_takeover_changes_nothing(change, tmp_path):
    refused = 0
    for line in itertools.count():
        root, left = LocalStorage(tmp_path / str(line)), {}
        stale = root.claim("claims", 1)
        stale = stale.claim("inner", 7) if "two" in change else stale
        (stale / "a" / "file").write(b"old", durable=False)

        def take_over(root=root, left=left):
            (root.claim("claims", 2) / "a" / "file").write(b"new", durable=False)
            left.update(contents(root.path))

        try:
            with frozen_at(line, take_over):
                CHANGES[change](stale)
        except ClaimLost:
            refused += 1
        if not left:  # it has fewer lines
            break
        assert contents(root.path) == left, f"frozen at line {line}"
    assert refused > 10


def test_a_claim_is_checked_by_a_call_that_nfs_does_not_answer_from_its_cache(tmp_path, monkeypatch):
    """To such a client the file is still there, and only the server knows better."""
    claimed = LocalStorage(tmp_path).claim("claims", 1)

    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, "utime", stale)
    with pytest.raises(ClaimLost):
        (claimed / "file").write(b"")
    assert not (tmp_path / "file").exists()


def test_a_late_claim_loses_and_a_new_folder_in_the_same_place_is_not_held(tmp_path):
    root = LocalStorage(tmp_path / "run")
    newer = root.claim("claims", 2)
    with pytest.raises(ClaimLost):
        root.claim("claims", 1)
    newer.check_claim()
    root.delete()
    root.claim("claims", 2)
    with pytest.raises(ClaimLost):
        newer.check_claim()


def test_create_take_and_append(tmp_path):
    file = LocalStorage(tmp_path) / "folder" / "file"
    assert (file.create(b"cut sho"), file.create(b"second")) == (True, False)
    with contextlib.closing(line_appender(file)) as lines:
        lines.append(b"whole\n")
    assert (file.take(), file.take(), (LocalStorage(tmp_path) / "folder").iterdir()) == (b"cut sho\nwhole\n", None, [])


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o444])
def test_a_rewritten_file_keeps_its_mode(mode, tmp_path):
    write_atomically(path := tmp_path / "file", b"old")
    path.chmod(mode)
    write_atomically(path, b"new", private=True)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)
