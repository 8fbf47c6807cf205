"""A tier's URL, which is safe to print, and the tier that its scheme selects."""

import re
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Self, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

from kvferry.tiers.interface import Tier
from kvferry.tiers.settings import ConfigError, Settings, suggest

_Options = TypeVar("_Options", bound=Settings)

_COMPRESS = {"auto": None, "on": True, "true": True, "off": False, "false": False}


@dataclass(frozen=True)
class TierUrl:
    """`scheme://[username:password@]host:port/path?option=value`, with escapes decoded."""

    scheme: str
    host: str
    port: int | None
    path: str
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)
    query: dict[str, str] = field(repr=False)
    compress: bool | None = None
    """The one option that every tier has, and that none sees. None: where it costs no speed."""

    @classmethod
    def parse(cls, text: str) -> Self:
        # Whatever precedes the last "@" may be a password, however badly it is escaped.
        shown = re.sub(r"(?s)(^|(?<=://))(?!\w[\w+.-]*://).*@", "***@", text.strip(), count=1)
        shown = re.split(r"[?,&;=]", shown)[0]
        if re.search(r"(?i)pass(word)?=", text.partition("?")[0]):
            raise ConfigError(f"Tier {shown!r}: write a password as scheme://user:password@host.")
        try:
            parts = urlsplit(text.strip())
            port = parts.port
        except ValueError:
            raise ConfigError(
                f"Tier {shown!r} has a malformed host or port. "
                "In a password, percent-encode /, ?, # and brackets."
            ) from None
        if not parts.scheme or "://" not in text:
            raise ConfigError(
                f"Tier {shown!r} is not a URL. Write file:///directory or redis://host:port."
            )
        if "#" in text or (parts.netloc and "@" in parts.path + parts.query):
            raise ConfigError(f"Tier {shown!r}: percent-encode /, ?, # and @ inside a URL's parts.")
        pairs = parse_qsl(parts.query, keep_blank_values=True)
        query = {name: value.strip() for name, value in pairs}
        if len(query) < len(pairs):
            raise ConfigError(f"Tier {shown!r} has an option that is set twice. Remove one.")
        choices = [query.pop(name) for name in list(query) if name.strip().lower() == "compress"]
        if len(choices) > 1 or (choice := "".join(choices).lower() or "auto") not in _COMPRESS:
            raise ConfigError(f"Tier {shown!r}: set compress once, to auto, on or off.")
        return cls(
            scheme=parts.scheme,
            host=parts.hostname or "",
            port=port,
            path=unquote(parts.path),
            username=unquote(parts.username) if parts.username else None,
            password=unquote(parts.password) if parts.password else None,
            query=query,
            compress=_COMPRESS[choice],
        )

    def __str__(self) -> str:
        """Names the tier in logs and metrics: no credentials, no options."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}{f':{self.port}' if self.port else ''}{self.path}"

    def options(self, model: type[_Options]) -> _Options:
        """Returns the query's options, checked against a tier's own model."""
        return model.parse(self.query, f"Tier {self}")

    def tier_class(self) -> type[Tier]:
        """Finds the scheme among the `kvferry.tiers` entry points of installed packages."""
        schemes = entry_points(group="kvferry.tiers")
        if self.scheme not in schemes.names:
            hint = suggest(self.scheme, list(schemes.names))
            raise ConfigError(f"Tier {self}: unknown scheme {self.scheme!r}. {hint}")
        tier_class: type[Tier] = schemes[self.scheme].load()
        return tier_class

    def open(self) -> Tier:
        return self.tier_class()(self)
