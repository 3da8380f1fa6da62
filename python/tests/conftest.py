import logging
import os

import poptile
import pytest
import torch
from model_files import Files
from poptile import _logging


@pytest.fixture(autouse=True)
def fresh_process_state(monkeypatch):
    """Each test starts with one seed, the default log levels, and none of PopTorch's variables."""
    for name in [name for name in os.environ if name.startswith("POPTORCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(_logging, "_already_logged", set())
    poptile.setLogLevel("WARN")
    poptile.setPopartLogLevel("WARN")
    torch.manual_seed(0)


@pytest.fixture
def warnings_logged(caplog):
    """A function that gives the warnings that Poptile has logged so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("poptile") and record.levelno == logging.WARNING
    ]


@pytest.fixture
def files(tmp_path, capfd):
    return Files(tmp_path, capfd)
