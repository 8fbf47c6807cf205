"""Opens the tiers that a command names, and sums up what they hold."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from kvferry.cli.output import with_progress
from kvferry.tiers.chunk import CorruptChunk, read_header
from kvferry.tiers.interface import Tier
from kvferry.tiers.settings import ConfigError
from kvferry.tiers.url import TierUrl


@dataclass
class Holding:
    """The chunks of one namespace that were stored under one model name."""

    model: str | None
    """None where headers are unreadable."""
    namespace: str
    chunks: int = 0
    tokens: int = 0
    bytes: int = 0
    newest_s: int = 1 << 62
    oldest_s: int = 0


@contextmanager
def named_failures(url: TierUrl) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        reason = str(error).rstrip(".") or type(error).__name__
        raise RuntimeError(f"Tier {url}: {reason}.") from None


@contextmanager
def attached(url: TierUrl) -> Iterator[Tier]:
    with named_failures(url), closing(url.tier_class().attach(url)) as tier:
        yield tier


def list_holdings(tier: Tier) -> list[Holding]:
    """Returns the holdings, largest first."""
    holdings: dict[tuple[str | None, str], Holding] = {}
    seen = set()
    for entry in with_progress(tier.scan(), "Listing"):
        if entry.key in seen:
            continue
        seen.add(entry.key)
        try:
            header = read_header(memoryview(entry.head))
        except CorruptChunk:
            header = {"model": None, "tokens": 0}
        group = (header["model"], entry.key.partition("-")[0])
        holding = holdings.setdefault(group, Holding(*group))
        holding.chunks += 1
        holding.tokens += header["tokens"]
        holding.bytes += entry.num_bytes
        holding.newest_s = min(holding.newest_s, int(entry.age_s))
        holding.oldest_s = max(holding.oldest_s, int(entry.age_s))
    return sorted(holdings.values(), key=lambda holding: -holding.bytes)
