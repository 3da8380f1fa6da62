//! The loop of a pipeline. In each round, every stage takes the batch that the stage before has just
//! left.
//!
//! Chips that share a stage also trade values within the round. All chips meet for that, so the round
//! is cut into turns, with a meeting after each.

use std::collections::HashMap;

use poptile_graph::{Result, ensure};
use poptile_ipu::{Link, Message, Rounds};

use super::Call;
use super::sections::Section;
use crate::plan::{PlannedOp, Work};

/// What one chip does up to a meeting, and its part in that.
#[derive(Clone, Default)]
struct Turn {
    ops: Vec<PlannedOp>,
    link: Link,
}

impl Call<'_> {
    pub(super) fn pipeline(&mut self, sections: &[Section]) -> Result<()> {
        let count = self.periods.inner;
        let depth = sections.last().map_or(0, |stage| stage.index);
        ensure!(count.checked_add(depth).is_some(), "a call has too many batches");
        self.repeat(count + depth, |call| {
            let turns = call.turns(sections)?;
            let onwards =
                Vec::from_iter(call.chips.iter_mut().map(|it| std::mem::take(&mut it.link)));
            let last = turns.len() - 1;
            for (at, turn) in turns.into_iter().enumerate() {
                for (chip, Turn { ops, link }) in call.chips.iter_mut().zip(turn) {
                    chip.walker.planner.chip.ops.extend(ops);
                    chip.link = link;
                }
                if at < last {
                    call.meet();
                }
            }
            // What goes to other stages waits for the meeting that ends the round.
            for (chip, Link { sends, receives }) in call.chips.iter_mut().zip(onwards) {
                chip.link.sends.extend(sends);
                chip.link.receives.extend(receives);
            }
            Ok(())
        })
    }

    /// Plans the sections, and gives each chip's part in each turn. The chips' own links are left with
    /// the messages between stages.
    fn turns(&mut self, sections: &[Section]) -> Result<Vec<Vec<Turn>>> {
        let (width, count) = (self.options.width(), self.periods.inner);
        let empty = vec![Turn::default(); self.chips.len()];
        // A stage starts in the turn in which the one before it on the same chips has ended.
        let (mut turns, mut starts) = (vec![empty.clone()], HashMap::new());
        for stage in sections.chunk_by(|a, b| a.index == b.index) {
            let row = stage[0].ipu / width;
            let start = starts.entry(row).or_insert(0);
            let first = std::mem::replace(start, *start + stage[stage.len() - 1].meetings);
            turns.resize(turns.len().max(*start + 1), empty.clone());
            for (at, section) in stage.iter().enumerate() {
                let (ipu, turn) = (section.ipu, &mut turns[first + section.meetings]);
                let planner = &mut self.chips[ipu].walker.planner;
                let (open, rounds) =
                    (planner.open(), Rounds { first: section.index, step: 1, count });
                planner.stage = Some(section.index);
                self.section(section)?;
                if stage[at + 1..].iter().all(|later| later.ipu != ipu) {
                    self.update(ipu, None)?;
                }
                let planner = &mut self.chips[ipu].walker.planner;
                planner.close(open, |body| Work::When { rounds, body });
                planner.stage = None;
                turn[ipu].ops.extend(planner.chip.ops.pop());
                for (chip, own) in
                    self.chips.iter_mut().zip(turn.iter_mut()).skip(row * width).take(width)
                {
                    let (from, to) = (&mut chip.link, &mut own.link);
                    to.sends.extend(from.sends.extract_if(.., |it| is_within(it, row, width)));
                    to.receives
                        .extend(from.receives.extract_if(.., |it| is_within(it, row, width)));
                }
            }
        }
        Ok(turns)
    }
}

fn is_within<End>(message: &Message<End>, row: usize, width: usize) -> bool {
    message.peer / width == row
}
