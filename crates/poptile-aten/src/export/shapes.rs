//! Which input shapes an exported program is valid for.

use std::collections::HashMap;

use poptile_graph::text::join;
use poptile_graph::{Result, TensorType, ensure, invalid, unsupported};

use super::Export;
use super::arguments::Paths;
use super::formula::{Sizes, evaluate};
use super::schema::{STRIDED, Size, TensorMeta};
use crate::archive::StoredTensor;
use crate::dtypes;

impl Export {
    /// Whether some inputs may have other shapes than the examples. They may not if the file
    /// relates its sizes in a way that is not understood, which shows on the examples themselves.
    pub fn is_dynamic(&self) -> bool {
        let metas = self.inputs.iter().filter_map(|name| self.meta(name).ok());
        let examples: Vec<_> = metas.clone().flat_map(|x| x.example("")).map(|x| x.ty).collect();
        metas.flat_map(|meta| &meta.sizes).any(|size| size.fixed().is_none())
            && self.check_dynamic(&examples).is_ok()
    }

    /// For each input, whether its axis 0 is declared dynamic.
    pub fn dynamic_first_axes(&self) -> Vec<bool> {
        let first = |name: &String| self.meta(name).ok()?.sizes.first();
        self.inputs.iter().map(|name| first(name).is_some_and(|it| it.fixed().is_none())).collect()
    }

    /// Checks the inputs of a program that [`Export::is_dynamic`].
    pub fn check_dynamic(&self, types: &[TensorType]) -> Result<()> {
        let paths = Paths::of(&self.program.graph_module);
        let mut bound = Bound { paths, types, symbols: HashMap::new() };
        let mut derived = Vec::new();
        for (name, ty) in self.inputs.iter().zip(types) {
            let meta = self.meta(name)?;
            let example = meta.example("")?.ty;
            let mismatch = format!("the input `{name}` is {ty}, and was exported as {example}");
            ensure!(ty.dtype == example.dtype && ty.rank() == example.rank(), "{mismatch}");
            for (axis, (declared, &size)) in meta.sizes.iter().zip(&ty.shape).enumerate() {
                let mismatch = format!("{mismatch} with axis {axis}");
                let size = i64::try_from(size).unwrap_or(i64::MAX);
                match (declared, declared.symbol()) {
                    (Size::Static(fixed), _) => {
                        ensure!(i64::try_from(*fixed) == Ok(size), "{mismatch} static");
                    }
                    (Size::Dynamic { expr_str, .. }, None) => {
                        derived.push((expr_str, size, mismatch))
                    }
                    (_, Some(symbol)) => {
                        let (first, first_size) =
                            *bound.symbols.entry(symbol).or_insert((name, size));
                        ensure!(
                            size == first_size,
                            "{mismatch} as long as an axis of `{first}`, here {first_size}"
                        );
                        self.check_range(symbol, size, &mismatch)?;
                    }
                }
            }
        }
        for (formula, size, mismatch) in derived {
            let wanted = evaluate(formula, &bound);
            let wanted = wanted.ok_or_else(|| invalid!("{mismatch} equal to {formula}"))?;
            ensure!(size == wanted, "{mismatch} following from other axes, here as {wanted}");
        }
        for guard in &self.program.guards_code {
            ensure!(
                evaluate(guard, &bound).is_some_and(|truth| truth != 0),
                "the inputs are ({}), but the model was exported for sizes with {guard}",
                join(types, ", ")
            );
        }
        Ok(())
    }

    fn check_range(&self, symbol: &str, size: i64, mismatch: &str) -> Result<()> {
        let bounds = self.program.range_constraints.get(symbol);
        let bounds = bounds.ok_or_else(|| invalid!("the size {symbol} has no range"))?;
        if let Some(least) = bounds.min_val {
            ensure!(size >= least, "{mismatch} at least {least}");
        }
        if let Some(most) = bounds.max_val {
            ensure!(size <= most, "{mismatch} at most {most}");
        }
        Ok(())
    }
}

/// The sizes of one set of inputs.
struct Bound<'a> {
    paths: Paths,
    types: &'a [TensorType],
    /// Each with the first input that has it.
    symbols: HashMap<&'a str, (&'a String, i64)>,
}

impl Sizes for Bound<'_> {
    fn symbol(&self, name: &str) -> Option<i64> {
        self.symbols.get(name).map(|(_, size)| *size)
    }

    fn shape(&self, path: &[serde_json::Value]) -> Option<&[usize]> {
        Some(&self.types.get(self.paths.input(path)?)?.shape)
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
