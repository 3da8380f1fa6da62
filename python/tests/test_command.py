"""The `poptile` command that the wheel installs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import _poptile_command

MODEL = Path(__file__).parents[2] / "examples/models/mlp.pt2"
PROGRAM = """
import sys, _poptile_command
status = _poptile_command.main()
assert "torch" not in sys.modules
sys.exit(status)
"""


def command(*arguments):
    folder = Path(_poptile_command.__file__).parents[1]
    return subprocess.run(
        [sys.executable, "-c", PROGRAM, *arguments],
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )


def test_it_runs_a_model_without_importing_torch():
    result = command("run", MODEL, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["cycles"]["total"] > 0


def test_it_passes_on_the_exit_status():
    assert command("run").returncode == 2
    assert command("run", "absent.pt2").returncode == 1
