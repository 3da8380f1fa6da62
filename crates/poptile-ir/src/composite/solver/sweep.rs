//! The loops that the factorizations share.
//!
//! A loop's shapes are the same in each round, so the rows that are done are masked rather than cut
//! off. Each row has a *depth*: how far it lies below the diagonal element of the current column.
//!
//! Larger matrices go in panels of columns. Only the panel is updated for each column, and the rest
//! once for each panel, by products.

use poptile_graph::{Range, Result, ValueId};

use super::matrices::{block, numbers, sizes};
use super::orientation::Orientation;
use crate::BinaryOp::{Add, Equal, Sub};
use crate::composite::Indexing;
use crate::{Builder, LoopInputs, LoopOutputs, Pads, ReduceOp};

/// The most columns of a panel. Matrices of up to twice as many are one panel.
const PANEL: usize = 32;

/// What the step for one column is given, as it lies within the loop.
pub(super) struct Column {
    /// This column and those after it.
    pub panel: ValueId,
    pub column: ValueId,
    pub depths: ValueId,
    /// The axis of the rows.
    pub rows: usize,
    /// The axis of the columns.
    columns: usize,
}

impl Column {
    /// The row of `x` whose depth is 0, or zeros if there is none.
    pub fn pick(&self, b: &mut Builder, x: ValueId, depths: ValueId) -> Result<ValueId> {
        // In the shape of `x`, the comparison needs no vertex of its own.
        let depths = b.broadcast(depths, &b.shape(x))?;
        let is_diagonal = b.with(Equal, depths, 0)?;
        let alone = b.only_where(is_diagonal, x)?;
        b.reduce(ReduceOp::Sum, alone, &[self.rows])
    }

    /// The element of a row of the panel that is in this column.
    pub fn head(&self, b: &mut Builder, row: ValueId) -> Result<ValueId> {
        b.slice(row, self.columns, Range::dense(0, 1))
    }
}

/// What that step gives.
pub(super) struct Step {
    /// The panel loses the product of this column and this row.
    pub change: [ValueId; 2],
    /// The finished column.
    pub column: ValueId,
    /// The depths, after any swap of rows.
    pub depths: ValueId,
    /// One number for each matrix, such as its pivot.
    pub note: ValueId,
}

/// Finished columns.
pub(super) struct Swept {
    pub columns: ValueId,
    /// The depths below the first of those columns, after all swaps.
    pub depths: ValueId,
    /// The note of each column, `[count, 1, columns]`.
    pub notes: ValueId,
}

impl Swept {
    /// The depth of each element in its own column.
    pub fn own_depths(&self, b: &mut Builder) -> Result<ValueId> {
        let column = numbers(b, b.size(self.columns, 2)?, 2)?;
        b.sub(self.depths, column)
    }
}

/// A factorization. Both parts must be harmless for columns of zeros, which pad the last panel.
pub(super) struct Method {
    pub step: fn(&mut Builder, &Column) -> Result<Step>,
    /// What whole matrices lose for a finished panel.
    pub change: fn(&mut Builder, ValueId, &Swept) -> Result<ValueId>,
    /// Whether it swaps rows, so that each matrix has depths of its own.
    pub swaps: bool,
}

/// Goes through all columns of matrices that have elements, and no more columns than rows.
pub(super) fn sweep(b: &mut Builder, x: ValueId, method: &Method) -> Result<Swept> {
    let [count, rows, columns] = sizes(b, x)?;
    let depths = numbers(b, rows, 1)?;
    let depths = b.broadcast(depths, &[if method.swaps { count } else { 1 }, rows, 1])?;
    if columns <= 2 * PANEL {
        return sweep_panel(b, x, depths, method);
    }
    let panels = columns.div_ceil(PANEL);
    let width = columns.div_ceil(panels);
    let padded = b.pad(x, Pads(vec![[0, panels * width - columns]]), 0)?;
    let operands =
        LoopInputs { carried: &[padded, depths], fixed: &[], scanned: &[b.iota(panels)?] };
    let results = b.repeat(panels, false, operands, |b, round| {
        let matrices = round.carried[0];
        let cut = b.regroup(matrices, 2..3, &[panels, width])?;
        let panel = b.op(Indexing::Gather { axis: 2 }, &[cut, round.scanned[0]])?;
        let swept = sweep_panel(b, panel, round.carried[1], method)?;
        let change = (method.change)(b, matrices, &swept)?;
        let carried = vec![b.sub(matrices, change)?, b.with(Sub, swept.depths, width as i64)?];
        Ok(LoopOutputs { carried, stacked: vec![swept.columns, swept.notes] })
    })?;
    let mut side_by_side = |items: ValueId, rows: usize| {
        let x = b.transpose(items, &[1, 2, 0, 3])?;
        let x = b.regroup(x, 2..4, &[panels * width])?;
        block(b, x, 0..rows, 0..columns)
    };
    Ok(Swept {
        columns: side_by_side(results.stacked[0], rows)?,
        notes: side_by_side(results.stacked[1], 1)?,
        depths: b.with(Add, results.carried[1], (panels * width) as i64)?,
    })
}

/// The panel moves left by one column in each round, so the current one is always its first.
fn sweep_panel(b: &mut Builder, x: ValueId, depths: ValueId, method: &Method) -> Result<Swept> {
    // A panel is never wider than it is tall.
    let (width, layout) = (b.size(x, 2)?, Orientation { is_transposed: true });
    let (rows, columns) = (layout.axis(1), layout.axis(2));
    let carried = &[layout.turn(b, x)?, layout.turn(b, depths)?];
    let results =
        b.repeat(width, false, LoopInputs { carried, ..Default::default() }, |b, round| {
            let (panel, depths) = (round.carried[0], round.carried[1]);
            let column = b.slice(panel, columns, Range::dense(0, 1))?;
            let step = (method.step)(b, &Column { panel, column, depths, rows, columns })?;
            let change = b.mul(step.change[0], step.change[1])?;
            let updated = b.sub(panel, change)?;
            let rest = b.slice(updated, columns, Range::dense(1, width - 1))?;
            let pads = Pads((0..3).map(|axis| [0, usize::from(axis == columns)]).collect());
            let carried = vec![b.pad(rest, pads, 0)?, b.with(Sub, step.depths, 1)?];
            Ok(LoopOutputs { carried, stacked: vec![step.column, step.note] })
        })?;
    let depths = layout.turn(b, results.carried[1])?;
    Ok(Swept {
        columns: layout.stack(b, results.stacked[0], 2)?,
        notes: layout.stack(b, results.stacked[1], 2)?,
        depths: b.with(Add, depths, width as i64)?,
    })
}
