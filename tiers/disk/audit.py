"""Compares a disk tier's catalog with its files, while engines may be changing both."""

import os
import sqlite3
from contextlib import closing

from kvferry.tiers.disk.catalog import is_damage, snapshot, verified_lengths
from kvferry.tiers.disk.files import Files


def find_problems(files: Files, timeout_s: float) -> list[str]:
    on_disk = {key: status.st_size for key, status in files.scan()}
    try:
        with files.locked(timeout_s):
            if not files.catalog.exists():
                return []
            copy = snapshot(files.catalog)
        with closing(copy):
            listed = verified_lengths(copy)
        if listed is None:
            return []
        suspects = {key for key, _ in listed.items() ^ on_disk.items()}
        # Most differences are chunks that came or went meanwhile. Only the lock can tell.
        with files.locked(timeout_s), closing(sqlite3.connect(files.catalog)) as db:
            wrong = sum(_differs(files, db, key) for key in suspects)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if isinstance(error, sqlite3.DatabaseError) and not is_damage(error):
            raise
        return [f"The catalog is corrupt: {error}."]
    return [f"The catalog and the files disagree about {wrong} chunk(s)."] if wrong else []


def _differs(files: Files, db: sqlite3.Connection, key: str) -> bool:
    rows = db.execute("SELECT length FROM chunks WHERE key = ?", [key]).fetchall()
    return rows != ([(files.length(key),)] if os.path.exists(files.path(key)) else [])
