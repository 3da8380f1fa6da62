"""Every op of core ATen whose result is a tensor has a rule."""

import torch
from poptile import _native

# Their results are Python numbers.
WITHOUT_RULE = {
    "_local_scalar_dense",
    "sym_is_contiguous",
    "sym_numel",
    "sym_size",
    "sym_storage_offset",
    "sym_stride",
}


def core_ops():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if torch.Tag.core in op.tags:
                yield name


def test_core_aten_has_rules():
    names = set(core_ops())
    assert len(names) > 150
    assert {name for name in names if not _native.Recorder.has_rule(f"aten.{name}")} <= WITHOUT_RULE
