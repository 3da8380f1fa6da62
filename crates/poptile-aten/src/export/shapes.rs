//! Which input shapes an exported program is valid for.
//!
//! The rules are those of `torch/export/_unlift.py`, which checks the inputs of a loaded program.
//! A size that was declared as a formula of another is also held to that formula.

use std::collections::HashMap;

use poptile_graph::text::join;
use poptile_graph::{Result, Scalar, TensorType, ensure, invalid, unsupported};

use super::Export;
use super::arguments::{Call, Leaf};
use super::formula::{Sizes, evaluate};
use super::schema::{STRIDED, Size, TensorMeta};
use crate::archive::StoredTensor;
use crate::dtypes;
use crate::record::numbers::is_true;

const HOW_TO_OPEN: &str = "export it with an example of these sizes, or with other dynamic_shapes";

impl Export {
    /// For each input, whether its axis 0 is declared dynamic.
    pub fn dynamic_first_axes(&self) -> Vec<bool> {
        let first = |name: &String| self.meta(name).ok()?.sizes.first();
        self.inputs.iter().map(|name| first(name).is_some_and(|it| it.fixed().is_none())).collect()
    }

    /// Checks that the program can take inputs of these types.
    pub fn check_inputs(&self, types: &[TensorType]) -> Result<()> {
        let examples = self.inputs.iter().map(|name| Ok(self.meta(name)?.example("")?.ty));
        let examples = examples.collect::<Result<Vec<_>>>()?;
        if types == examples {
            return Ok(());
        }
        let call = Call::of(&self.program.graph_module);
        let mut bound = Bound { call, types, integers: &self.integers, symbols: HashMap::new() };
        let mut derived = Vec::new();
        for ((name, ty), example) in self.inputs.iter().zip(types).zip(examples) {
            ty.check_limits()?;
            let mismatch =
                format!("the input `{name}` is {ty}, but the model was exported for {example}");
            ensure!(
                ty.dtype == example.dtype && ty.rank() == example.rank(),
                "{mismatch}; it must be exported again for that"
            );
            for (axis, (declared, &size)) in
                self.meta(name)?.sizes.iter().zip(&ty.shape).enumerate()
            {
                let size = i64::try_from(size).unwrap_or(i64::MAX);
                let mismatch = format!("{mismatch} with axis {axis}");
                let checked = match declared {
                    Size::Static(fixed) if i64::try_from(*fixed) == Ok(size) => Ok(()),
                    Size::Static(_) => Err("static".to_owned()),
                    Size::Dynamic { expr_str, .. } => match symbols(expr_str)[..] {
                        [symbol] if expr_str.starts_with("Symbol") => {
                            self.bind(&mut bound, symbol, name, size)
                        }
                        _ => {
                            derived.push((expr_str, name, size, mismatch));
                            continue;
                        }
                    },
                };
                checked.map_err(|why| invalid!("{mismatch} {why}; {HOW_TO_OPEN}"))?;
            }
        }
        for (formula, name, size, mismatch) in derived {
            let checked = self.check_derived(&mut bound, formula, name, size);
            checked.map_err(|why| invalid!("{mismatch} {why}; {HOW_TO_OPEN}"))?;
        }
        self.program.guards_code.iter().try_for_each(|guard| check_guard(guard, &bound))
    }

    /// Gives a symbol its value, or else says how that was declared.
    fn bind<'a>(
        &self,
        bound: &mut Bound<'a>,
        symbol: &'a str,
        input: &'a str,
        size: i64,
    ) -> Result<(), String> {
        let (first, first_size) = *bound.symbols.entry(symbol).or_insert((input, size));
        let range = self.program.range_constraints.get(symbol);
        // Tracing takes every dynamic size to be at least 2, and the loader lets 0 and 1 pass.
        let least = range.and_then(|range| range.min_val).filter(|&least| least > 2);
        match (least, range.and_then(|range| range.max_val)) {
            _ if size != first_size => {
                Err(format!("as long as an axis of `{first}`, here {first_size}"))
            }
            (Some(least), _) if size < least => Err(format!("at least {least}")),
            (_, Some(most)) if size > most => Err(format!("at most {most}")),
            _ => Ok(()),
        }
    }

    fn check_derived<'a>(
        &self,
        bound: &mut Bound<'a>,
        formula: &'a str,
        input: &'a str,
        size: i64,
    ) -> Result<(), String> {
        let value = |bound: &Bound| {
            let value = evaluate(formula, bound).map(Scalar::to_i64);
            value.ok_or_else(|| format!("equal to {formula}, which Poptile cannot work out"))
        };
        // A `Dim` that no axis has by itself occurs as `step * dim + first`.
        if let [symbol] = symbols(formula)[..]
            && !bound.symbols.contains_key(symbol)
        {
            let [first, second] = [0, 1].map(|trial| {
                bound.symbols.insert(symbol, (input, trial));
                value(bound)
            });
            bound.symbols.remove(symbol);
            let (first, step) = (first.clone()?, second?.saturating_sub(first?));
            let form = format!("of the form {step} * n + {first}");
            let distance = size.saturating_sub(first);
            let n = distance.checked_div(step).filter(|n| n * step == distance).ok_or(&form)?;
            self.bind(bound, symbol, input, n).map_err(|why| format!("{form}, with n {why}"))?;
        }
        match value(bound)? {
            wanted if wanted == size => Ok(()),
            wanted => Err(format!("following from other axes, here as {wanted}")),
        }
    }
}

fn check_guard(guard: &str, bound: &Bound) -> Result<()> {
    let types = join(bound.types, ", ");
    match evaluate(guard, bound) {
        Some(holds) if is_true(holds) => Ok(()),
        Some(_) => Err(invalid!(
            "the inputs are ({types}), but the model was exported for sizes with {guard}; \
             {HOW_TO_OPEN}"
        )),
        None => Err(unsupported!(
            "the inputs are ({types}), for which Poptile cannot work out the file's guard {guard}; \
             {HOW_TO_OPEN}"
        )),
    }
}

/// The names of the symbols in a formula as SymPy prints it, each once.
fn symbols(formula: &str) -> Vec<&str> {
    let names = formula.split("Symbol('").skip(1).filter_map(|rest| Some(rest.split_once('\'')?.0));
    Vec::from_iter(names.collect::<std::collections::BTreeSet<_>>())
}

/// The sizes of one set of inputs.
struct Bound<'a> {
    call: Option<Call<'a>>,
    types: &'a [TensorType],
    integers: &'a [(String, i64)],
    /// Each with the first input that has it.
    symbols: HashMap<&'a str, (&'a str, i64)>,
}

impl Sizes for Bound<'_> {
    fn symbol(&self, name: &str) -> Option<i64> {
        self.symbols.get(name).map(|(_, size)| *size)
    }

    fn shape(&self, path: &[serde_json::Value]) -> Option<&[usize]> {
        let Leaf::Tensor(position) = self.call.as_ref()?.leaf(path)? else { return None };
        Some(&self.types.get(position)?.shape)
    }

    fn integer(&self, path: &[serde_json::Value]) -> Option<i64> {
        let Leaf::Integer(position) = self.call.as_ref()?.leaf(path)? else { return None };
        Some(self.integers.get(position)?.1)
    }
}

impl TensorMeta {
    /// The tensor as it was for the example inputs, on the storage in `entry`.
    pub fn example(&self, entry: &str) -> Result<StoredTensor> {
        if self.layout != STRIDED {
            return Err(unsupported!(
                "sparse tensors are not supported; use to_dense() before the export"
            ));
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

    /// Whether `ty` has this dtype and, `with_shape`, this rank and those of the sizes that are static.
    pub fn admits(&self, ty: &TensorType, with_shape: bool) -> bool {
        let fits = |(size, &actual): (&Size, _)| size.fixed().is_none_or(|size| size == actual);
        let has_shape = self.sizes.len() == ty.rank() && self.sizes.iter().zip(&ty.shape).all(fits);
        dtypes::from_export(self.dtype).is_ok_and(|dtype| dtype == ty.dtype)
            && (has_shape || !with_shape)
    }

    /// Whether `ty` has 0 or 1 for a size that is dynamic.
    pub fn has_small_open_size(&self, ty: &TensorType) -> bool {
        self.sizes.iter().zip(&ty.shape).any(|(size, &actual)| size.fixed().is_none() && actual < 2)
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
}
