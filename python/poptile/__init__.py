"""Compiles PyTorch modules for an IPU-style chip, and runs them on a simulator of it.

The names are PopTorch's, so `import poptile as poptorch` ports a program.
"""

from poptile import enums, optim, testing
from poptile._arguments import ICustomArgParser, registerCustomArgParser
from poptile._blocks import BeginBlock, Block, BlockFunction, removeBlocks
from poptile._capture.registered_ops import registerOp
from poptile._data_loader import DataLoader
from poptile._errors import Error, RecoverableError, UnrecoverableError
from poptile._executor import PoplarExecutor, inferenceModel, trainingModel
from poptile._hooks import registerPostCompileHook, registerPreCompileHook
from poptile._load import load
from poptile._locations import TensorLocationSettings
from poptile._logging import logger, setLogLevel, setPopartLogLevel
from poptile._native import __version__
from poptile._options import Options
from poptile._phases import ParallelPhasedExecution, Phase, SerialPhasedExecution
from poptile._prefetch import AsynchronousDataAccessor
from poptile._strategies import PipelinedExecution, ShardedExecution, Stage
from poptile._sweep import sweep
from poptile._target import ipuHardwareIsAvailable, ipuHardwareVersion, targetToml
from poptile.enums import (
    AutoStage,
    CommGroupType,
    ConnectionType,
    DataLoaderMode,
    Liveness,
    MatMulSerializationMode,
    MeanReductionStrategy,
    OutputMode,
    OverlapMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
    VariableRetrievalMode,
)
from poptile.ops import (
    CPU,
    Attribute,
    MultiConv,
    NameScope,
    cond,
    custom_op,
    dynamic_slice,
    dynamic_update,
    for_loop,
    identity_loss,
    ipu_print_tensor,
    isRunningOnIpu,
    nop,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)

__all__ = [
    "CPU",
    "AsynchronousDataAccessor",
    "Attribute",
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "CommGroupType",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "ICustomArgParser",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConv",
    "NameScope",
    "Options",
    "OutputMode",
    "OverlapMode",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "SerialPhasedExecution",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "TensorLocationSettings",
    "UnrecoverableError",
    "VariableRetrievalMode",
    "__version__",
    "cond",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "enums",
    "for_loop",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "load",
    "logger",
    "nop",
    "optim",
    "recomputationCheckpoint",
    "registerCustomArgParser",
    "registerOp",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "removeBlocks",
    "serializedMatMul",
    "setLogLevel",
    "setPopartLogLevel",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
    "sweep",
    "targetToml",
    "testing",
    "trainingModel",
]
