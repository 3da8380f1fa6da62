//! Which input shapes an exported program is valid for.

use std::collections::HashMap;

use poptile_graph::{Result, TensorType, ensure, invalid, unsupported};

use super::Export;
use super::schema::{STRIDED, Size, TensorMeta};
use crate::archive::StoredTensor;
use crate::dtypes;

impl Export {
    /// Whether some inputs may have other shapes than the examples.
    ///
    /// That holds if each dynamic size is a plain symbol that only its range constrains. Relations
    /// between sizes are Python expressions, which are not evaluated here.
    pub fn is_dynamic(&self) -> bool {
        let metas = self.inputs.iter().filter_map(|name| self.meta(name).ok());
        let mut dynamic =
            metas.flat_map(|meta| &meta.sizes).filter(|size| size.fixed().is_none()).peekable();
        dynamic.peek().is_some()
            && dynamic.all(|size| size.symbol().is_some())
            && self.program.guards_code.is_empty()
    }

    /// Checks the inputs of a program that [`Export::is_dynamic`].
    pub fn check_dynamic(&self, types: &[TensorType]) -> Result<()> {
        let mut symbols = HashMap::new();
        for (name, ty) in self.inputs.iter().zip(types) {
            let meta = self.meta(name)?;
            let example = meta.example("")?.ty;
            let mismatch = format!("the input `{name}` is {ty}, and was exported as {example}");
            ensure!(ty.dtype == example.dtype && ty.rank() == example.rank(), "{mismatch}");
            for (axis, (declared, &size)) in meta.sizes.iter().zip(&ty.shape).enumerate() {
                let Some(symbol) = declared.symbol() else {
                    ensure!(declared.fixed() == Some(size), "{mismatch} with axis {axis} static");
                    continue;
                };
                let (first, first_size) = *symbols.entry(symbol).or_insert((name, size));
                ensure!(
                    size == first_size,
                    "{mismatch} with axis {axis} as long as an axis of `{first}`, here {first_size}"
                );
                let bounds = self.program.range_constraints.get(symbol);
                let bounds = bounds.ok_or_else(|| invalid!("the size {symbol} has no range"))?;
                let size = i64::try_from(size).unwrap_or(i64::MAX);
                if let Some(least) = bounds.min_val {
                    ensure!(size >= least, "{mismatch} with axis {axis} at least {least}");
                }
                if let Some(most) = bounds.max_val {
                    ensure!(size <= most, "{mismatch} with axis {axis} at most {most}");
                }
            }
        }
        Ok(())
    }
}

impl TensorMeta {
    /// The tensor as it was for the example inputs, on the storage in `entry`.
    pub fn example(&self, entry: &str) -> Result<StoredTensor> {
        if self.layout != STRIDED {
            return Err(unsupported!("sparse tensors are not supported"));
        }
        let example = |size: &Size| size.example().ok_or_else(|| invalid!("a size has no value"));
        let all = |sizes: &[Size]| sizes.iter().map(example).collect::<Result<Vec<_>>>();
        Ok(StoredTensor {
            ty: TensorType::new(dtypes::from_export(self.dtype)?, all(&self.sizes)?),
            entry: entry.to_owned(),
            offset: example(&self.storage_offset)?,
            strides: all(&self.strides)?,
        })
    }

    /// Whether `ty` has this dtype, this rank and those of the sizes that are static.
    pub fn admits(&self, ty: &TensorType) -> bool {
        let fits = |(size, &actual): (&Size, _)| size.fixed().is_none_or(|size| size == actual);
        dtypes::from_export(self.dtype).is_ok_and(|dtype| dtype == ty.dtype)
            && self.sizes.len() == ty.rank()
            && self.sizes.iter().zip(&ty.shape).all(fits)
    }
}

impl Size {
    fn fixed(&self) -> Option<usize> {
        if let Size::Static(size) = self { Some(*size) } else { None }
    }

    fn example(&self) -> Option<usize> {
        match self {
            Size::Static(size) => Some(*size),
            Size::Dynamic { hint, .. } => hint.as_ref()?.fixed(),
        }
    }

    fn symbol(&self) -> Option<&str> {
        let Size::Dynamic { expr_str, .. } = self else { return None };
        Some(expr_str.strip_prefix("Symbol('")?.split_once('\'')?.0)
    }
}
