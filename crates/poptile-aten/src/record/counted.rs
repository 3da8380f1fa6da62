//! Tensors and numbers whose sizes depend on data.
//!
//! Such a tensor is recorded with its padding, and the recorder keeps a formula of counts for each of
//! its sizes. An op that takes one, or takes such a size as an argument, is given those formulas.

use std::collections::HashMap;

use poptile_graph::{
    Argument, Attribute, DType, FromAttribute, Location, Operation, Result, Scalar, ValueId,
    ensure, invalid, unsupported,
};
use poptile_ir::counted::{Count, CountOutput, Size};

use super::{Arguments, Recorder, Value, needed_sooner};
use crate::AtenOp;
use crate::ops::{self, Counted, Outcome, Place, Sketch};

#[derive(Default)]
pub(super) struct Sizes {
    counts: Vec<Count>,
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
    fn new_count(&mut self, value: ValueId, capacity: usize) -> Size {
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
        Ok(self.new_count(self.current(value), limit))
    }

    fn check_between(&mut self, number: &Value, limit: usize, at: &Location) -> Result<()> {
        let low = self.apply("_operator.ge", [number.clone(), 0_usize.into()], at)?;
        let high = self.apply("_operator.le", [number.clone(), limit.into()], at)?;
        let holds = self.apply("_operator.and_", [low, high], at)?;
        self.check(&holds, &format!("a size that depends on the data is not from 0 to {limit}"), at)
    }

    /// The arguments with its capacity for each number on the tiles, and those numbers as sizes. Each
    /// has the position of its argument, and its item if that is a list.
    pub(super) fn with_capacities<'k>(
        &mut self,
        arguments: &Arguments<'k>,
        at: &Location,
    ) -> Result<(Vec<(Option<&'k str>, Value)>, Vec<(usize, Option<usize>, Size)>)> {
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
        Ok((arguments, sizes))
    }

    /// Adds `op`, which may take or give counted axes. `numbers` are the sizes among its arguments.
    pub(super) fn add_counted(
        &mut self,
        op: AtenOp,
        operands: &[ValueId],
        numbers: Vec<(Place, Size)>,
        at: &Location,
    ) -> Result<Vec<ValueId>> {
        if op.aliasing().addresses_memory() || op.is_resize() {
            self.ensure_fixed(operands, "an op that addresses memory")?;
            ensure!(numbers.is_empty(), "an op that addresses memory needs fixed sizes");
        }
        let target = op.subject().filter(|_| op.is_in_place).map(|subject| operands[subject]);
        if op.is_in_place && op.aliasing().is_view() {
            let target = target.ok_or_else(|| invalid!("has no in-place form"))?;
            if self.graph.as_input(target).is_some() {
                return Err(unsupported!("changes the shape of an input or a weight in place"));
            }
            let view = self.add_counted(op.pure(), operands, numbers, at)?;
            return self.reshape_in_place(target, view[0]).map(|()| view);
        }
        let mut sizes = numbers;
        for (operand, &value) in operands.iter().enumerate() {
            let axes = self.sizes_of(value).into_iter().enumerate().filter(|(_, x)| x.is_counted());
            sizes.extend(axes.map(|(axis, size)| (Place::Axis { operand, axis }, size)));
        }
        let results = self.add_pure(op.pure(), operands, sizes, at)?;
        let Some(target) = target else { return Ok(results) };
        let [result] = results[..] else { return Err(invalid!("has no in-place form")) };
        let (from, to) = (self.ty(result), self.ty(target));
        let converts = ops::can_cast(from.dtype, to.dtype) && from.rank() == to.rank();
        ensure!(converts, "gives {from}, which cannot be written to {to}");
        self.write(target, result, at).map(|result| vec![result])
    }

    /// Writes the elements of `value` to those of `target`, and leaves its padding as it is.
    pub(super) fn write(
        &mut self,
        target: ValueId,
        mut value: ValueId,
        at: &Location,
    ) -> Result<ValueId> {
        let (sizes, dtype) = (self.sizes_of(target), self.ty(target).dtype);
        if self.sizes_of(value) != sizes || self.ty(value).dtype != dtype {
            let copy = AtenOp::on_operands("aten.copy", 2, Vec::new())?;
            value = self.add_counted(copy, &[target, value], Vec::new(), at)?[0];
        }
        if self.is_counted(target) {
            value = self.overlay(target, value, &sizes, at)?;
        }
        self.emit("aten.copy_", &[target, value], Vec::new(), at)
    }

    /// `base`, with `value` over the part that has these sizes.
    fn overlay(
        &mut self,
        base: ValueId,
        value: ValueId,
        sizes: &[Size],
        at: &Location,
    ) -> Result<ValueId> {
        let axes: Vec<_> = (0..sizes.len()).filter(|&axis| sizes[axis].is_counted()).collect();
        let mut operands = vec![base, value];
        for &axis in &axes {
            let length = self.number_of(&sizes[axis], at)?;
            operands.push(self.number_as(&length, DType::I64, at)?);
        }
        let lengths = Attribute::List((2..operands.len()).map(Attribute::Operand).collect());
        let op = AtenOp::on_operands(
            "poptile.overlay",
            2,
            vec![Argument::positional(lengths), Argument::positional(axes)],
        )?;
        Ok(self.graph.add_node(op, &operands, Vec::new(), at.clone())?[0])
    }

    /// Adds an op that writes to nothing but running statistics, with these counted sizes.
    pub(super) fn add_pure(
        &mut self,
        op: AtenOp,
        operands: &[ValueId],
        sizes: Vec<(Place, Size)>,
        at: &Location,
    ) -> Result<Vec<ValueId>> {
        let mut own: Vec<_> = sizes.iter().flat_map(|(_, size)| size.counts()).collect();
        own.sort_unstable();
        own.dedup();
        let renamed =
            |size: &Size| size.with(|count| Size::count(own.partition_point(|&x| x < count)));
        let counted = Counted {
            capacities: own.iter().map(|&count| self.sizes.counts[count].capacity).collect(),
            sizes: sizes.iter().map(|(place, size)| (*place, renamed(size))).collect(),
        };
        let counted_op =
            AtenOp { counted: (!own.is_empty()).then(|| counted.into()), ..op.clone() };
        let counts = own.iter().map(|&count| self.current(self.sizes.counts[count].value));
        let all: Vec<_> = operands.iter().copied().chain(counts).collect();
        let sketch = Sketch::of(
            &counted_op.functional().unwrap_or(counted_op.clone()),
            &self.graph.types(&all),
        );
        let Outcome { selected, sizes: result_sizes, .. } = match sketch {
            Ok(sketch) => sketch.outcome,
            // Two sizes may be equal in fact, where no counts make their formulas so.
            Err(error) if sizes.iter().any(|(_, size)| !self.is_count(size)) => {
                let sizes = self.as_counts(sizes, at)?;
                return self.add_pure(op, operands, sizes, at).map_err(|_| error);
            }
            Err(error) => return Err(error.at(&at.within(&op.name()))),
        };
        let mut results = self.add_updating(counted_op, &all, at)?;
        for (&result, sizes) in results.iter().zip(result_sizes) {
            let sizes = sizes.iter().map(|size| size.with(|count| Size::count(own[count])));
            self.set_sizes(result, sizes.collect());
        }
        if let Some(count) = results.pop_if(|_| !selected.is_empty()) {
            self.select(count, &mut results, &selected, at)?;
        }
        Ok(results)
    }

    fn is_count(&self, size: &Size) -> bool {
        size.counts().next().is_some_and(|count| *size == Size::count(count))
    }

    /// The same sizes, with a count of its own for each formula.
    fn as_counts(
        &mut self,
        mut sizes: Vec<(Place, Size)>,
        at: &Location,
    ) -> Result<Vec<(Place, Size)>> {
        let mut counts = HashMap::new();
        for (_, size) in &mut sizes {
            if !self.is_count(size) && !counts.contains_key(size) {
                let number = self.number_of(size, at)?;
                let value = self.number_as(&number, DType::I64, at)?;
                counts.insert(size.clone(), self.new_count(value, self.capacity(size)));
            }
            *size = counts.get(size).unwrap_or(size).clone();
        }
        Ok(sizes)
    }

    /// Puts zeros in the padding of the graph's outputs, and adds the lengths of their counted axes.
    pub(super) fn add_counts(&mut self) -> Result<()> {
        let (mut lengths, at) = (Vec::new(), &Location::default());
        for (output, old) in self.graph.take_outputs().into_iter().enumerate() {
            let (sizes, mut value) = (self.sizes_of(old.value), old.value);
            if self.is_counted(value) {
                let zeros = self.zeros(&self.ty(value).clone())?;
                value = self.overlay(zeros, value, &sizes, at)?;
            }
            self.graph.add_output(old.name, value);
            for (axis, size) in sizes.iter().enumerate().filter(|(_, size)| size.is_counted()) {
                let length = self.number_of(size, at)?;
                lengths
                    .push((CountOutput { output, axis }, self.number_as(&length, DType::I64, at)?));
            }
        }
        for (what, length) in lengths {
            self.graph.add_output(Some(what.to_string()), length);
        }
        Ok(())
    }
}
