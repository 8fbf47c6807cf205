"""Assembles the commands, and turns any failure into one line."""

import typer

from kvferry.cli import bench, check, clear, doctor, inspect, sim


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Operates and measures kvferry, a KV cache offloader for vLLM.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in (bench, check, clear, doctor, inspect, sim):
        command.register(app)
    return app


def main() -> None:
    try:
        build_app()(prog_name="kvferry")
    except Exception as error:
        raise SystemExit(f"kvferry: {str(error) or type(error).__name__}") from None
