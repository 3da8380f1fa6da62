"""The compiler and the simulator. This module is private, and knows nothing of PyTorch.

Every failure is raised as `poptile._errors.from_native(kind, message, contexts, recovery_action)`.
`kind` is "invalid", "unsupported", "limit", "does_not_fit", "runtime", "io", "device" or "internal"
(a panic too). `contexts` has the op, the layer and the line, innermost first. `recovery_action` is
set for a device fault that has one. An exception from a callback or a signal handler is raised as
it is. Compiling, uploading and running release the GIL.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias, final

from typing_extensions import Buffer

__version__: str
BUILD: str

# A dtype's name in stage text, such as "f32", and a shape.
_Type: TypeAlias = tuple[str, Sequence[int]]
# A dtype, a shape, and the elements as contiguous unsigned bytes. They are borrowed, not copied.
_Data: TypeAlias = tuple[str, Sequence[int], Buffer]
# A module path, a "file:line", and attributes. Each may be empty.
_Place: TypeAlias = tuple[str, str, Sequence[tuple[str, str]]]
_Argument: TypeAlias = (
    bool | int | float | str | DType | Value | Computed | Sequence[_Argument] | None
)
# A value, its dtype, its greatest shape, and the formula of each size that depends on data.
_Typed: TypeAlias = tuple[Value, str, list[int], list[str | None]]
# Called with a phase, the units done and the units in all, a few times a second during long work.
_Progress: TypeAlias = Callable[[str, int, int], None]
_HostFunction: TypeAlias = Callable[[list[Array]], Sequence[_Data]]

@final
class Array:
    """A new tensor. It has the buffer protocol, as writable unsigned bytes."""

    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class DType:
    """A dtype as an op's argument."""

    def __new__(cls, name: str) -> DType: ...

@final
class Value:
    """A tensor of the graph being recorded."""

@final
class Computed:
    """A number that only the tiles know, such as `aten.item` of a value."""

    def __new__(cls, function: str, arguments: Sequence[_Argument]) -> Computed: ...
    @staticmethod
    def size(formula: str) -> Computed:
        """The size that has this formula in a result of `call_untyped`."""

@final
class Region:
    """A loop's body or one side of a branch."""

@final
class Graph:
    """The `aten` stage."""

    @staticmethod
    def of_entries(entries: Sequence[tuple[str, Graph]], settings: str) -> Graph:
        """The `ir` stage of graphs that share their weights, which lie as the first wants them."""

    @property
    def weights(self) -> list[str]:
        """Those that an output or an effect depends on."""

    def compile(
        self, settings: str, progress: _Progress | None = None, cache: str | None = None
    ) -> Executable:
        """`settings` is JSON with the keys of `settings.rs`. Anchors become the last outputs."""

    def text(self) -> str: ...

@final
class Recorder:
    """Builds a graph call by call. Ops that cannot be compiled are all listed by `finish`."""

    def __new__(cls) -> Recorder: ...
    def input(
        self, name: str, kind: Literal["data", "parameter", "buffer"], type: _Type, is_strided: bool
    ) -> Value:
        """May be called within a region. Data inputs keep their order; names must be distinct."""

    def constant(self, data: _Data) -> Value:
        """For small tensors: it is copied, and printed in full. It may not be written to."""

    @staticmethod
    def has_rule(name: str) -> bool: ...
    def call(
        self,
        name: str,
        arguments: Sequence[tuple[str | None, _Argument]],
        results: Sequence[_Type],
        place: _Place,
        part_of: str | None = None,
    ) -> list[Value]:
        """`name` has no overload, as "aten.add_". `results` are PyTorch's, and are checked.

        `part_of` is the user's op, if this call comes from its decomposition.
        """

    def call_untyped(
        self,
        name: str,
        arguments: Sequence[tuple[str | None, _Argument]],
        place: _Place,
        part_of: str | None,
    ) -> list[_Typed]:
        """Gives each result with its type from the op's rule. A refusal is raised."""

    def begin_region(self, inputs: Sequence[_Type]) -> list[Value]:
        """Calls go to the region until it ends. They may read any value from outside it."""

    def end_region(self, outputs: Sequence[Value]) -> Region: ...
    def for_loop(
        self, count: int, body: Region, inputs: Sequence[Value], place: _Place
    ) -> list[Value]: ...
    def while_loop(
        self, condition: Value, body: Region, inputs: Sequence[Value], place: _Place
    ) -> list[Value]:
        """`body` returns the next condition, and then its next inputs."""

    def custom_gradient(
        self, values: Sequence[Value], inputs: Sequence[Value], backward: Region, place: _Place
    ) -> list[Value]: ...
    def cond(
        self,
        condition: Value,
        then: tuple[Region, Sequence[Value]],
        otherwise: tuple[Region, Sequence[Value]],
        place: _Place,
    ) -> list[Value]: ...
    def host_call(
        self, function: str, inputs: Sequence[Value], results: Sequence[_Type], place: _Place
    ) -> list[Value]:
        """An ordered effect: the tiles stop while the session's function of this name runs."""

    def finish(self, outputs: Sequence[Value]) -> Graph: ...

@final
class Executable:
    """It holds no tile memory and no weights."""

    @property
    def weights(self) -> list[str]:
        """Those whose names start with `poptile.` have first values; a session needs the others."""

    @property
    def input_types(self) -> list[tuple[str, str, list[int]]]:
        """The name, dtype and shape of each."""

    @property
    def output_names(self) -> list[str]: ...
    @property
    def weight_types(self) -> dict[str, tuple[str, list[int]]]:
        """The dtype and shape of each."""

    @property
    def updated_weights(self) -> list[str]:
        """Those of them that a call changes."""

    @property
    def updated_inputs(self) -> list[int]:
        """The positions of the inputs that a call changes in place."""

    @property
    def tensor_names(self) -> list[str]:
        """What can be anchored."""

    @property
    def steps(self) -> int:
        """How many steps the tile program has."""

    def export_onnx(self, weights: Mapping[str, _Data]) -> bytes: ...
    def stage(self, name: str) -> str: ...
    def report(self) -> str:
        """JSON."""

    def stream_times(self) -> list[list[list[list[float]]]]:
        """For the inputs and then the outputs: each one's streams, as their start and end."""

    def session(
        self,
        weights: Mapping[str, _Data],
        host_functions: Mapping[str, _HostFunction],
        *,
        strict: bool = False,
        progress: _Progress | None = None,
    ) -> Session: ...

@final
class Review:
    """A compile to look at, which need not fit."""

    def __new__(
        cls,
        graph: Graph,
        settings: str,
        name: str,
        *,
        skip_remedies: bool = False,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> Review: ...
    @staticmethod
    def of(executable: Executable, name: str) -> Review: ...
    def report(self) -> str: ...
    def stage(self, name: str) -> str: ...
    def dot(self, name: str) -> str: ...
    def html(self, against: Review | None) -> str: ...
    def trace(self) -> str: ...
    def snapshot(
        self, folder: str, mode: str, stages: Sequence[str], max_cycles: int, max_tile_bytes: int
    ) -> tuple[bool, str]:
        """Whether it passes, and the text that says why."""

@final
class SweepRow:
    """The outcome at a point: a batch size, and the chip count, precision and target as text."""

    @staticmethod
    def of(point: tuple[int, str, str, str], review: Review) -> SweepRow: ...
    @staticmethod
    def refused(point: tuple[int, str, str, str], reason: str) -> SweepRow: ...

@final
class Sweep:
    def __new__(cls, name: str, rows: Sequence[SweepRow]) -> Sweep: ...
    def table(self) -> str: ...
    def json(self) -> str: ...
    def svg(self) -> str: ...
    def save(self, path: str) -> None: ...

@final
class Session:
    """A simulated chip. Dropping it frees its tile memory. Threads take turns."""

    def run(
        self, inputs: Sequence[_Data], entry: str | None = None
    ) -> tuple[list[Array], list[tuple[int, Array]]]:
        """The outputs; and the position and new value of each input that is changed in place."""

    def weight(self, name: str) -> Array: ...
    def read_into(self, targets: Sequence[tuple[str, Buffer]]) -> None:
        """Writes each weight into the bytes beside its name. No two of them may overlap."""

    def replica_buffers(self) -> dict[str, Array]:
        """The buffers in which replicas differ, as a saved file's attachments."""

    def restore_replica_buffers(self, buffers: Mapping[str, _Data]) -> None:
        """Gives each replica its own values again, where the first one's are unchanged."""

    def set_weights(self, weights: Mapping[str, _Data]) -> None: ...
    def set_training(self, json: str) -> None:
        """Changes the optimizer's numbers. The form must be the one that was compiled."""

    def report(self) -> str: ...
    def inject_fault(
        self, kind: Literal["parity", "link", "dead_tile"], step: int, tile: int
    ) -> None:
        """The next call fails at that step, and so does each later one: the chip's state is lost.

        A new session is a reset chip. "parity" asks for IPU_RESET, "link" for LINK_RESET, and
        "dead_tile" has no recovery action.
        """

@final
class OnnxModel:
    """An ONNX file, from its bytes or its path."""

    def __init__(self, file: bytes | str) -> None: ...
    @property
    def input_names(self) -> list[str]: ...
    @property
    def optional_input_names(self) -> list[str]: ...
    def with_optional_inputs(self, names: Sequence[str]) -> OnnxModel:
        """The model that takes these after its other inputs, in place of their initializers."""

    def specialize(self, inputs: Sequence[_Data]) -> tuple[Graph, list[int]]:
        """The graph for the types of `inputs`, and for the values of those at these positions."""

def check(
    executable: Executable,
    weights: Mapping[str, _Data],
    host_functions: Mapping[str, _HostFunction],
    inputs: Sequence[_Data],
    *,
    expected: Sequence[_Data],
    tolerance: float | None,
    strict: bool,
) -> tuple[str, str]:
    """Compares a call with the same in f64. It gives the findings as JSON, and as a table."""

def after_pass(graph: Graph, settings: str, name: str) -> tuple[str, str]:
    """The graph after a pass, and the diff."""

def whole_target(toml: str) -> str:
    """A chip's TOML with every key."""

def read_target(path: str) -> str:
    """The same for a file."""

def write_file(path: str, data: bytes) -> None:
    """The file appears whole or not at all. Its folder must exist."""

def save(
    executable: Executable,
    path: str,
    weights: Mapping[str, _Data],
    attachments: Mapping[str, _Data],
    training: str | None,
) -> None:
    """Writes a .ptile file with these weights, and with the optimizer's numbers of `training`."""

def load(path: str) -> tuple[Executable, dict[str, Array], dict[str, Array]]:
    """The executable with the first values of its own weights; the saved ones; the attachments."""

def has_same_form(compiled: str, other: str) -> bool:
    """Whether a program that was compiled for the first training can take the second's numbers."""

def digests(buffers: Sequence[Buffer]) -> list[int]:
    """A 128-bit hash of the bytes of each."""

def uninterrupted(function: Callable[[], None]) -> None:
    """Calls `function` on another thread. No signal handler runs until it has returned."""

def set_log_sink(sink: Callable[[str, int, str], None], level: int) -> None:
    """`sink` gets a component ("ir", "session" or "device"), a level and a line.

    Levels go from 0 (trace) to 4 (error); lines below `level` are dropped, so 6 drops all. At
    level 1, "ir" logs the text of each stage.
    """

def main(arguments: Sequence[str]) -> int:
    """The `poptile` command. The first argument is the program's name."""
