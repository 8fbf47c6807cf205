"""Compares a disk tier's catalog with its files, while engines may be changing both."""

import os
import sqlite3
from contextlib import closing

from kvferry.tiers.disk.catalog import check_keys, is_current, is_damage
from kvferry.tiers.disk.files import Files


def find_problems(files: Files, timeout_s: float) -> list[str]:
    """A catalog that is missing, or from an earlier boot, is none: its next user rebuilds it."""
    try:
        wrong = _count_differences(files, timeout_s)
    except Exception as error:
        if not is_damage(error):
            raise
        return [f"The catalog is corrupt: {error}."]
    return [f"The catalog and the files disagree about {wrong} chunk(s)."] if wrong else []


def _count_differences(files: Files, timeout_s: float) -> int:
    on_disk = {key: status.st_size for key, status in files.scan()}
    # In memory, a slow check holds up no writer.
    with closing(sqlite3.connect(":memory:")) as copy:
        with files.locked(timeout_s):
            if not files.catalog.exists():
                return 0
            with closing(sqlite3.connect(files.catalog)) as db:
                if not is_current(db):  # This raises where a backup would retry for ever.
                    return 0
                db.backup(copy)
        suspects = {key for key, _ in _verified_lengths(copy).items() ^ on_disk.items()}
    # Most differences are chunks that came or went meanwhile. Only the lock can tell.
    with files.locked(timeout_s):
        if not files.catalog.exists():
            return 0
        with closing(sqlite3.connect(files.catalog)) as db:
            return sum(_differs(files, db, key) for key in suspects)


def _verified_lengths(db: sqlite3.Connection) -> dict[str, int]:
    if db.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
        raise sqlite3.DatabaseError("it fails SQLite's integrity check")
    totals = db.execute("SELECT count(*), coalesce(sum(length), 0) FROM chunks").fetchall()
    if db.execute("SELECT num_chunks, num_bytes FROM summary").fetchall() != totals:
        raise sqlite3.DatabaseError("its totals are wrong")
    check_keys(lengths := dict(db.execute("SELECT key, length FROM chunks")))
    return lengths


def _differs(files: Files, db: sqlite3.Connection, key: str) -> bool:
    rows = db.execute("SELECT length FROM chunks WHERE key = ?", [key]).fetchall()
    return rows != ([(files.length(key),)] if os.path.exists(files.path(key)) else [])
