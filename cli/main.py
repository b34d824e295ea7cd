"""The command group. Commands import the library only when they run, so `--help` is instant."""

from __future__ import annotations

import warnings
from typing import Any

import click

from .. import __version__
from .commands import evaluate, gradcheck, problems, train
from .plot import plot
from .sweep import sweep


class _Group(click.Group):
    def invoke(self, context: click.Context) -> Any:
        """What the library refuses becomes a message without a traceback."""
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *details, **more: click.echo(str(message), err=True)
            try:
                return super().invoke(context)
            except BrokenPipeError:
                raise
            except (ValueError, TypeError, ArithmeticError, OSError, MemoryError) as error:
                raise click.ClickException(str(error)) from error


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="sddenet")
def main() -> None:
    """Neural policies for stochastic control problems with delay."""


for _command in train, evaluate, plot, sweep, gradcheck, problems:
    main.add_command(_command)

if __name__ == "__main__":
    main()
