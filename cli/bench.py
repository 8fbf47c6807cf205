"""`kvferry bench`."""

import typer

from kvferry.cli.bench_copy import copy


def register(app: typer.Typer) -> None:
    bench = typer.Typer(help="Measure offloading.", no_args_is_help=True)
    bench.command()(copy)
    app.add_typer(bench, name="bench")
