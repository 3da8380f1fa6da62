//! The sizes that depend on data, as formulas of counts, and the numbers that are computed from them.

use std::collections::HashMap;

use poptile_graph::{
    Argument, DType, FromAttribute, Location, Result, Scalar, ValueId, ensure, unsupported,
};
use poptile_ir::counted::{Count, Size};

use super::{Arguments, Recorder, Value, needed_sooner};

/// A size among a call's arguments: the position of its argument, and its item if that is a list.
type SizeArgument = (usize, Option<usize>, Size);

#[derive(Default)]
pub(super) struct Sizes {
    pub counts: Vec<Count>,
    /// Of the tensors that have a counted axis.
    of_tensors: HashMap<ValueId, Vec<Size>>,
    /// Of the numbers on the tiles that are formulas of counts.
    of_numbers: HashMap<ValueId, Size>,
    /// The most that some other numbers on the tiles can be.
    limits: HashMap<ValueId, usize>,
}

impl Recorder<'_> {
    pub fn is_counted(&self, tensor: ValueId) -> bool {
        !self.sizes.of_tensors.is_empty()
            && self.sizes.of_tensors.contains_key(&self.identity(tensor))
    }

    /// The sizes of a tensor, which its type has only the capacities of.
    pub fn sizes_of(&self, tensor: ValueId) -> Vec<Size> {
        let shape = || self.ty(tensor).shape.iter().copied().map(Size::from).collect();
        self.sizes.of_tensors.get(&self.identity(tensor)).cloned().unwrap_or_else(shape)
    }

    /// Refuses `what` if any of the tensors has padding.
    pub fn ensure_fixed(&self, tensors: &[ValueId], what: &str) -> Result<()> {
        if tensors.iter().any(|&tensor| self.is_counted(tensor)) {
            return Err(unsupported!(
                "{what} needs a fixed shape, but this one depends on data; keep all the elements, \
                 and a mask"
            ));
        }
        Ok(())
    }

    /// Gives `tensor` these sizes, whose capacities are its shape.
    pub(super) fn set_sizes(&mut self, tensor: ValueId, sizes: Vec<Size>) {
        if sizes.iter().any(Size::is_counted) {
            self.sizes.of_tensors.insert(tensor, sizes);
        } else {
            self.sizes.of_tensors.remove(&tensor);
        }
    }

    pub(super) fn capacity(&self, size: &Size) -> usize {
        size.capacity(&self.sizes.counts)
    }

    /// A new count. `value` is an `i64` of rank 0 that nothing writes to, and is at most `capacity`.
    pub(super) fn new_count(&mut self, value: ValueId, capacity: usize) -> Size {
        self.sizes.counts.push(Count { value, capacity });
        let size = Size::count(self.sizes.counts.len() - 1);
        self.sizes.of_numbers.insert(value, size.clone());
        size
    }

    /// `tensor`, of which only the first `count` positions along each of `axes` hold elements.
    pub(super) fn select(
        &mut self,
        count: ValueId,
        tensors: &mut [ValueId],
        axes: &[(usize, usize)],
        at: &Location,
    ) -> Result<()> {
        let Some(&(first, axis)) = axes.first() else { return Ok(()) };
        let capacity = self.ty(tensors[first]).shape[axis];
        let known = if capacity == 0 { Some(Scalar::Int(0)) } else { self.known(count) };
        let size =
            known.map_or_else(|| self.new_count(count, capacity), |n| Size::number(n.to_i64()));
        for &(tensor, axis) in axes {
            let mut sizes = self.sizes_of(tensors[tensor]);
            if let Some(end) = known {
                let range = vec![Argument::named("dim", axis), Argument::named("end", end)];
                tensors[tensor] = self.emit("aten.slice", &[tensors[tensor]], range, at)?;
            }
            sizes[axis] = size.clone();
            self.set_sizes(tensors[tensor], sizes);
        }
        Ok(())
    }

    /// A size as a Python number.
    pub fn number_of(&mut self, size: &Size, at: &Location) -> Result<Value> {
        ensure!(
            size.counts().all(|count| count < self.sizes.counts.len()),
            "{size} is no size here"
        );
        let mut sum = None;
        for (counts, coefficient) in size.terms() {
            let counts =
                counts.iter().map(|&count| Value::Computed(self.sizes.counts[count].value));
            let is_needed = coefficient != 1 || counts.len() == 0;
            let mut factors: Vec<_> = counts.collect();
            factors.extend(is_needed.then_some(Value::Number(coefficient.into())));
            let first = factors.remove(0);
            let term = factors
                .into_iter()
                .try_fold(first, |x, y| self.apply("_operator.mul", [x, y], at))?;
            sum = Some(match sum {
                Some(sum) => self.apply("_operator.add", [sum, term], at)?,
                None => term,
            });
        }
        let mut number = sum.unwrap_or(0_usize.into());
        if size.divisor() > 1 {
            number = self.apply("_operator.floordiv", [number, size.divisor().into()], at)?;
        }
        if let Value::Computed(value) = number {
            self.sizes.of_numbers.insert(value, size.clone());
        }
        Ok(number)
    }

    /// The formula of an integer, if it has one.
    pub(super) fn formula(&self, number: &Value) -> Option<Size> {
        match *number {
            Value::Number(Scalar::Int(number))
            | Value::Boxed { number: Scalar::Int(number), .. } => Some(Size::number(number)),
            Value::Computed(value) => self.sizes.of_numbers.get(&value).cloned(),
            _ => None,
        }
    }

    /// The most that an integer can be, if that is known.
    pub(super) fn limit(&self, number: &Value) -> Option<usize> {
        let noted = if let Value::Computed(x) = number { self.sizes.limits.get(x) } else { None };
        self.formula(number).map(|size| self.capacity(&size)).or(noted.copied())
    }

    /// Notes what is known of `result`, which is the function `name` of these numbers.
    pub(super) fn note_arithmetic(&mut self, name: &str, arguments: &Arguments, result: ValueId) {
        let formulas: Vec<_> = arguments.iter().map(|(_, x)| self.formula(x)).collect();
        let formula = match (name, &formulas[..]) {
            ("Int" | "sym_int" | "NumToTensor" | "pos" | "ScalarImplicit", [x]) => x.clone(),
            ("add", [Some(x), Some(y)]) => Some(x.plus(y)),
            ("sub", [Some(x), Some(y)]) => Some(x.minus(y)),
            ("mul", [Some(x), Some(y)]) => Some(x.times(y)),
            _ => None,
        };
        if let Some(size) = formula.filter(|size| size.grows() && size.is_counted()) {
            self.sizes.of_numbers.insert(result, size);
            return;
        }
        let limits: Vec<_> = arguments.iter().map(|(_, x)| self.limit(x)).collect();
        let limit = match (name, &limits[..]) {
            ("add", &[Some(x), Some(y)]) => x.checked_add(y),
            ("mul", &[Some(x), Some(y)]) => x.checked_mul(y),
            ("floordiv" | "floor_divide", &[Some(x), Some(y)])
                if !matches!(arguments[1].1, Value::Computed(_)) =>
            {
                x.checked_div(y)
            }
            ("sub" | "floordiv" | "Int" | "sym_int", &[x, ..]) | ("mod" | "remainder", &[_, x]) => {
                x
            }
            ("sym_max", &[Some(x), Some(y)]) => Some(x.max(y)),
            ("sym_min", _) => limits.into_iter().flatten().min(),
            _ => None,
        };
        self.note_limit(result, limit);
    }

    pub(super) fn note_limit(&mut self, number: ValueId, limit: Option<usize>) {
        if let Some(limit) =
            limit.filter(|&limit| limit <= 1 << 40 && self.ty(number).dtype == DType::I64)
        {
            self.sizes.limits.insert(number, limit);
        }
    }

    /// The most that an element of `tensor` is likely to be, from the op that made it. A later write
    /// may prove it wrong, so whatever relies on it must check.
    pub(super) fn limit_of_elements(&self, tensor: ValueId) -> Option<usize> {
        let node = self.graph.producer(self.current(tensor))?;
        let x = *node.operands.first()?;
        match node.op.overload.schema.name {
            "sum" if self.ty(x).dtype == DType::Bool => Some(self.ty(x).elements()),
            "count_nonzero" => Some(self.ty(x).elements()),
            "clamp" | "clamp_max" | "clip" => usize::from_attribute(node.op.value("max")?),
            _ => None,
        }
    }

    /// A number on the tiles as a size. The call fails if it is none.
    fn size_of_number(&mut self, value: ValueId, at: &Location) -> Result<Size> {
        let number = Value::Computed(value);
        if let Some(size) = self.formula(&number) {
            if size.may_be_negative() {
                self.check_between(&number, self.capacity(&size), at)?;
            }
            return Ok(size);
        }
        let limit = self.limit(&number).ok_or_else(needed_sooner)?;
        self.check_between(&number, limit, at)?;
        // The check may lie in a branch, so other uses of the number make their own.
        let count = self.converted(self.current(value), DType::I64, at)?;
        Ok(self.new_count(count, limit))
    }

    fn check_between(&mut self, number: &Value, limit: usize, at: &Location) -> Result<()> {
        let low = self.apply("_operator.ge", [number.clone(), 0_usize.into()], at)?;
        let high = self.apply("_operator.le", [number.clone(), limit.into()], at)?;
        let holds = self.apply("_operator.and_", [low, high], at)?;
        self.check(&holds, &format!("a size that depends on the data is not from 0 to {limit}"), at)
    }

    /// The arguments with its capacity for each number on the tiles, and those numbers as sizes.
    pub(super) fn with_capacities<'k>(
        &mut self,
        arguments: &Arguments<'k>,
        at: &Location,
    ) -> Result<(Box<Arguments<'k>>, Vec<SizeArgument>)> {
        let (mut arguments, mut sizes) = (arguments.to_vec(), Vec::new());
        for (position, (_, argument)) in arguments.iter_mut().enumerate() {
            let numbers: Vec<_> = match argument {
                Value::List(items) => (0..).map(Some).zip(items).collect(),
                number => vec![(None, number)],
            };
            for (item, number) in numbers {
                if let Value::Computed(value) = *number {
                    let size = self.size_of_number(value, at)?;
                    // Unlike 0 and 1, this cannot pass for a `bool`.
                    *number = self.capacity(&size).max(2).into();
                    sizes.push((position, item, size));
                }
            }
        }
        Ok((arguments.into(), sizes))
    }
}
