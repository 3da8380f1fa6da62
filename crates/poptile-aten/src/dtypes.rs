//! Reading the names and numbers that PyTorch's files give to dtypes.

use poptile_graph::{DType, FileCodes, Result, unsupported};

pub(crate) fn from_script(code: i64) -> Result<DType> {
    find(format_args!("number {code}"), |codes| codes.script == code)
}

pub(crate) fn from_export(code: i64) -> Result<DType> {
    find(format_args!("number {code}"), |codes| codes.export == code)
}

pub(crate) fn from_pickle(name: &str) -> Result<DType> {
    // TorchScript's pickler names a storage class even for the dtypes that Python has none for.
    let known = match name {
        "torch.UInt16Storage" => "torch.uint16",
        "torch.UInt32Storage" => "torch.uint32",
        "torch.UInt64Storage" => "torch.uint64",
        other => other,
    };
    find(format_args!("of {name}"), |codes| codes.pickle == known)
}

fn find(name: std::fmt::Arguments, test: impl Fn(&FileCodes) -> bool) -> Result<DType> {
    DType::with_code(test).ok_or_else(|| {
        unsupported!(
            "the dtype {name} is not supported; no quantized, 8-bit float or 32-bit complex is"
        )
    })
}
