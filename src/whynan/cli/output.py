"""The `--json` and `--html` options as typer takes them, with all that a command needs to deliver its report."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from whynan.cli.reporting import EXIT_STATUS, HTML_HELP, JSON_HELP, Output, writable_file

__all__ = ["EXIT_STATUS", "HtmlOption", "JsonOption", "Output", "writable_file"]

JsonOption = Annotated[Path | None, typer.Option("--json", metavar="FILE", help=JSON_HELP)]
HtmlOption = Annotated[Path | None, typer.Option("--html", metavar="FILE", help=HTML_HELP)]
