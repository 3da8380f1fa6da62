import io
import logging
import os
import subprocess
import sys

import poptile
import pytest
import torch
from poptile import _progress
from small_models import on_device


@pytest.mark.parametrize(
    ("name", "number", "lowest"),
    [
        ("TRACE", 0, 5),
        ("DEBUG", 1, logging.DEBUG),
        ("INFO", 2, logging.INFO),
        ("WARN", 3, logging.WARNING),
        ("ERR", 4, logging.ERROR),
        ("OFF", 6, logging.CRITICAL + 1),
    ],
)
def test_levels_by_name_and_number(name, number, lowest):
    for level in name, number:
        poptile.logger.setLevel(1)
        poptile.setLogLevel(level)
        assert poptile.logger.isEnabledFor(lowest) and not poptile.logger.isEnabledFor(lowest - 1)


def test_wrong_levels():
    for number in 5, 7, -1:
        with pytest.raises(ValueError, match="Invalid log level integer"):
            poptile.setLogLevel(number)
    valid = "Valid values are DEBUG, ERR, INFO, OFF, TRACE and WARN"
    with pytest.raises(ValueError, match=f"Unknown log level: wibble. {valid}"):
        poptile.setLogLevel("wibble")
    for level in 0, "wibble":
        with pytest.raises(ValueError, match="Level must be one of TRACE, DEBUG"):
            poptile._logging.setPopartLogLevel(level)


@pytest.mark.parametrize(
    ("set_level", "loggers"),
    [
        (poptile.setLogLevel, {"poptile"}),
        (poptile.setPopartLogLevel, {f"poptile.backend.{c}" for c in ("ir", "session", "device")}),
    ],
)
def test_the_levels_are_separate_and_debug_prints_each_stage(caplog, set_level, loggers):
    on_device(lambda x: x + 1)(torch.ones(2))
    assert not caplog.records
    set_level("DEBUG")
    model = on_device(lambda x: x + 1)
    model(torch.ones(2))
    assert {record.name for record in caplog.records} == loggers
    for stage in "aten", "functional", "ir", "optimized", "tiles":
        assert model.stage(stage).strip() in caplog.text


def test_a_program_that_sets_up_no_logging_gets_each_line_once():
    program = (
        "import logging, poptile\n"
        "poptile.logger.info('one'); poptile.logger.debug('hidden')\n"
        "logging.basicConfig(format='mine: %(message)s'); poptile.logger.info('two')\n"
    )
    environment = {**os.environ, "POPTORCH_LOG_LEVEL": "INFO"}
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert result.stderr.splitlines()[-2:] == ["[poptile] INFO: one", "mine: two"]


@pytest.mark.parametrize(
    ("is_terminal", "is_wanted", "delay", "is_drawn"),
    [
        (True, True, 0, True),
        (False, True, 0, False),
        (True, False, 0, False),
        (True, True, 60, False),
    ],
)
def test_the_progress_bar(monkeypatch, is_terminal, is_wanted, delay, is_drawn):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", Stream())
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", delay)
    options = poptile.Options().modelName("net").showCompilationProgressBar(is_wanted)
    on_device(lambda x: x + 1, options).compile(torch.ones(2))
    assert ("Compiling net" in sys.stderr.getvalue()) == is_drawn
