"""The command group. Commands import the library only when they run, so `--help` is instant."""

from __future__ import annotations

import atexit
import gc
import warnings
from typing import Any

import click

from sddenet import __version__

from .commands.evaluate import evaluate
from .commands.export import export
from .commands.gradcheck import gradcheck
from .commands.plot import plot
from .commands.problems import problems
from .commands.sensitivities import sensitivities
from .commands.solve import solve
from .commands.sweep import sweep
from .commands.train import train
from .encoding import spell_out_missing_characters

YOUNG_OBJECTS = 50_000  # between two searches for cycles, where imports alone would set off hundreds


def _speaks() -> bool:
    from sddenet.support.mpi import speaks

    return speaks()


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    if _speaks():
        click.echo(str(message), err=True)


class _Group(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        spell_out_missing_characters()
        gc.set_threshold(YOUNG_OBJECTS)
        atexit.register(gc.freeze)  # or Python would search every module for cycles as it ends
        return super().main(*arguments, **options)

    def invoke(self, context: click.Context) -> Any:
        """What the library refuses becomes a message without a traceback."""
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(context)
            except BrokenPipeError:
                raise
            except KeyboardInterrupt:
                if _speaks():
                    click.echo("Stopped.", err=True)
                raise SystemExit(130) from None
            except (ValueError, TypeError, ArithmeticError, OSError, MemoryError) as error:
                if not _speaks():
                    raise SystemExit(1) from None
                ours = isinstance(error, OSError) and not error.filename and error.strerror
                raise click.ClickException(ours or str(error)) from error


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="sddenet")
def main() -> None:
    """Neural policies for stochastic control problems with delay."""


for _command in train, solve, evaluate, sensitivities, plot, export, sweep, gradcheck, problems:
    main.add_command(_command)

if __name__ == "__main__":
    main()
