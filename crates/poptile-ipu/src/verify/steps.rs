//! Checks of what steps read and write.

use std::collections::HashSet;

use poptile_graph::{DType, Result, TensorType, ensure, invalid};
use poptile_kernels::Operand;

use crate::{
    Action, Compute, Contents, Delivery, HostCall, Port, Program, Slot, Transfer, Variable,
    VariableId,
};

pub(super) fn check(program: &Program) -> Result<()> {
    let mut checker = Checker {
        program,
        written: program.variables.iter().map(Variable::is_resident).collect(),
        open: Vec::new(),
        streamed: vec![false; program.inputs.len() + program.outputs.len()],
    };
    for (position, step) in program.steps.iter().enumerate() {
        checker
            .step(&step.action, program.steps[..position].last().map(|before| &before.action))
            .map_err(|error| error.context(format!("step {position}")).at(&step.location))?;
    }
    ensure!(checker.open.is_empty(), "a loop or branch has no end");
    let updated = &program.updated_inputs;
    let are_ports =
        updated.len() <= program.outputs.len() && updated.iter().all(|&i| i < program.inputs.len());
    ensure!(are_ports, "an updated input has no port");
    for (port, streamed) in program.outputs.iter().zip(&checker.streamed[program.inputs.len()..]) {
        port.ty.check_limits()?;
        ensure!(
            *streamed || port.ty.elements() == 0,
            "the output `{}` is never streamed",
            port.name
        );
    }
    Ok(())
}

struct Checker<'a> {
    program: &'a Program,
    /// For each variable, whether every path to this step writes it.
    written: Vec<bool>,
    open: Vec<Bracket>,
    /// For each input and then each output, whether it has a stream.
    streamed: Vec<bool>,
}

enum Bracket {
    /// With its count, and the sequences that it fills.
    Loop(usize, Vec<VariableId>),
    /// In the first branch, with what was written before it.
    Then(Vec<bool>),
    /// In the second branch, with what was written after the first.
    Else(Vec<bool>),
    Call,
}

impl Checker<'_> {
    fn step(&mut self, action: &Action, before: Option<&Action>) -> Result<()> {
        let program = self.program;
        let (reads, writes) = (action.reads(), action.writes());
        ensure!(
            reads.iter().chain(&writes).all(|id| id.0 < self.written.len()),
            "there is no such variable"
        );
        for &id in &reads {
            ensure!(self.written[id.0], "%{} is read before it is written", program[id].name);
        }
        let mut touched: HashSet<_> = reads.into_iter().collect();
        for id in writes {
            let Variable { name, contents, .. } = &program[id];
            ensure!(touched.insert(id), "%{name} is written, and used again in the same step");
            ensure!(!matches!(contents, Contents::Constant(..)), "the constant %{name} is written");
            self.written[id.0] |= !matches!(action, Action::Put(_));
        }

        match action {
            Action::Exchange(deliveries) => deliveries.iter().try_for_each(|d| self.delivery(d))?,
            Action::Compute(compute) => {
                self.compute(compute)?;
                let tiles = |compute: &Compute| program[compute.output].layout.tile_range();
                let follows =
                    matches!(before, Some(Action::Compute(b)) if tiles(b) == tiles(compute));
                ensure!(follows || !compute.is_fused, "there are no vertices to fuse it into");
            }
            Action::Call { .. } => self.open.push(Bracket::Call),
            Action::Take(slot) => _ = self.slot(slot)?,
            Action::Put(slot) => self.slot(slot)?.push(slot.sequence),
            Action::StreamIn { input, to, mapping } => {
                let part = self.part(program.inputs.get(*input), *input)?;
                super::memory::check_upload(&part, mapping, &program[*to].ty)?;
            }
            Action::StreamOut { output, transfer } => {
                let part =
                    self.part(program.outputs.get(*output), program.inputs.len() + output)?;
                self.download(transfer, &part)?;
            }
            Action::HostCall(HostCall { arguments, results, .. }) => {
                for (ty, transfer) in arguments {
                    ty.check_limits()?;
                    ensure!(transfer.is_some() || ty.elements() == 0, "an argument is never sent");
                    transfer.iter().try_for_each(|transfer| self.download(transfer, ty))?;
                }
                let suits =
                    |(ty, to): &(_, Option<VariableId>)| to.is_none_or(|to| program[to].ty == *ty);
                ensure!(results.iter().all(suits), "a result's variable has another type");
            }
            Action::Repeat { count } => {
                ensure!(*count > 0, "a loop never runs");
                self.open.push(Bracket::Loop(*count, Vec::new()));
            }
            Action::Check { condition, .. } => self.flag(*condition)?,
            Action::If { condition } => {
                self.flag(*condition)?;
                self.open.push(Bracket::Then(self.written.clone()));
            }
            Action::Else | Action::End => match (action, self.open.pop()) {
                (Action::Else, Some(Bracket::Then(before))) => {
                    self.open.push(Bracket::Else(std::mem::replace(&mut self.written, before)));
                }
                (Action::End, Some(Bracket::Else(first))) => {
                    self.written.iter_mut().zip(first).for_each(|(both, first)| *both &= first);
                }
                (Action::End, Some(Bracket::Loop(_, filled))) => {
                    filled.iter().for_each(|id| self.written[id.0] = true);
                }
                (Action::End, Some(Bracket::Call)) => {}
                _ => return Err(invalid!("it closes nothing")),
            },
        }
        Ok(())
    }

    fn flag(&self, condition: VariableId) -> Result<()> {
        let ty = &self.program[condition].ty;
        ensure!(ty.dtype == DType::Bool && ty.elements() == 1, "the condition is {ty}");
        Ok(())
    }

    /// Checks a slot, and gives the sequences that its loop fills.
    fn slot(&mut self, slot: &Slot) -> Result<&mut Vec<VariableId>> {
        let Some(Bracket::Loop(count, filled)) = self.open.last_mut() else {
            return Err(invalid!("a sequence's item is used outside a loop"));
        };
        let (sequence, item) = (&self.program[slot.sequence], &self.program[slot.item]);
        let suits = sequence.ty
            == TensorType::new(item.ty.dtype, [&[*count], &item.ty.shape[..]].concat())
            && sequence.layout == item.layout.repeated(*count)
            && !sequence.is_resident();
        ensure!(suits, "%{} is not {count} of %{} on the same tiles", sequence.name, item.name);
        Ok(filled)
    }

    /// The flat type of what the current step streams of a port each time that it runs.
    fn part(&mut self, port: Option<&Port>, position: usize) -> Result<TensorType> {
        let Port { name, ty } = port.ok_or_else(|| invalid!("there is no such port"))?;
        ensure!(!std::mem::replace(&mut self.streamed[position], true), "`{name}` has two streams");
        let runs = self.open.iter().try_fold(1, |runs, bracket| match bracket {
            Bracket::Loop(count, _) => Ok(count.saturating_mul(runs)),
            Bracket::Call => Ok(runs),
            _ => Err(invalid!("`{name}` is streamed within a branch")),
        })?;
        ensure!(ty.elements().is_multiple_of(runs), "`{name}` does not have {runs} equal parts");
        Ok(TensorType::new(ty.dtype, [ty.elements() / runs]))
    }

    fn download(&self, transfer: &Transfer, to: &TensorType) -> Result<()> {
        self.transfer(transfer, to)?;
        ensure!(transfer.mapping.elements() == to.elements(), "part of a host tensor is left out");
        Ok(())
    }

    fn delivery(&self, Delivery { to, fill, transfers }: &Delivery) -> Result<()> {
        let Variable { name, ty, .. } = &self.program[*to];
        transfers.iter().try_for_each(|transfer| self.transfer(transfer, ty))?;
        let copied = transfers.iter().map(|t| t.mapping.elements()).fold(0, usize::saturating_add);
        ensure!(fill.is_some() || copied >= ty.elements(), "part of %{name} is never written");
        Ok(())
    }

    fn transfer(&self, Transfer { from, mapping }: &Transfer, to: &TensorType) -> Result<()> {
        let Variable { name, ty, layout, .. } = &self.program[*from];
        ensure!(ty.dtype == to.dtype, "%{name} is {}, but is copied to {}", ty.dtype, to.dtype);
        ensure!(layout.partitions(&ty.shape), "%{name} is sent, but its layout is no partition");
        let fits =
            mapping.fits(ty.elements(), to.elements()) && mapping.elements() <= to.elements();
        ensure!(fits, "a copy from %{name} is out of bounds");
        Ok(())
    }

    fn compute(&self, Compute { kernel, split, inputs, output, .. }: &Compute) -> Result<()> {
        split.check()?;
        let types: Vec<_> = inputs.iter().map(|&id| &self.program[id].ty).collect();
        let signature = kernel.signature(&split.extents, &types)?;
        let is_whole = kernel.whole_axis().is_none_or(|axis| split.parts()[axis] == 1);
        ensure!(is_whole, "{kernel} needs whole rows");
        let result = TensorType::new(signature.dtype, split.output_shape(&signature.output));
        ensure!(self.program[*output].ty == result, "{kernel} gives a {result}");
        let is_local = |(operand, id): (&Operand, &VariableId)| {
            let Variable { name, ty, layout, .. } = &self.program[*id];
            let needed = split.layout(operand, &ty.shape, layout.order.clone());
            ensure!(
                *layout == needed,
                "a vertex needs a part of %{name} that is not on its own tile"
            );
            Ok(())
        };
        signature
            .inputs
            .iter()
            .zip(inputs)
            .chain([(&signature.output, output)])
            .try_for_each(is_local)
    }
}
