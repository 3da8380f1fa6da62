//! Checks of what steps read and write.

use std::collections::{HashMap, HashSet};

use poptile_graph::{DType, Mapping, Result, TensorType, ensure, invalid};
use poptile_kernels::{Group, Kernel, Operand, ScalarOp};

use crate::{
    Body, CollectiveCall, Compute, Contents, Delivery, HostCall, Link, Numbered, Pass, Place, Port,
    Program, Remote, RemoteSlot, Rounds, Slot, Step, StepKind, System, Transfer, Variable,
    VariableId,
};

pub(super) fn check(program: &Program, system: &System) -> Result<()> {
    let mut checker = Checker {
        program,
        system,
        stashed: HashMap::new(),
        written: program.variables.iter().map(Variable::is_resident).collect(),
        written_in: HashMap::new(),
        around: Vec::new(),
        streamed: vec![false; system.inputs.len() + system.outputs.len()],
    };
    checker.body(program.body())
}

struct Checker<'a> {
    program: &'a Program,
    system: &'a System,
    /// The rings and tensors of streaming memory written so far. A ring has the rounds that write it.
    stashed: HashMap<Stash, Option<Rounds>>,
    /// For each variable, whether every path to this step writes it.
    written: Vec<bool>,
    /// The same for the paths of these rounds of the innermost loop.
    written_in: HashMap<Rounds, Vec<bool>>,
    /// The steps that hold the current one, outermost first.
    around: Vec<&'a StepKind>,
    /// For each input and then each output, whether it has a stream.
    streamed: Vec<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stash {
    OnTiles(VariableId),
    Remote(usize),
}

impl<'a> Checker<'a> {
    fn body(&mut self, body: Body<'a>) -> Result<()> {
        let mut before = None;
        for step in body {
            self.step(step.kind, before.replace(step.kind))
                .map_err(|error| error.context(format!("step {}", step.at)).at(step.location))?;
            self.around.push(step.kind);
            self.bodies(step)?;
            self.around.pop();
        }
        Ok(())
    }

    /// Checks the steps that `step` holds, and works out what is surely written after it.
    fn bodies(&mut self, step: Numbered<'a>) -> Result<()> {
        let mut bodies = step.bodies();
        let Some(first) = bodies.next() else { return Ok(()) };
        match *step.kind {
            // A variable counts if both sides write it.
            StepKind::If { .. } => {
                let then = self.skippable(first)?;
                bodies.try_for_each(|otherwise| self.body(otherwise))?;
                self.written.iter_mut().zip(then).for_each(|(both, one)| *both &= one);
            }
            // It counts only for later steps that run in the same rounds.
            StepKind::When { rounds, .. } => {
                let before = self.written.clone();
                let earlier = self.written_in.remove(&rounds).unwrap_or_default();
                self.written.iter_mut().zip(earlier).for_each(|(any, one)| *any |= one);
                self.body(first)?;
                self.written_in.insert(rounds, std::mem::replace(&mut self.written, before));
            }
            // The loop may have no round, and another entry may run without this one.
            StepKind::While { .. } | StepKind::Entry { .. } => drop(self.skippable(first)?),
            _ => self.rounds(first)?,
        }
        Ok(())
    }

    /// Checks a body that may not run. What it writes does not count, but is given.
    fn skippable(&mut self, body: Body<'a>) -> Result<Vec<bool>> {
        let before = self.written.clone();
        self.rounds(body)?;
        Ok(std::mem::replace(&mut self.written, before))
    }

    /// Checks a body that runs at least once, with rounds of its own.
    fn rounds(&mut self, body: Body<'a>) -> Result<()> {
        let outer = std::mem::take(&mut self.written_in);
        self.body(body.clone())?;
        self.written_in = outer;
        // A sequence is whole once the loop that fills it has ended. A ring never is.
        for step in body {
            if let StepKind::Put(Slot {
                sequence, place: Place::Forwards | Place::Backwards, ..
            }) = step.kind
            {
                self.written[sequence.0] = true;
            }
        }
        Ok(())
    }

    fn step(&mut self, kind: &StepKind, before: Option<&StepKind>) -> Result<()> {
        let Checker { program, system, .. } = *self;
        let (reads, writes) = (kind.reads(), kind.writes());
        ensure!(
            reads.iter().chain(&writes).all(|id| id.0 < self.written.len()),
            "there is no such variable"
        );
        let is_ring = matches!(kind, StepKind::Take(Slot { place: Place::Ring { .. }, .. }));
        for &id in reads.iter().filter(|_| !is_ring) {
            ensure!(self.written[id.0], "%{} is read before it is written", program[id].name);
        }
        let mut touched: HashSet<_> = match kind {
            StepKind::Compute(compute) => {
                let is_overwritten =
                    |id| id == compute.output && program.overwritable(kind).contains(&id);
                compute.operands().iter().copied().filter(|&id| !is_overwritten(id)).collect()
            }
            _ => reads.into_iter().collect(),
        };
        for id in writes {
            let Variable { name, contents, .. } = &program[id];
            ensure!(touched.insert(id), "%{name} is written, and used again in the same step");
            ensure!(!matches!(contents, Contents::Constant(..)), "the constant %{name} is written");
            let is_put = matches!(kind, StepKind::Put(_));
            ensure!(!(is_put && program[id].is_resident()), "a loop fills the weight %{name}");
            self.written[id.0] |= !is_put;
        }

        match kind {
            StepKind::Exchange(deliveries) => {
                deliveries.iter().try_for_each(|d| self.delivery(d))?
            }
            StepKind::Compute(compute) => {
                self.compute(compute)?;
                let tiles = |compute: &Compute| program[compute.output].layout.tile_range();
                let follows =
                    matches!(before, Some(StepKind::Compute(b)) if tiles(b) == tiles(compute));
                ensure!(follows || !compute.is_fused, "there are no vertices to fuse it into");
                let is_map = matches!(compute.kernel, Kernel::Map(_));
                ensure!(is_map || !compute.is_fused, "only a map can be fused");
            }
            StepKind::Call { .. } | StepKind::Prefetch(_) | StepKind::Drain(_) => {}
            StepKind::Take(slot @ Slot { place: Place::Ring { delay }, .. })
            | StepKind::Put(slot @ Slot { place: Place::Ring { delay }, .. }) => {
                let length = program[slot.sequence].ty.shape.first().copied().unwrap_or(0);
                self.sequence(slot, length)?;
                let is_put = matches!(kind, StepKind::Put(_));
                self.ring(Stash::OnTiles(slot.sequence), *delay, length, is_put)?;
            }
            StepKind::Take(slot @ Slot { place: Place::Peer { group, ahead, per_round }, .. }) => {
                group.check(system.replicas)?;
                let is_near = ahead.unsigned_abs() < group.size && per_round.unsigned_abs() <= 1;
                ensure!(is_near, "the item is further away than the ring is long");
                self.sequence(slot, group.size)?;
            }
            StepKind::Put(Slot { place: Place::Peer { .. }, .. }) => {
                return Err(invalid!("the item of a replica can only be taken"));
            }
            StepKind::Take(slot) | StepKind::Put(slot) => match self.around.last() {
                Some(StepKind::Repeat { count, .. }) => self.sequence(slot, *count)?,
                _ => return Err(invalid!("a sequence's item is used outside a loop")),
            },
            StepKind::StreamIn { input, to, mapping } => {
                let part = self.part(system.inputs.get(*input), *input)?;
                super::memory::check_upload(&part, mapping, &program[*to].ty)?;
            }
            StepKind::StreamOut { output, transfer } => {
                let part = self.part(
                    system.outputs.get(*output),
                    system.inputs.len().saturating_add(*output),
                )?;
                self.download(transfer, &part)?;
            }
            StepKind::Load { from, to, mapping } => {
                let part = self.remote(*from, mapping.from, mapping.elements(), false)?;
                let mapping = Mapping { from: 0, ..mapping.clone() };
                super::memory::check_upload(&part, &mapping, &program[*to].ty)?;
            }
            StepKind::Store { to, transfer: Transfer { from, mapping } } => {
                let part = self.remote(*to, mapping.to, mapping.elements(), true)?;
                let mapping = Mapping { to: 0, ..mapping.clone() };
                self.download(&Transfer { from: *from, mapping }, &part)?;
            }
            StepKind::Link(Link { sends, receives }) => {
                let is_joint =
                    |x: &&StepKind| matches!(x, StepKind::Repeat { .. } | StepKind::Entry { .. });
                ensure!(self.around.iter().all(is_joint), "a chip might miss this meeting");
                sends.iter().try_for_each(|sent| self.download(&sent.end, &sent.ty))?;
                let suits = receives.iter().all(|got| program[got.end].ty == got.ty);
                ensure!(suits, "a message's variable has another type");
            }
            StepKind::Collective(CollectiveCall { op, group, ty, from, to }) => {
                self.meeting(*group)?;
                self.download(from, ty)?;
                let result = op.infer(ty, group.size)?;
                ensure!(program[*to].ty == result, "{} gives a {result}", op.name());
                let is_wide = matches!(ty.dtype, DType::F32 | DType::F64);
                ensure!(is_wide || !op.sums(), "one step cannot add {}", ty.dtype);
            }
            StepKind::Pass(Pass { group, hops }) => {
                self.meeting(*group)?;
                hops.iter().try_for_each(|hop| self.download(&hop.from, &program[hop.to].ty))?;
            }
            StepKind::When { rounds, .. } => {
                let Rounds { first, step, count } = *rounds;
                let is_within = match self.around.last() {
                    Some(StepKind::Repeat { count: all, .. }) => rounds.last() < *all,
                    Some(StepKind::When { rounds: outer, .. }) => {
                        outer.step == 1 && outer.contains(first) && outer.contains(rounds.last())
                    }
                    _ => false,
                };
                ensure!(is_within && step.min(count) > 0, "these are no rounds of a loop");
            }
            StepKind::Entry { .. } => {
                let is_entry = |step: &Step| matches!(step.kind, StepKind::Entry { .. });
                let is_outermost = self.around.is_empty() && program.steps.iter().all(is_entry);
                ensure!(is_outermost, "a program with entries has a step outside them");
            }
            StepKind::HostCall(HostCall { arguments, results, .. }) => {
                for (ty, transfer) in arguments {
                    ty.check_limits()?;
                    ensure!(transfer.is_some() || ty.elements() == 0, "an argument is never sent");
                    transfer.iter().try_for_each(|transfer| self.download(transfer, ty))?;
                }
                let suits =
                    |(ty, to): &(_, Option<VariableId>)| to.is_none_or(|to| program[to].ty == *ty);
                ensure!(results.iter().all(suits), "a result's variable has another type");
            }
            StepKind::Repeat { count, .. } => {
                ensure!(*count > 0, "a loop never runs");
            }
            StepKind::Check { condition, .. }
            | StepKind::If { condition, .. }
            | StepKind::While { condition, .. } => {
                let ty = &program[*condition].ty;
                ensure!(ty.dtype == DType::Bool && ty.elements() == 1, "the condition is {ty}");
            }
        }
        Ok(())
    }

    /// Checks a step that the replicas of each `group` take together.
    fn meeting(&self, group: Group) -> Result<()> {
        let depends = |x: &&StepKind| matches!(x, StepKind::If { .. } | StepKind::While { .. });
        ensure!(!self.around.iter().any(depends), "a replica might miss this collective");
        group.check(self.system.replicas)
    }

    fn sequence(&self, slot: &Slot, count: usize) -> Result<()> {
        let (sequence, item) = (&self.program[slot.sequence], &self.program[slot.item]);
        let suits = sequence.ty
            == TensorType::new(item.ty.dtype, [&[count], &item.ty.shape[..]].concat())
            && sequence.layout == item.layout.repeated(count);
        ensure!(suits, "%{} is not {count} of %{} on the same tiles", sequence.name, item.name);
        Ok(())
    }

    /// Checks that a stage finds its own batch's item in a ring of `length`.
    fn ring(&mut self, ring: Stash, delay: usize, length: usize, is_put: bool) -> Result<()> {
        let innermost = self.around.iter().rfind(|x| !matches!(x, StepKind::Call { .. }));
        let Some(&&StepKind::When { rounds, .. }) = innermost else {
            return Err(invalid!("a stash is used outside a stage"));
        };
        ensure!(
            rounds.first == delay && rounds.step == 1,
            "a stash is used for another stage's batch"
        );
        if is_put {
            self.stashed.insert(ring, Some(rounds));
        }
        let is_kept = |put: Rounds| {
            put.count == rounds.count
                && delay.checked_sub(put.first).is_some_and(|wait| wait < length)
        };
        let put = self.stashed.get(&ring).copied().flatten();
        ensure!(put.is_some_and(is_kept), "a stash does not hold this batch");
        Ok(())
    }

    /// Checks a use of `count` elements of streaming memory from `first` on, and gives their flat type.
    fn remote(
        &mut self,
        slot: RemoteSlot,
        first: usize,
        count: usize,
        is_store: bool,
    ) -> Result<TensorType> {
        let Remote { name, ty, slots, is_weight } = self
            .program
            .remotes
            .get(slot.remote)
            .ok_or_else(|| invalid!("there is no such remote"))?;
        let key = Stash::Remote(slot.remote);
        if *slots > 1 {
            self.ring(key, slot.delay, *slots, is_store)?;
        } else if is_store {
            self.stashed.insert(key, None);
        }
        ensure!(
            *is_weight || self.stashed.contains_key(&key),
            "remote.{name} is loaded before it is stored"
        );
        ensure!(first.saturating_add(count) <= ty.elements(), "remote.{name} is too short");
        // Only a weight has values before it is stored.
        ensure!(
            !is_store || *is_weight || count == ty.elements(),
            "part of remote.{name} is left out"
        );
        Ok(TensorType::new(ty.dtype, [count]))
    }

    /// The flat type of what the current step streams of a port each time that it runs.
    fn part(&mut self, port: Option<&Port>, position: usize) -> Result<TensorType> {
        let Port { name, ty } = port.ok_or_else(|| invalid!("there is no such port"))?;
        ensure!(!std::mem::replace(&mut self.streamed[position], true), "`{name}` has two streams");
        // How often the innermost loop starts, and the rounds of it that count.
        let is_input = position < self.system.inputs.len();
        let sharing = if is_input { self.system.input_group.size } else { 1 };
        let (mut starts, mut rounds) = (self.system.replicas / sharing, 1);
        for kind in &self.around {
            match kind {
                StepKind::Repeat { count, .. } => {
                    (starts, rounds) = (starts.saturating_mul(rounds), *count)
                }
                StepKind::When { rounds: some, .. } => rounds = some.count,
                StepKind::Call { .. } => {}
                StepKind::Entry { name: entry, .. } => {
                    ensure!(port.is_some_and(|it| it.is_of(entry)), "`{name}` is another entry's");
                }
                _ => return Err(invalid!("`{name}` is streamed within a branch or a while loop")),
            }
        }
        let runs = starts.saturating_mul(rounds);
        ensure!(ty.elements().is_multiple_of(runs), "`{name}` does not have {runs} equal parts");
        Ok(TensorType::new(ty.dtype, [ty.elements() / runs]))
    }

    fn download(&self, transfer: &Transfer, to: &TensorType) -> Result<()> {
        to.check_limits()?;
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

    fn compute(&self, compute: &Compute) -> Result<()> {
        let (Compute { kernel, split, output, .. }, inputs) = (compute, compute.operands());
        split.check()?;
        let types: Vec<_> = inputs.iter().map(|&id| &self.program[id].ty).collect();
        let signature = kernel.signature(&split.extents, &types)?;
        let is_whole = kernel.whole_axis().is_none_or(|axis| split.parts()[axis] == 1);
        ensure!(is_whole, "{kernel} needs whole rows");
        let result = TensorType::new(signature.dtype, split.output_shape(&signature.output));
        ensure!(self.program[*output].ty == result, "{kernel} gives a {result}");
        if let Some(op) = compute.accumulation() {
            ScalarOp::from(op.pairwise()).infer(&[result.dtype; 2])?;
        }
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
