"""The corpus calls a wrong result wrong, and makes a file again only when it must."""

import dataclasses
from functools import partial

import numpy
import pytest
from torch import nn

pytest.importorskip("corpus", reason="it is in the checkout, not in the wheel")

from corpus import compare
from corpus.architecture import Architecture, Port
from corpus.cache import Entry
from corpus.kinds import KINDS
from suites.case import INEXACT, Outcome, Verdict

pytestmark = pytest.mark.filterwarnings("ignore")


def network(width):
    head = nn.Linear(width, 40)
    nn.init.zeros_(head.weight)
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), head)


SMALL = Architecture(
    "small", partial(network, 16), (Port("x", ("batch", "length", 8)),), {"length": (4, 7, 5)}
)


def made(root, kind, architecture=SMALL):
    entry = Entry(root, architecture, next(each for each in KINDS if each.name == kind))
    entry.make()
    return entry


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("corpus")


@pytest.mark.parametrize(("kind", "factor"), [("trace", 1.001), ("onnx", 1.001), ("qdq", 1.05)])
def test_a_doctored_result_is_wrong(root, kind, factor):
    entry = made(root, kind)
    call = entry.calls()[0]
    assert compare.check(entry.path, call) == Verdict(Outcome.PASS)

    recorded = compare.Recorded.read(call)
    (right,) = recorded.outputs
    one_off, one_nan = right.copy(), right.copy()
    one_off.flat[3] += (factor - 1) * numpy.abs(right).max()
    one_nan.flat[3] = numpy.nan
    doctored = [right * factor, one_off, one_nan, right[None], right.astype(float)]
    for outputs in [*([each] for each in doctored), [], [right, right], recorded.unrelated]:
        assert compare.judge(outputs, recorded).outcome is Outcome.WRONG


def test_the_runtimes_own_spread_is_allowed_unless_it_hides_the_input():
    right = numpy.linspace(-1, 1, 50, dtype=numpy.float32)
    recorded = compare.Recorded([right], [-right], [[right + 0.01]])
    assert compare.judge([right - 0.015], recorded) == Verdict(Outcome.PASS)
    assert compare.judge([right - 0.025], recorded).outcome is Outcome.WRONG
    vague = recorded._replace(unrelated=[right + 0.03])
    assert INEXACT in compare.judge([right - 0.015], vague).allowances
    assert INEXACT in compare.judge([right], recorded._replace(unrelated=[right])).allowances


def test_open_sizes_are_run_at_other_sizes(root):
    shapes = [numpy.load(call / "inputs.npz")["x"].shape for call in made(root, "onnx").calls()]
    assert shapes == [(1, 7, 8), (3, 5, 8)]


def test_a_file_is_made_again_only_for_another_model(tmp_path):
    entry = made(tmp_path, "trace")
    entry.path.write_text("old")
    assert made(tmp_path, "trace").path.read_text() == "old"
    wider = dataclasses.replace(SMALL, build=partial(network, 24))
    assert made(tmp_path, "trace", wider).path.read_bytes().startswith(b"PK")


def test_a_file_that_cannot_be_written_does_not_count(tmp_path):
    misfit = dataclasses.replace(SMALL, ports=(Port("x", ("batch", 9)),))
    assert made(tmp_path, "trace", misfit).failure() == "its tool cannot write it"


def test_a_step_that_ends_its_process_does_not_count(tmp_path):
    def end(architecture, path):
        raise SystemExit

    entry = Entry(tmp_path, SMALL, KINDS[0]._replace(write=end))
    with pytest.raises(SystemExit):
        entry.make()
    assert not entry.is_made() and entry.note_crash("it died")
    entry.make()
    assert entry.is_made() and entry.failure() == "its tool cannot write it"
