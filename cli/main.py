"""Assembles the commands, and turns any failure into one line."""

import pkgutil
from importlib import import_module
from pathlib import Path

import typer


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Operates and measures kvferry, a KV cache offloader for vLLM.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for found in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if register := getattr(import_module(f"{__package__}.{found.name}"), "register", None):
            register(app)
    return app


def main() -> None:
    try:
        build_app()(prog_name="kvferry")
    except Exception as error:
        raise SystemExit(f"kvferry: {error or type(error).__name__}") from None
