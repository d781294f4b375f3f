"""The `whynan` command. Each command's file imports what it needs only when it runs."""

from __future__ import annotations

import sys

import typer

from whynan.cli.audit import audit
from whynan.cli.check import check
from whynan.cli.fix import fix
from whynan.cli.replay import replay
from whynan.cli.run import SETTINGS, Interrupted, run
from whynan.errors import InputError

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False, no_args_is_help=True)
app.command(context_settings=SETTINGS)(run)
app.command()(replay)
app.command()(audit)
app.command()(fix)
app.command()(check)


@app.callback()
def _whynan() -> None:
    """Find where a NaN in PyTorch training was born and why, prove it, and repair it."""


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0].startswith(("--local_rank=", "--local-rank=")):
        arguments.append(arguments.pop(0))  # a launcher puts the script's argument first
    try:
        app(arguments, prog_name="whynan")
    except Interrupted:
        sys.excepthook = lambda *_: None  # its traceback has been printed
        raise KeyboardInterrupt from None
    except InputError as error:
        from whynan.render.words import printable

        sys.stderr.write(f"whynan: {printable(' '.join(str(error).splitlines()))}\n")
        sys.exit(2)
