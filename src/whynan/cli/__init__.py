"""The `whynan` command. Each command's file imports what it needs only when it runs."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from typing import Any, NoReturn

import typer

from whynan.cli.audit import audit
from whynan.cli.check import check
from whynan.cli.demo import demo
from whynan.cli.fix import fix
from whynan.cli.replay import replay
from whynan.cli.run import SETTINGS, Interrupted, run
from whynan.errors import InputError

# typer has its own copy of click in some releases, and exports only this subclass of its usage error.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(demo)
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
    if arguments[:1] == ["check"]:
        _start_quickly()
    try:
        status = app(arguments or ["--help"], prog_name="whynan", standalone_mode=False)
    except Interrupted:
        sys.excepthook = lambda *_: None  # its traceback has been printed
        raise KeyboardInterrupt from None
    except InputError as error:
        _refuse(str(error))
    except _UsageError as error:
        _refuse(f"{error.format_message()} (see --help)")
    sys.exit(status if arguments else 2)


def _start_quickly() -> None:
    """Imports are most of a small check's time. Other commands run the user's code, whose process is left as it is."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a pool of threads that nothing here uses
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # or the last collection visits every module


def _refuse(reason: str) -> NoReturn:
    from whynan.render.words import printable

    sys.stderr.write(f"whynan: {printable(' '.join(reason.splitlines()))}\n")
    sys.exit(2)
