"""Reads request traces: JSON lines in the format of Mooncake's FAST'25 traces."""

import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

BLOCK_TOKENS = 512
MAX_LINE_CHARS = 1 << 24
MAX_TOKENS = 1 << 30


class TraceError(ValueError):
    pass


class Record(BaseModel, frozen=True):
    """One request. Each id names a block of its input together with everything before it."""

    timestamp: Annotated[float, Field(ge=0, le=1e19, allow_inf_nan=False)]
    """Milliseconds."""
    input_length: Annotated[int, Field(ge=0, le=MAX_TOKENS)]
    output_length: Annotated[int, Field(ge=0, le=MAX_TOKENS)]
    hash_ids: list[int]
    block_tokens: Annotated[int, Field(gt=0, le=MAX_TOKENS)] = BLOCK_TOKENS


def read_trace(path: Path | str) -> Iterator[Record]:
    """Yields the requests in the file's order. A name that ends in .gz means gzip."""
    opener = gzip.open if Path(path).suffix.lower() == ".gz" else open
    numbers = count(1)
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            for line in iter(partial(file.readline, MAX_LINE_CHARS + 1), ""):
                where = f"{path}, line {next(numbers)}"
                if len(line) > MAX_LINE_CHARS:
                    raise TraceError(f"{where}: longer than {MAX_LINE_CHARS:,} characters.")
                if line.strip():
                    yield _parse(line, where)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def _parse(line: str, where: str) -> Record:
    try:
        record = Record.model_validate_json(line)
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"]:
            raise TraceError(f"{where}: {first['loc'][0]}: {first['msg']}.") from None
        raise TraceError(
            f"{where}: not a JSON object. A trace is UTF-8 text with one object on each line, "
            "and a gzipped one has a name that ends in .gz."
        ) from None
    num_ids, block_tokens = len(record.hash_ids), record.block_tokens
    if not 0 <= num_ids - record.input_length // block_tokens <= 1:
        raise TraceError(
            f"{where}: {num_ids} hash_ids do not fit an input_length of {record.input_length} in "
            f'blocks of {block_tokens} tokens. For another size, add "block_tokens" to each line.'
        )
    if len(set(record.hash_ids)) < num_ids:
        raise TraceError(f"{where}: hash_ids repeats an id, but an id must name a whole prefix.")
    return record
