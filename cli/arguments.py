"""Refuses surplus arguments without repeating them, since they may hold a password."""

from typing import Any

from typer.core import TyperCommand


class OneArgumentCommand(TyperCommand):
    allow_extra_args = True

    def invoke(self, ctx: Any) -> Any:
        if ctx.args:
            raise ValueError(f"{self.name} takes one argument. Quote it if it holds spaces.")
        return super().invoke(ctx)
