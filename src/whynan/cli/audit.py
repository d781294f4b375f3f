"""`whynan audit`"""

from __future__ import annotations

from typing import Annotated

import typer

from whynan.cli import models
from whynan.cli.options import HtmlOption, JsonOption
from whynan.cli.reporting import Output

_DTYPES = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def audit(
    model: models.ModelArgument,
    dtype: Annotated[str, typer.Option("--dtype", metavar="DTYPE", help=f"{', '.join(_DTYPES)}.")] = "float16",
    text: models.TextOption = None,
    mode: models.ModeOption = None,
    trust_remote_code: models.TrustOption = False,
    json: JsonOption = None,
    html: HtmlOption = None,
) -> None:
    """Will this model survive this precision?"""
    from whynan import repair

    output, target, only = Output(json, html), models.parse_dtype(dtype, *_DTYPES), models.parse_mode(mode)
    loaded = models.load_model(model, text, trust_remote_code)
    with loaded.in_use() as say:
        report = repair.audit(loaded.model, loaded.batches, target, mode=only, progress=say)
    raise typer.Exit(models.deliver(report, output))
