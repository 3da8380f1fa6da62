//! The masked forms of the ops that move elements. Each must leave a counted axis with its elements
//! first, which takes a gather wherever a view would put padding between them.

use poptile_graph::{DType, Range, Result, ValueId, ViewOp};

use super::masker::{Masker, Step};
use super::matching::no_masked_form;
use super::padded::{Padded, resized};
use super::size::Size;
use super::slicing::window;
use crate::BinaryOp::{And, Div, Equal, GreaterOrEqual, Less, Max, Mul, NotEqual, Rem};
use crate::composite::Indexing;
use crate::{Builder, CoreOp};

impl Masker<'_> {
    pub(super) fn movement(
        &mut self,
        b: &mut Builder,
        step: &Step,
        ops: [&CoreOp; 2],
    ) -> Result<Padded> {
        let x = &step.operands[0];
        match ops {
            [CoreOp::View(ViewOp::Reshape(_)), _] => self.reshape(b, x, step.shapes[0]),
            [CoreOp::View(ViewOp::Broadcast(_)), _] => {
                let sizes = self.sizes(b, step.shapes[0])?;
                Ok(Padded { value: b.broadcast(x.value, &self.capacities(&sizes))?, sizes })
            }
            [CoreOp::View(ViewOp::Slice(first)), CoreOp::View(ViewOp::Slice(second))] => {
                let mut ranges = first.iter().zip(second).enumerate();
                ranges.try_fold(x.clone(), |x, (axis, (&a, &c))| self.slice(b, x, axis, [a, c]))
            }
            [CoreOp::View(ViewOp::Reverse(axes)), _] => {
                axes.iter().try_fold(x.clone(), |x, &axis| self.reverse(b, x, axis))
            }
            [CoreOp::Concat { axis }, _] => self.concat(b, step.operands, *axis),
            [CoreOp::UpdateSlice { ranges: first }, CoreOp::UpdateSlice { ranges: second }] => {
                self.update(b, x, step.operands[1].value, [first, second])
            }
            _ => Err(no_masked_form()),
        }
    }

    /// The start and the size of a range, and its step. The call fails unless it is on the axis.
    fn range(
        &mut self,
        b: &mut Builder,
        length: &Size,
        [first, second]: [Range; 2],
    ) -> Result<(Size, Size, usize)> {
        if first.step != second.step {
            return Err(no_masked_form());
        }
        let start = self.size(b, [first.start, second.start])?;
        let size = self.size(b, [first.size, second.size])?;
        if first.size > 0 {
            let last = start.plus(&size.minus(&1.into()).times(&first.step.into()));
            self.require(b, &length.minus(&last).minus(&1.into()))?;
        }
        Ok((start, size, first.step))
    }

    fn slice(
        &mut self,
        b: &mut Builder,
        mut x: Padded,
        axis: usize,
        ranges: [Range; 2],
    ) -> Result<Padded> {
        let (start, size, step) = self.range(b, &x.sizes[axis], ranges)?;
        let room = size.capacity(self.counts);
        x.value = if start.is_counted() {
            let start = self.build(b, &start)?;
            window(b, x.value, axis, start, [room, step])?
        } else {
            let start = if room == 0 { 0 } else { ranges[0].start };
            b.slice(x.value, axis, Range { start, size: room, step })?
        };
        x.sizes[axis] = size;
        Ok(x)
    }

    fn reverse(&mut self, b: &mut Builder, x: Padded, axis: usize) -> Result<Padded> {
        if !x.sizes[axis].is_counted() {
            return Ok(x.with(b.view(x.value, ViewOp::Reverse(vec![axis]))?));
        }
        let last = self.build(b, &x.sizes[axis].minus(&1.into()))?;
        let positions = b.iota(b.size(x.value, axis)?)?;
        let positions = b.sub(last, positions)?;
        Ok(x.with(picked(b, x.value, axis, positions)?))
    }

    /// Each position skips the padding of the operands that end before it.
    fn concat(&mut self, b: &mut Builder, parts: &[Padded], axis: usize) -> Result<Padded> {
        let values: Vec<_> = parts.iter().map(|x| x.value).collect();
        let mut joined = parts[0].with(b.op(CoreOp::Concat { axis }, &values)?);
        joined.sizes[axis] = parts.iter().fold(0.into(), |sum: Size, x| sum.plus(&x.sizes[axis]));
        let room = joined.sizes[axis].capacity(self.counts);
        let (mut end, mut positions, mut sources) = (Size::number(0), None, None);
        for part in &parts[..parts.len() - 1] {
            let size = &part.sizes[axis];
            end = end.plus(size);
            if size.is_counted() {
                let own = *positions.get_or_insert(b.iota(room)?);
                let gap = Size::from(b.size(part.value, axis)?).minus(size);
                let (end, gap) = (self.build(b, &end)?, self.build(b, &gap)?);
                let is_after = b.binary(GreaterOrEqual, own, end)?;
                let skipped = b.only_where(is_after, gap)?;
                sources = Some(b.add(sources.unwrap_or(own), skipped)?);
            }
        }
        let value = sources.map_or(Ok(joined.value), |at| picked(b, joined.value, axis, at))?;
        Ok(joined.with(resized(b, value, &self.capacities(&joined.sizes))?))
    }

    /// Each position of `x` takes the nearest element of the update, if it is within the ranges.
    fn update(
        &mut self,
        b: &mut Builder,
        x: &Padded,
        mut update: ValueId,
        ranges: [&[Range]; 2],
    ) -> Result<Padded> {
        let mut is_inside = b.scalar(true, DType::Bool)?;
        for (axis, length) in x.sizes.iter().enumerate() {
            let (start, size, step) = self.range(b, length, ranges.map(|ranges| ranges[axis]))?;
            if size == *length {
                continue;
            }
            if b.size(update, axis)? == 0 {
                return Ok(x.clone());
            }
            let (positions, start) = (b.iota(b.size(x.value, axis)?)?, self.build(b, &start)?);
            let offsets = b.sub(positions, start)?;
            let (turns, size) = (b.with(Div, offsets, step as i64)?, self.build(b, &size)?);
            let turns = b.with(Max, turns, 0)?;
            let reached = b.with(Mul, turns, step as i64)?;
            let (is_hit, is_early) =
                (b.binary(Equal, reached, offsets)?, b.binary(Less, turns, size)?);
            let flags = b.binary(And, is_hit, is_early)?;
            let flags = b.along(flags, x.value, axis)?;
            is_inside = b.binary(And, is_inside, flags)?;
            update = picked(b, update, axis, turns)?;
        }
        Ok(x.with(b.select(is_inside, update, x.value)?))
    }

    /// The axes fall into groups that hold the same elements before and after. Each is done alone.
    fn reshape(&mut self, b: &mut Builder, x: &Padded, shapes: [&[usize]; 2]) -> Result<Padded> {
        let old: Vec<_> = x.sizes.iter().map(|size| self.samples(size)[0] as usize).collect();
        if old.contains(&0) {
            let sizes = self.sizes(b, shapes)?;
            return Ok(Padded { value: b.reshape(x.value, &self.capacities(&sizes))?, sizes });
        }
        let (mut sizes, mut flat, mut moves) = (Vec::new(), Vec::new(), Vec::new());
        for (from, to) in groups(&old, shapes[0]) {
            let from = &x.sizes[from];
            let to = self.group_sizes(b, from, shapes.map(|shape| &shape[to.clone()]))?;
            let rooms = [from, &to].map(|sizes| self.capacities(sizes).iter().product::<usize>());
            let is_view = is_dense(from) && is_dense(&to);
            if !is_view || rooms[0] != rooms[1] {
                let sources = if is_view { b.iota(rooms[1])? } else { self.sources(b, from, &to)? };
                moves.push((flat.len(), sources));
            }
            flat.push(rooms[0]);
            sizes.extend(to);
        }
        let mut value = if moves.is_empty() { x.value } else { b.reshape(x.value, &flat)? };
        for (axis, sources) in moves {
            value = picked(b, value, axis, sources)?;
        }
        Ok(Padded { value: b.reshape(value, &self.capacities(&sizes))?, sizes })
    }

    /// What a group's axes become. One of them may be what is left over, which must be whole.
    fn group_sizes(
        &mut self,
        b: &mut Builder,
        from: &[Size],
        to: [&[usize]; 2],
    ) -> Result<Vec<Size>> {
        let whole = Size::product(from);
        self.learn(&whole);
        let counted: Vec<_> = (0..to[0].len()).filter(|&axis| to[0][axis] != to[1][axis]).collect();
        let [axis] = counted[..] else { return self.sizes(b, to) };
        let unit = to[0].iter().product::<usize>() / to[0][axis];
        let mut sizes: Vec<_> = to[0].iter().copied().map(Size::from).collect();
        sizes[axis] = whole.over(unit);
        if sizes[axis].divisor() > whole.divisor() {
            let total = self.build(b, &whole)?;
            let rest = b.with(Rem, total, unit as i64)?;
            let is_ragged = b.with(NotEqual, rest, 0)?;
            b.check(
                is_ragged,
                &format!("the elements that the data leaves do not form rows of {unit}"),
            )?;
        }
        Ok(sizes)
    }

    /// For each position of a tensor of sizes `to`, that of its element in one of sizes `from`. Both
    /// are flat, with their padding.
    fn sources(&mut self, b: &mut Builder, from: &[Size], to: &[Size]) -> Result<ValueId> {
        let rooms = |sizes| Vec::from_iter(self.capacities(sizes).into_iter().map(Size::from));
        let (old, new) = (rooms(from), rooms(to));
        let mut positions = b.iota(self.capacities(to).iter().product())?;
        if !is_dense(to) {
            positions = self.rebased(b, positions, &new, to)?;
        }
        if is_dense(from) { Ok(positions) } else { self.rebased(b, positions, from, &old) }
    }

    /// Flat positions among sizes `from`, as those of the same coordinates among sizes `to`.
    fn rebased(
        &mut self,
        b: &mut Builder,
        mut rest: ValueId,
        from: &[Size],
        to: &[Size],
    ) -> Result<ValueId> {
        let mut sum = b.scalar(0, DType::I64)?;
        for axis in (0..from.len()).rev() {
            let mut coordinate = rest;
            if axis > 0 {
                let size = self.build(b, &from[axis])?;
                let size = b.with(Max, size, 1)?;
                (coordinate, rest) = (b.binary(Rem, rest, size)?, b.div(rest, size)?);
            }
            let stride = self.build(b, &Size::product(&to[axis + 1..]))?;
            let offset = b.mul(coordinate, stride)?;
            sum = b.add(sum, offset)?;
        }
        Ok(sum)
    }
}

/// The slices of `x` at `positions`. Those beyond the axis give padding.
fn picked(b: &mut Builder, x: ValueId, axis: usize, positions: ValueId) -> Result<ValueId> {
    let positions = b.clamp(positions, 0, b.size(x, axis)? as i64 - 1)?;
    b.op(Indexing::Gather { axis }, &[x, positions])
}

/// Whether all padding comes after all elements in row-major order.
fn is_dense(sizes: &[Size]) -> bool {
    !sizes.iter().skip_while(|&size| *size == 1.into()).skip(1).any(Size::is_counted)
}

type Axes = std::ops::Range<usize>;

/// The shortest runs of axes of two shapes that have equally many elements, none of which is 0.
fn groups(from: &[usize], to: &[usize]) -> Vec<(Axes, Axes)> {
    let (mut groups, mut start) = (Vec::new(), (0, 0));
    let elements = |shape: &[usize]| shape.iter().product::<usize>();
    for end in 0..=from.len() {
        let same =
            (start.1..=to.len()).rfind(|&other| elements(&to[..other]) == elements(&from[..end]));
        if let Some(other) = same {
            groups.push((start.0..end, start.1..other));
            start = (end, other);
        }
    }
    groups
}
