import copy

import pytest
import torch

import whynan
from tests.repair.architectures import ARCHITECTURES
from tests.repair.checks import assert_repairs, error, gradients

QUICK = {
    ("gemma2", "feed-forward"),
    ("qwen3", "scores"),
    ("mixtral", "feed-forward"),
    ("whisper", "stem"),
    ("modernbert", "attention"),
    ("vit", "patches"),
    ("unet", "one skip"),
}
CASES = [
    pytest.param(name, place, marks=() if (name, place) in QUICK else pytest.mark.slow)
    for name, architecture in ARCHITECTURES.items()
    for place in architecture.places
]


def generated(model, batch):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(batch["input_ids"][:1, :3], **options).logits)


@pytest.mark.parametrize(("name", "place"), CASES)
def test_an_overflow_is_repaired(name, place):
    model, batches, unseen = ARCHITECTURES[name].inflated(place)
    plan = whynan.fix(model, batches)
    assert_repairs(plan, model, unseen, within=2e-2)
    planned = copy.deepcopy(model)
    plan.apply(planned)
    assert error(gradients(planned, unseen), gradients(model, unseen)) < 1e-5
    if hasattr(model, "generate") and "input_ids" in unseen:
        assert error(generated(planned, unseen), generated(model, unseen)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_overflow_is_found(name):
    architecture = ARCHITECTURES[name]
    model, batches, _ = architecture.inflated(next(iter(architecture.places)))
    assert whynan.audit(model, batches[:1]).errors[0].cause == "overflow"
