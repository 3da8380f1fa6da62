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
        "torch.Float8_e4m3fnStorage" => "torch.float8_e4m3fn",
        "torch.Float8_e4m3fnuzStorage" => "torch.float8_e4m3fnuz",
        "torch.Float8_e5m2Storage" => "torch.float8_e5m2",
        "torch.Float8_e5m2fnuzStorage" => "torch.float8_e5m2fnuz",
        other => other,
    };
    find(format_args!("of {name}"), |codes| codes.pickle == known)
}

/// For a tensor without a storage, a pickle names the dtype itself, as `torch.float32`.
pub(crate) fn from_torch_name(name: &str) -> Result<DType> {
    let kinds = [("float", "f"), ("_", ""), ("int", "i"), ("complex", "c")];
    let short = name.strip_prefix("torch.").unwrap_or(name).replace("uint", "u");
    let short = kinds.iter().fold(short, |name, (long, short)| name.replace(long, short));
    short.parse().map_err(|_| unsupported!("the dtype {name} is not supported"))
}

fn find(name: std::fmt::Arguments, test: impl Fn(&FileCodes) -> bool) -> Result<DType> {
    DType::with_code(test).ok_or_else(|| {
        unsupported!("the dtype {name} is not supported; no quantized, 4-bit or 32-bit complex is")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pytorchs_names_are_read() {
        let names = ["bool", "uint8", "int64", "bfloat16", "float32", "complex64"];
        let found = names.map(|name| from_torch_name(&format!("torch.{name}")).unwrap());
        assert_eq!(
            found,
            [DType::Bool, DType::U8, DType::I64, DType::BF16, DType::F32, DType::C64]
        );
        assert!(from_torch_name("torch.qint8").is_err());
    }
}
