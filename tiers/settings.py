"""Checks what operators type: sizes, named settings, and the options of a tier's URL."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, TypeAdapter, ValidationError

_BYTE_SIZE = TypeAdapter(ByteSize)
# ByteSize alone ignores trailing text, and would read "1,5GB" as one byte.
_SIZE_TEXT = re.compile(r"\s*(\d+\s*b?|\d*\.?\d+\s*[kmgtp](i?b|i)?)\s*", re.IGNORECASE)


class ConfigError(Exception):
    """Start-up cannot go on. The message names the setting and the fix, and holds no secret.

    It is no ValueError, or pydantic would add the whole config to it, passwords included.
    """


def parse_size(value: object) -> int:
    """Returns the bytes in a count, or in text such as `64GiB`, `64 gb` or `64Gi`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not _SIZE_TEXT.fullmatch(text := str(value)):
        raise ValueError('write a size such as "64GiB" or "500MB", or a whole number of bytes')
    if (
        len(text) > 64
        or (size := _BYTE_SIZE.validate_python(re.sub(r"i\s*$", "ib", text.lower()))) >= 1 << 63
    ):
        raise ValueError("write a size below 8 EiB")
    return int(size)


def format_size(num_bytes: int) -> str:
    return ByteSize(num_bytes).human_readable(separator=" ")


Size = Annotated[int, BeforeValidator(parse_size)]


class Settings(BaseModel):
    """A fixed set of named settings. Names ignore letter case and surrounding spaces."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    @classmethod
    def parse(cls, given: Mapping[str, Any], where: str) -> Self:
        """Raises one ConfigError, which starts with `where`, for the first bad setting."""
        values: dict[str, Any] = {}
        for spelling, value in given.items():
            name = spelling.strip().lower()
            if name not in cls.model_fields:
                hint = suggest(name, list(cls.model_fields))
                raise ConfigError(f"{where}: unknown setting {spelling!r}. {hint}")
            if name in values:
                raise ConfigError(f"{where}: {name!r} is set twice. Remove one.")
            values[name] = value
        try:
            return cls(**values)
        except OSError as error:  # From checking a path.
            raise ConfigError(f"{where}: a path is unusable: {error.strerror}.") from None
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            # A field with repr=False may hold a password.
            shown = f"={values.get(name)!r}" if cls.model_fields[name].repr else ""
            fix = problem["msg"].removeprefix("Value error, ")
            raise ConfigError(f"{where}: bad {name}{shown}: {fix}.") from None


def suggest(typed: str, known: list[str]) -> str:
    """Returns a sentence or two that lead from a mistyped name to the known ones."""
    nearest = difflib.get_close_matches(typed, known, n=1, cutoff=0.5)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(sorted(known)) or 'none'}."
