"""The `--json` and `--html` options as typer takes them."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from whynan.cli.reporting import HTML_HELP, JSON_HELP

JsonOption = Annotated[Path | None, typer.Option("--json", metavar="FILE", help=JSON_HELP)]
HtmlOption = Annotated[Path | None, typer.Option("--html", metavar="FILE", help=HTML_HELP)]
