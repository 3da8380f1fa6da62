//! Calls that are spelled in other ops where a size depends on data.
//!
//! | Call | Recorded as |
//! |---|---|
//! | A slice of a counted axis, or with a bound on the tiles | A slice with room for the most, and a new count |
//! | Indexing by a mask beside other indices | The mask's positions as indices |
//! | `roll` of a padded tensor, or by a number on the tiles | `index_select` by positions modulo the count |
//! | `repeat_interleave` by a tensor, without `output_size` | `index_select` by the repeated positions |

use poptile_graph::{Argument, DType, Location, Result, Scalar, ValueId, ensure, invalid};
use poptile_ir::counted::most_in_slice;

use super::{Arguments, Recorder, Value};
use crate::AtenOp;
use crate::ops::{Place, wrap_axis};

/// If nothing bounds the repeats, there is room for this many of each element, and then some more.
const REPEATS: usize = 8;
const SPARE: usize = 256;

impl Recorder<'_> {
    /// The result of the call, if it is one of those.
    pub(super) fn call_selection(
        &mut self,
        name: &str,
        arguments: &Arguments,
        at: &Location,
    ) -> Result<Option<Value>> {
        match name.strip_prefix("aten.").unwrap_or_default() {
            "slice" => self.slice(arguments, at),
            "index" | "_unsafe_index" | "index_put" | "index_put_" | "_unsafe_index_put"
            | "_index_put_impl" | "_index_put_impl_" => self.by_positions(name, arguments, at),
            // Without `dim`, it looks for an axis of size 3.
            "cross" if named(arguments, ["self", "other", "dim"])[2].is_none() => {
                let tensors: Vec<_> = arguments.iter().flat_map(|(_, x)| x.tensor()).collect();
                self.ensure_fixed(&tensors, "`cross` without `dim`").map(|()| None)
            }
            "roll" => self.roll(arguments, at),
            "repeat_interleave" => self.repeat(arguments, at),
            _ => Ok(None),
        }
    }

    fn slice(&mut self, arguments: &Arguments, at: &Location) -> Result<Option<Value>> {
        let [x, dim, start, end, step] = named(arguments, ["self", "dim", "start", "end", "step"]);
        let (Some(&Value::Tensor(x)), Some(dim), Some(step @ 1..)) =
            (x, integer(dim, 0), integer(step, 1))
        else {
            return Ok(None);
        };
        let (x, step) = (self.current(x), step as usize);
        let (mut sizes, axis) = (self.sizes_of(x), wrap_axis(dim, self.ty(x).rank())?);
        let (first, last) = (integer(start, 0), integer(end, i64::MAX));
        let room = self.ty(x).shape[axis];
        let is_whole =
            first == Some(0) && last.is_some_and(|last| last >= room as i64) && step == 1;
        if is_whole && sizes[axis].is_counted() {
            return self.apply("aten.alias", [Value::Tensor(x)], at).map(Some);
        }
        if first.and(last).is_some() && !sizes[axis].is_counted() {
            return Ok(None);
        }
        let bound = |given: Option<&Value>, known: Option<i64>| match (given, known) {
            (Some(&Value::Computed(x)), _) => Value::Tensor(x),
            (_, Some(number)) => Value::Number(number.into()),
            (other, _) => other.cloned().unwrap_or(Value::None),
        };
        let length = self.number_of(&sizes[axis], at)?;
        let bounds = [
            bound(Some(&length), Some(room as i64)),
            bound(start, first),
            bound(end, last),
            step.into(),
        ];
        let [begin, count] = &self.apply("poptile.slice_bounds", bounds, at)?.unpack(2)?[..] else {
            return Err(invalid!("a slice has two bounds"));
        };
        let most = most_in_slice(room, first, last, step);
        sizes[axis] = room.into();
        let (op, operands) = match first {
            Some(first @ 0..) => {
                let (start, end) =
                    (first as usize, (first as usize).saturating_add(most.saturating_mul(step)));
                let range =
                    [("dim", axis), ("start", start), ("end", end.min(room)), ("step", step)];
                let range = range.map(|(name, number)| Argument::named(name, number)).into();
                (AtenOp::on_operands("aten.slice", 1, range)?, vec![x])
            }
            _ => {
                let rest = [axis, most, step].map(Argument::positional).into();
                (AtenOp::on_operands("poptile.window", 2, rest)?, vec![x, begin.tensor()?])
            }
        };
        let others = sizes.into_iter().enumerate().filter(|(_, size)| size.is_counted());
        let others = others.map(|(axis, size)| (Place::Axis { operand: 0, axis }, size));
        let mut results = self.add_pure(op, &operands, others.collect(), at)?;
        self.select(count.tensor()?, &mut results, &[(0, axis)], at)?;
        Ok(Some(Value::Tensor(results[0])))
    }

    fn by_positions(
        &mut self,
        name: &str,
        arguments: &Arguments,
        at: &Location,
    ) -> Result<Option<Value>> {
        let [(_, x @ Value::Tensor(_)), (key, Value::List(given)), rest @ ..] = arguments else {
            return Ok(None);
        };
        let mask_rank = |this: &Self, index: &Value| {
            let ty = this.ty(index.tensor().ok()?);
            matches!(ty.dtype, DType::Bool | DType::U8).then_some(ty.rank())
        };
        let is_alone = given.iter().filter(|index| !matches!(index, Value::None)).count() < 2;
        if is_alone || given.iter().all(|index| mask_rank(self, index).is_none()) {
            return Ok(None);
        }
        let mut indices = Vec::new();
        for index in given {
            let Some(rank) = mask_rank(self, index) else {
                indices.push(index.clone());
                continue;
            };
            ensure!(rank > 0, "a mask of rank 0 cannot stand beside other indices");
            let operands = [index.clone(), x.clone(), indices.len().into()];
            indices.extend(self.apply("poptile.mask_indices", operands, at)?.unpack(rank)?);
        }
        let arguments = [&arguments[..1], &[(*key, Value::List(indices))], rest].concat();
        self.call(name, arguments, at).map(Some)
    }

    fn roll(&mut self, arguments: &Arguments, at: &Location) -> Result<Option<Value>> {
        let [Some(&Value::Tensor(x)), Some(shifts), dims] =
            named(arguments, ["self", "shifts", "dims"])
        else {
            return Ok(None);
        };
        let items =
            |x: &Value| if let Value::List(items) = x { items.clone() } else { vec![x.clone()] };
        let (shifts, given) = (items(shifts), dims.map(items).unwrap_or_default());
        let has_count =
            self.is_counted(x) || shifts.iter().any(|x| matches!(x, Value::Computed(_)));
        if !has_count || shifts.len() != given.len().max(1) {
            return Ok(None);
        }
        let (mut rolled, dims) = match given[..] {
            [] => (self.apply("aten.flatten", [Value::Tensor(x)], at)?, vec![0_usize.into()]),
            _ => (Value::Tensor(x), given),
        };
        for (shift, dim) in shifts.into_iter().zip(dims) {
            let length = self.apply("aten.size", [rolled.clone(), dim.clone()], at)?;
            let positions = self.apply("aten.arange", [length.clone()], at)?;
            let positions = self.apply("aten.sub", [positions, shift], at)?;
            let positions = self.apply("aten.remainder", [positions, length], at)?;
            rolled = self.apply("aten.index_select", [rolled, dim, positions], at)?;
        }
        self.apply("aten.view_as", [rolled, Value::Tensor(x)], at).map(Some)
    }

    fn repeat(&mut self, arguments: &Arguments, at: &Location) -> Result<Option<Value>> {
        let given = arguments.iter().filter(|(_, value)| !matches!(value, Value::None));
        let given: Vec<_> = given.cloned().collect();
        if given.iter().any(|(key, _)| *key == Some("output_size")) {
            return Ok(None);
        }
        let (x, repeats, dim) = match (&given[..], named(arguments, ["self", "repeats", "dim"])) {
            (&[(_, Value::Tensor(repeats))], _) => {
                return self.repeated(repeats, repeats, at).map(Some);
            }
            (_, [Some(x), Some(&Value::Tensor(repeats)), dim]) => (x.clone(), repeats, dim),
            _ => return Ok(None),
        };
        let (x, dim) = match dim {
            Some(dim) => (x, dim.clone()),
            None => (self.apply("aten.flatten", [x], at)?, 0_usize.into()),
        };
        let length = self.apply("aten.size", [x.clone(), dim.clone()], at)?;
        let each =
            self.apply("aten.expand", [Value::Tensor(repeats), Value::List(vec![length])], at)?;
        let Value::Tensor(each) = each else { return Ok(Some(Value::Unknown)) };
        let positions = self.repeated(each, repeats, at)?;
        self.apply("aten.index_select", [x, dim, positions], at).map(Some)
    }

    /// Each position of the vector `each`, as often as it says. It is `source`, or repeats that.
    fn repeated(&mut self, each: ValueId, source: ValueId, at: &Location) -> Result<Value> {
        let (total, length) =
            (self.apply("aten.sum", [Value::Tensor(each)], at)?, self.ty(each).elements());
        let known = total.tensor().ok().and_then(|total| self.known(total));
        let room = match (known, self.limit_of_elements(source)) {
            (Some(total), _) => total.to_i64().max(0) as usize,
            (_, Some(most)) => most.saturating_mul(length),
            _ if length == 0 => 0,
            _ => REPEATS * length + SPARE,
        };
        self.apply("poptile.repeat_interleave", [Value::Tensor(each), room.into()], at)
    }
}

/// The arguments of these names, which are the op's first. One that is `None` is left out.
fn named<'a, const N: usize>(arguments: &'a Arguments, names: [&str; N]) -> [Option<&'a Value>; N] {
    std::array::from_fn(|position| {
        let by_name = arguments.iter().find(|(key, _)| *key == Some(names[position]));
        let found = by_name.or(arguments.get(position).filter(|(key, _)| key.is_none()));
        found.map(|(_, value)| value).filter(|value| !matches!(value, Value::None))
    })
}

/// An argument's value, if it is an integer that is known.
fn integer(value: Option<&Value>, default: i64) -> Option<i64> {
    match value {
        None => Some(default),
        Some(
            Value::Number(Scalar::Int(number)) | Value::Boxed { number: Scalar::Int(number), .. },
        ) => Some(*number),
        _ => None,
    }
}
