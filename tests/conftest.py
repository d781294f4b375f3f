import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _reproducible():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def told(caplog):
    """The findings that whynan has logged so far, as text."""
    caplog.set_level(logging.WARNING, "whynan")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "whynan"]
