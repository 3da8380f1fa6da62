//! The names and numbers that PyTorch's files give to dtypes.

use poptile_graph::{DType, Result, unsupported};

struct Spelling {
    dtype: DType,
    /// In `c10::ScalarType`, which TorchScript prints.
    script: i64,
    /// In the schema of `torch.export`.
    export: i64,
    /// The storage class that a pickle names or, where there is none, the dtype.
    pickle: &'static str,
}

const SPELLINGS: &[Spelling] = &[
    Spelling { dtype: DType::U8, script: 0, export: 1, pickle: "torch.ByteStorage" },
    Spelling { dtype: DType::I8, script: 1, export: 2, pickle: "torch.CharStorage" },
    Spelling { dtype: DType::I16, script: 2, export: 3, pickle: "torch.ShortStorage" },
    Spelling { dtype: DType::I32, script: 3, export: 4, pickle: "torch.IntStorage" },
    Spelling { dtype: DType::I64, script: 4, export: 5, pickle: "torch.LongStorage" },
    Spelling { dtype: DType::F16, script: 5, export: 6, pickle: "torch.HalfStorage" },
    Spelling { dtype: DType::F32, script: 6, export: 7, pickle: "torch.FloatStorage" },
    Spelling { dtype: DType::F64, script: 7, export: 8, pickle: "torch.DoubleStorage" },
    Spelling { dtype: DType::C64, script: 9, export: 10, pickle: "torch.ComplexFloatStorage" },
    Spelling { dtype: DType::C128, script: 10, export: 11, pickle: "torch.ComplexDoubleStorage" },
    Spelling { dtype: DType::Bool, script: 11, export: 12, pickle: "torch.BoolStorage" },
    Spelling { dtype: DType::BF16, script: 15, export: 13, pickle: "torch.BFloat16Storage" },
    Spelling { dtype: DType::U16, script: 27, export: 28, pickle: "torch.uint16" },
    Spelling { dtype: DType::U32, script: 28, export: 34, pickle: "torch.uint32" },
    Spelling { dtype: DType::U64, script: 29, export: 35, pickle: "torch.uint64" },
];

pub(crate) fn from_script(code: i64) -> Result<DType> {
    find(format_args!("number {code}"), |spelling| spelling.script == code)
}

pub(crate) fn from_export(code: i64) -> Result<DType> {
    find(format_args!("number {code}"), |spelling| spelling.export == code)
}

pub(crate) fn from_pickle(name: &str) -> Result<DType> {
    // TorchScript's pickler names a storage class even for the dtypes that Python has none for.
    let known = match name {
        "torch.UInt16Storage" => "torch.uint16",
        "torch.UInt32Storage" => "torch.uint32",
        "torch.UInt64Storage" => "torch.uint64",
        other => other,
    };
    find(format_args!("of {name}"), |spelling| spelling.pickle == known)
}

fn find(name: std::fmt::Arguments, is_it: impl Fn(&Spelling) -> bool) -> Result<DType> {
    SPELLINGS.iter().find(|spelling| is_it(spelling)).map(|spelling| spelling.dtype).ok_or_else(
        || {
            unsupported!(
                "the dtype {name} is not supported; no quantized, 8-bit float or 32-bit complex is"
            )
        },
    )
}
