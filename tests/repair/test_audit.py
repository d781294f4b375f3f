import json

import pytest
import torch
from torch import nn

import whynan
from tests.repair import models
from tests.repair.checks import gradients, solved


def test_an_overflow_is_located_and_a_verified_plan_is_offered():
    report = whynan.audit(*models.tagger())
    (finding,) = report.errors
    assert (finding.cause, finding.module, finding.op, finding.dtype) == (
        "overflow",
        "blocks.0.down",
        "matmul",
        "float16",
    )
    assert "self.down(" in finding.source.code
    assert finding.fixes[0].verified
    assert report.measurements["half_first_departure"] == "blocks.0.down"
    assert json.loads(report.to_json())["measurements"]["half_relative_error"] == "inf"
    assert any("blocks.0.down" in line and line.endswith("overflows") for line in str(report).splitlines())


def test_ranges_are_the_float32_peaks():
    model, batches = models.tagger()
    peaks = []
    with model.blocks[1].up.register_forward_hook(lambda module, args, result: peaks.append(result.abs().max().item())):
        for batch in batches:
            model(batch)
    ranges = {layer.module: layer for layer in whynan.audit(model, batches, mode="autocast").ranges}
    assert ranges["blocks.1.up"].peak == pytest.approx(max(peaks), rel=2e-2)
    assert 0 < ranges["blocks.1.up"].smallest < 1


def test_a_clamp_that_hides_an_overflow_is_an_error_and_stock_loading_is_explained():
    report = whynan.audit(*models.mt5(), mode="half")
    assert "finite but wrong" in report.errors[0].summary
    assert "no NaN ever shows" in report.errors[0].summary
    assert "differs from .half(): it keeps wo in float32" in report.findings[-1].summary


def test_autocast_is_told_from_pure_half_precision():
    model, batches = models.healthy()
    with torch.no_grad():
        for block in model.blocks:
            block.down.bias.fill_(4e4)
            block.down.bias[::2] = 0
    (finding,) = whynan.audit(model, batches).errors
    assert (finding.module, finding.op) == ("blocks.1", "add")
    assert [tried.outcome for tried in finding.experiments] == ["cured", "fails", "cured"]


def test_the_loss_scales_are_those_that_work():
    model, batches = models.healthy()
    report = whynan.audit(model, batches[:1], mode="half")
    assert (report.status, report.findings) == ("healthy", [])
    lowest, highest = report.measurements["half_loss_scale_range"]
    expected = gradients(model, batches[0])

    def error(scale):
        model.half().zero_grad()
        (model(batches[0])["loss"] * scale).backward()
        found = torch.cat([weight.grad.flatten().float() for weight in model.parameters()]) / scale
        return (found - expected).norm() / expected.norm()

    assert error(lowest) < 0.05 < error(lowest / 8)
    assert error(highest) < 0.05
    assert not error(highest * 2).isfinite()


class Unit(nn.Module):
    def forward(self, x):
        return x / (x.norm(dim=-1, keepdim=True) + 1e-12)


def test_a_guard_that_rounds_to_zero_is_a_warning_until_it_matters():
    model, rows = nn.Sequential(nn.Linear(4, 4, bias=False), Unit()), torch.randn(3, 4)
    assert [(f.severity, f.cause) for f in whynan.audit(model, [rows]).findings] == [("warning", "eps_underflow")]
    (finding,) = whynan.audit(model, [rows * torch.tensor([[1], [0], [1]])]).errors
    assert (finding.cause, finding.module, finding.fixes[0].verified) == ("eps_underflow", "1", True)


class Masked(nn.Module):
    def forward(self, scores):
        return scores.masked_fill(torch.ones(4, 4).triu(1).bool(), -1e9).softmax(-1)


def test_a_mask_value_that_does_not_fit_is_named():
    (finding,) = whynan.audit(nn.Sequential(nn.Linear(4, 4), Masked()), [torch.randn(4, 4)]).errors
    assert (finding.cause, finding.module, finding.op) == ("overflow", "1", "masked_fill")
    assert "-1e+09 does not fit float16" in finding.summary
    assert finding.fixes[0].verified


def test_underflow_is_reported():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False), nn.LayerNorm(8, eps=1e-30))
    finding = whynan.audit(models.inflate(model, 2e-4, "0", "1"), [torch.randn(8, 8)]).errors[0]
    assert finding.module == "1"
    assert "underflow to zero" in finding.summary


def test_bfloat16_has_the_range():
    assert whynan.audit(*models.tagger(), dtype=torch.bfloat16).status == "healthy"


@pytest.mark.parametrize(("dtype", "beyond"), [(torch.float8_e4m3fn, True), (torch.float8_e5m2, False)])
def test_float8_gets_the_ranges_of_matrix_operands(dtype, beyond):
    report = whynan.audit(*models.tagger(), dtype=dtype)
    assert {layer.module for layer in report.ranges} == {
        "head",
        *(f"blocks.{i}.{n}" for i in "01" for n in ("up", "down")),
    }
    assert any(finding.cause == "overflow" for finding in report.findings) == beyond
    assert report.status == "healthy"


@pytest.mark.parametrize("build", [models.tagger, models.sharp_attention])
def test_a_model_under_its_plan_passes(build):
    model, batches, plan = solved(build)
    with plan.apply(model):
        assert whynan.audit(model, batches[:1]).status == "healthy"


def test_nan_in_float32_is_not_blamed_on_precision():
    (finding,) = whynan.audit(nn.Linear(2, 2), [torch.full((1, 2), torch.nan)]).errors
    assert "Precision is not the cause" in finding.summary
