//! Ops on tensors whose sizes depend on data.
//!
//! Such a tensor is recorded with its padding, and the recorder keeps a formula of counts for each of
//! its sizes. An op that takes one, or takes such a size as an argument, is given those formulas.

use std::collections::{BTreeSet, HashMap};

use poptile_graph::{
    Argument, Attribute, DType, Location, Operation, Result, ValueId, ensure, invalid, unsupported,
};
use poptile_ir::counted::{CountOutput, Size};

use super::Recorder;
use crate::AtenOp;
use crate::ops::{self, Counted, Outcome, Place, Sketch};

/// An op with its counted sizes.
struct Form {
    op: AtenOp,
    /// The last are the counts.
    operands: Vec<ValueId>,
    /// The recorder's position of each of those.
    counts: Vec<usize>,
    sketch: Sketch,
}

impl Recorder<'_> {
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
            operands.push(self.length_on_tiles(&sizes[axis], at)?);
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
        let mut form = self.form(&op, operands, &sizes);
        // A size may equal another in fact where no one count makes it so, as a sum of two may. The op
        // then needs that of the whole formula, which asks less than it would of the parts.
        let has_parts = |size: &Size| size.counts().nth(1).is_some();
        let is_doubtful = form.as_ref().map_or_else(
            |_| sizes.iter().any(|(_, size)| !self.is_count(size)),
            |form| form.sketch.has_check() && sizes.iter().any(|(_, size)| has_parts(size)),
        );
        if is_doubtful {
            let sizes = self.as_counts(sizes, at)?;
            form = self.form(&op, operands, &sizes).or(form);
        }
        let Form { op, operands, counts, sketch } =
            form.map_err(|error| error.at(&at.within(&op.name())))?;
        let Outcome { selected, sizes, .. } = sketch.outcome;
        let mut results = self.add_updating(op, &operands, at)?;
        for (&result, sizes) in results.iter().zip(sizes) {
            let sizes = sizes.iter().map(|size| size.with(|count| Size::count(counts[count])));
            self.set_sizes(result, sizes.collect());
        }
        if let Some(count) = results.pop_if(|_| !selected.is_empty()) {
            self.select(count, &mut results, &selected, at)?;
        }
        Ok(results)
    }

    fn form(&self, op: &AtenOp, operands: &[ValueId], sizes: &[(Place, Size)]) -> Result<Form> {
        let counts =
            Vec::from_iter(BTreeSet::from_iter(sizes.iter().flat_map(|(_, size)| size.counts())));
        let renamed =
            |size: &Size| size.with(|count| Size::count(counts.partition_point(|&x| x < count)));
        let counted = Counted {
            capacities: counts.iter().map(|&count| self.sizes.counts[count].capacity).collect(),
            sizes: sizes.iter().map(|(place, size)| (*place, renamed(size))).collect(),
        };
        let op = AtenOp { counted: (!counts.is_empty()).then(|| counted.into()), ..op.clone() };
        let values = counts.iter().map(|&count| self.current(self.sizes.counts[count].value));
        let operands: Vec<_> = operands.iter().copied().chain(values).collect();
        let sketch =
            Sketch::of(&op.functional().unwrap_or(op.clone()), &self.graph.types(&operands))?;
        Ok(Form { op, operands, counts, sketch })
    }

    /// An `i64` scalar that holds what `size` comes to in a call.
    fn length_on_tiles(&mut self, size: &Size, at: &Location) -> Result<ValueId> {
        let number = self.number_of(size, at)?;
        self.number_as(&number, DType::I64, at)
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
                let value = self.length_on_tiles(size, at)?;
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
                lengths.push((CountOutput { output, axis }, self.length_on_tiles(size, at)?));
            }
        }
        for (what, length) in lengths {
            self.graph.add_output(Some(what.to_string()), length);
        }
        Ok(())
    }
}
