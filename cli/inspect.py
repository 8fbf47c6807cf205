"""`kvferry inspect`."""

from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

import typer

from kvferry.cli.arguments import OneArgumentCommand
from kvferry.cli.output import JsonOption, print_json, print_table


def register(app: typer.Typer) -> None:
    app.command(cls=OneArgumentCommand)(inspect)


def inspect(
    text: Annotated[str, typer.Argument(metavar="TIER_URL")], as_json: JsonOption = False
) -> None:
    """Show a tier's models, tokens, bytes and ages."""
    from kvferry.cli.contents import attached, list_holdings
    from kvferry.tiers.settings import format_size
    from kvferry.tiers.url import TierUrl

    url = TierUrl.parse(text)
    with attached(url) as tier:
        holdings, usage = list_holdings(tier), tier.usage()
    used, capacity = sum(h.bytes for h in holdings), usage.capacity_bytes if usage else None
    if as_json:
        models = list(map(asdict, holdings))
        print_json({"tier": str(url), "bytes": used, "capacity_bytes": capacity, "models": models})
        return
    print_table(
        ["Model", "Namespace", "Chunks", "Tokens", "Size", "Newest", "Oldest"],
        [
            (
                "(damaged headers)" if h.model is None else h.model,
                *(h.namespace, f"{h.chunks:,}", f"{h.tokens:,}", format_size(h.bytes)),
                *(timedelta(seconds=h.newest_s), timedelta(seconds=h.oldest_s)),
            )
            for h in holdings
        ],
    )
    print(f"{url} holds {format_size(used)}{f' of {format_size(capacity)}' if capacity else ''}.")
