//! The text of a plan. `docs/stages.md` explains how to read it.

use std::fmt::{Display, Formatter, Result};

use poptile_graph::text::{Name, Style, join};
use poptile_graph::{Dims, View};
use poptile_ipu::{StepKind, VariableId};

use crate::plan::{ChipPlan, KernelCall, Operand, Plan, PlannedOp, Work};

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter) -> Result {
        for (ipu, chip) in self.chips.iter().enumerate() {
            writeln!(f, "plan of ipu {ipu} {{")?;
            chip.variables.iter().try_for_each(|it| writeln!(f, "  {}", it.declaration()))?;
            chip.write(f, &chip.ops, "  ")?;
            writeln!(f, "}}")?;
        }
        Ok(())
    }
}

impl ChipPlan {
    fn write(&self, f: &mut Formatter, ops: &[PlannedOp], indent: &str) -> Result {
        for PlannedOp { work, location } in ops {
            let (head, bodies) = match work {
                Work::Kernel(call) => (self.kernel(call), vec![]),
                Work::Step(step) => (self.step(step), vec![]),
                Work::Update { stores, .. } => {
                    let stores = stores.iter().map(|store| self.step(&store.kind));
                    (format!("update: {}", join(stores, "; ")), vec![])
                }
                Work::Repeat { count, body } => (format!("repeat {count}"), vec![body]),
                Work::While { condition, body } => {
                    (format!("while {}", self.name(*condition)), vec![body])
                }
                Work::When { rounds, body } => (rounds.to_string(), vec![body]),
                Work::Call { function, body } => (format!("call {}", Name(function)), vec![body]),
                Work::Entry { name, body } => (format!("entry {}", Name(name)), vec![body]),
                Work::If { condition, then, otherwise } => {
                    (format!("if {}", self.name(*condition)), vec![then, otherwise])
                }
            };
            write!(f, "{indent}{head}{}", Style::default().place(location))?;
            for (position, body) in bodies.into_iter().enumerate() {
                writeln!(f, "{} {{", if position == 0 { "" } else { " else" })?;
                self.write(f, body, &format!("{indent}  "))?;
                write!(f, "{indent}}}")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }

    fn kernel(&self, call: &KernelCall) -> String {
        let KernelCall { kernel, split, operands, output, accumulates, .. } = call;
        let operand = |Operand { variable, view, fill, .. }: &Operand| {
            let is_whole = *view == View::contiguous(&self[*variable].ty.shape);
            let view =
                if is_whole { String::new() } else { format!(" as {}", Dims(&view.shape())) };
            format!("{}{view}{}", self.name(*variable), if fill.is_some() { " padded" } else { "" })
        };
        let (output, operands) = (self.name(*output), join(operands.iter().map(operand), ", "));
        format!(
            "{output} {} {kernel}({operands}) over {} in {}",
            if *accumulates { "+=" } else { "=" },
            Dims(&split.extents),
            Dims(&split.block)
        )
    }

    fn step(&self, step: &StepKind) -> String {
        let [written, read] = [step.writes(), step.reads()]
            .map(|ids| join(ids.into_iter().map(|id| self.name(id)), ", "));
        format!("{written}{}{}({read})", if written.is_empty() { "" } else { " = " }, step.name())
    }

    fn name(&self, id: VariableId) -> String {
        format!("%{}", Name(&self[id].name))
    }
}
