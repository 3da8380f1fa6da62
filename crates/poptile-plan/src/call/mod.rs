//! One call of all chips' programs: its batches, the sections of each, and the updates that end
//! them.
//!
//! A call runs the graph on several batches. Each streams in its own part of every input, so tile
//! memory does not grow with them. The inner loop is over the batches of one update, or of one fill
//! of a pipeline; the outer loop is over the rest. All chips have the same loops, and meet in them.

mod pipeline;
mod ports;
mod sections;
mod sums;
mod updates;

use std::collections::{BTreeSet, HashMap};

use poptile_graph::{InputKind, Location, Monitor, Result, ValueId, ensure, invalid};
use poptile_ipu::{Link, Message, Port, StepKind, Variable};
use poptile_ir::{ChipOp, Graph, Node, Op};
use poptile_passes::entries;

use self::ports::{Chip, Periods, Ports};
use self::sections::{Section, Sections};
use self::sums::Sum;
use crate::chip::align::Alignment;
use crate::chip::control::{Frame, Walker};
use crate::chip::planner::ChipPlanner;
use crate::chip::weight_readers::weight_readers;
use crate::options::{Options, TensorKind};
use crate::plan::{Plan, Work};
use crate::search::Solutions;

/// The weights that are not whole on the tiles.
#[derive(Clone, Debug, Default)]
pub struct WeightStorage {
    /// Those of which the graph takes one replica's shard, with their whole types.
    pub sharded: Vec<Port>,
    /// Those that live in streaming memory.
    pub off_chip: BTreeSet<String>,
}

impl WeightStorage {
    /// The bytes of the weights of `graph` that are on the tiles.
    pub(crate) fn resident_bytes(&self, graph: &Graph) -> usize {
        let weights = graph.inputs().iter().filter(|input| input.kind != InputKind::Data);
        let resident = weights.filter(|input| !self.off_chip.contains(&input.name));
        resident.fold(0, |sum, input| graph.ty(input.value).bytes().saturating_add(sum))
    }
}

/// The plan for `graph`, which holds no composite ops. It need not fit. The ops of its first nodes
/// may take so many `spare_bytes` of their chip beyond the memory proportion. The options are those
/// of [`Options::for_planning`].
pub fn plan(
    graph: &Graph,
    options: &Options,
    weights: &WeightStorage,
    spare_bytes: &[usize],
    solutions: &Solutions,
    monitor: &Monitor,
) -> Result<Plan> {
    let _span = tracing::debug_span!("pass", name = "plan").entered();
    options.check()?;
    let replicas = options.purpose.replication.replicas;
    let all = Sections::of_entries(graph, options.ipus.map_or(1, usize::from));
    let (sections, names) = (&all[0], entries::names(graph));
    let count = all.iter().map(|sections| sections.chips).max().unwrap_or(1);
    let batches = options.iterations().get().checked_mul(sections.accumulation());
    let batches = batches.filter(|batches| batches.checked_mul(replicas).is_some());
    let batches = batches.ok_or_else(|| invalid!("a call has too many batches"))?;
    ensure!(
        names.is_empty() || (batches == 1 && sections.accumulate.is_none()),
        "programs that share their chips run one batch each, and do not train"
    );
    let inner = match sections.accumulate {
        None if sections.is_pipelined => batches,
        _ => sections.accumulation(),
    };
    let periods = Periods { inner, batches };
    let mut ports = Ports::new(graph, options, periods, weights.sharded.clone())?;
    let weight_readers = &weight_readers(graph)?;
    let is_crowded = weights.resident_bytes(graph) / count / options.target.tiles
        > options.target.bytes_per_tile / 2;
    let frame = Frame::new(graph, Vec::new());
    let chip = |(ipu, inputs)| {
        let mut planner = ChipPlanner::new(options, ipu, solutions);
        planner.is_crowded = is_crowded;
        let walker = Walker { planner, monitor, weight_readers, updates: Vec::new() };
        let mut chip = Chip { walker, frame: frame.clone(), link: Link::default() };
        ports.define(&mut chip, inputs, &weights.off_chip);
        chip
    };
    let mut chips =
        Vec::from_iter(inputs_of_chips(graph, &all, count).into_iter().enumerate().map(chip));
    for (index, sections) in all.iter().enumerate() {
        ports.add_outputs(sections, names.get(index).copied(), &mut chips)?;
    }
    let is_alone = chips.len() * replicas == 1;
    let mut call = Call {
        graph,
        options,
        spare_bytes,
        periods,
        is_alone,
        // With traps on, any op can fail. But weights off the chip must not all wait on it.
        stores_early: !options.floats.traps || !weights.off_chip.is_empty(),
        has_stored: false,
        has_entries: !names.is_empty(),
        chips,
        ports,
        sums: HashMap::new(),
    };
    match names[..] {
        [] => call.plan(sections)?,
        _ => names.iter().zip(&all).try_for_each(|(name, sections)| call.entry(name, sections))?,
    }
    let chips = call.chips.into_iter().map(|chip| chip.walker.planner.finish());
    Ok(call.ports.finish(chips.collect::<Result<_>>()?))
}

/// The inputs of the graph that each chip may read. The first has those that no op reads, too.
fn inputs_of_chips(graph: &Graph, entries: &[Sections], chips: usize) -> Vec<BTreeSet<ValueId>> {
    let mut all = vec![BTreeSet::new(); chips];
    for section in entries.iter().flat_map(Sections::all) {
        let operands = graph.nodes()[section.nodes.clone()].iter().flat_map(|node| &node.operands);
        all[section.ipu].extend(operands.filter(|&&value| graph.as_input(value).is_some()));
    }
    all[0].extend(graph.inputs().iter().map(|input| input.value));
    all
}

struct Call<'a> {
    graph: &'a Graph,
    options: &'a Options,
    spare_bytes: &'a [usize],
    periods: Periods,
    is_alone: bool,
    /// Whether weights may be stored before the last op that could trap.
    stores_early: bool,
    /// Whether any weight has been stored so far.
    has_stored: bool,
    /// What entries store is a cache, which a call that fails need not leave as it was.
    has_entries: bool,
    chips: Vec<Chip<'a>>,
    ports: Ports<'a>,
    /// For each operand of the `Accumulate`, its sum and the chip that has it, once it has been
    /// computed.
    sums: HashMap<ValueId, Option<(usize, Sum)>>,
}

impl<'a> Call<'a> {
    fn entry(&mut self, name: &str, sections: &Sections<'a>) -> Result<()> {
        self.planners().for_each(|planner| planner.location = Location::default());
        let starts: Vec<_> = self.planners().map(|planner| planner.open()).collect();
        self.plan(sections)?;
        for (planner, start) in self.planners().zip(starts) {
            planner.close(start, |body| Work::Entry { name: name.to_owned(), body });
        }
        Ok(())
    }

    fn plan(&mut self, sections: &Sections<'a>) -> Result<()> {
        let Periods { inner, batches } = self.periods;
        self.sums
            .extend(sections.accumulate.iter().flat_map(|node| &node.operands).map(|&x| (x, None)));
        self.repeat(batches / inner, |call| {
            match sections.is_pipelined {
                true => call.pipeline(&sections.batch)?,
                false => call.repeat(inner, |call| call.phases(&sections.batch))?,
            }
            call.ports.stream_kept(&mut call.chips)?;
            let Some(node) = sections.accumulate else { return Ok(()) };
            for (operand, result) in node.operands.iter().zip(&node.results) {
                let (ipu, sum) =
                    call.sums[operand].clone().expect("every section has been planned");
                let chip = &mut call.chips[ipu];
                chip.frame.define([result], vec![sum.total(&mut chip.walker.planner)]);
            }
            call.phases(&sections.update)
        })
    }

    /// A loop on all chips, unless it has one round. What the body keeps starts as zeros.
    fn repeat(&mut self, count: usize, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if count == 1 {
            return body(self);
        }
        let starts: Vec<_> = self.planners().map(|planner| planner.begin_batches()).collect();
        body(self)?;
        // A round must have stored its weights on all replicas before the next can fail on any.
        if self.chips.len() > 1 || self.has_stored {
            self.meet();
        }
        self.planners().zip(starts).for_each(|(planner, start)| planner.end_batches(start, count));
        Ok(())
    }

    /// Sections in order of index, with a meeting between one index and the next.
    fn phases(&mut self, sections: &[Section]) -> Result<()> {
        let starts: Vec<_> = self.planners().map(|planner| planner.chip.ops.len()).collect();
        for (position, phase) in sections.chunk_by(|a, b| a.index == b.index).enumerate() {
            if position > 0 {
                self.meet();
            }
            phase.iter().try_for_each(|section| self.section(section))?;
        }
        // A batch that fails must change no weight, so chips wait for each other before they store.
        // The optimizer's ops rarely fail, and do not wait.
        let is_update = sections.first().is_some_and(|section| section.is_update);
        let waits = !self.is_alone && !is_update && !self.has_entries;
        let has_updates = self.chips.iter().any(|chip| !chip.walker.updates.is_empty());
        let update_follows =
            !self.sums.is_empty() && self.periods.inner == 1 && self.chips.len() > 1;
        if waits && (has_updates || update_follows) {
            self.meet();
        }
        (0..self.chips.len()).try_for_each(|ipu| self.update(ipu, (!waits).then_some(starts[ipu])))
    }

    fn section(&mut self, section: &Section) -> Result<()> {
        let (graph, ipu) = (self.graph, section.ipu);
        for (at, node) in section.nodes.clone().zip(&graph.nodes()[section.nodes.clone()]) {
            let Chip { walker, frame, .. } = &mut self.chips[ipu];
            walker.planner.splitter.spare_bytes = self.spare_bytes.get(at).copied().unwrap_or(0);
            match node.op {
                Op::Chip(ChipOp::IpuCopy { ipu: to }) => self.copy(node, ipu, to)?,
                _ => walker.walk(frame, at)?,
            }
            node.results.iter().try_for_each(|&result| self.accumulate(ipu, result))?;
        }
        if !section.is_update && self.chips.len() == 1 {
            graph.inputs().iter().try_for_each(|input| self.accumulate(ipu, input.value))?;
        }
        self.ports.take(section, &mut self.chips[ipu])
    }

    /// Adds a value that has just been computed to its sum, if it has one.
    fn accumulate(&mut self, ipu: usize, id: ValueId) -> Result<()> {
        let Some(slot @ None) = self.sums.get_mut(&id) else { return Ok(()) };
        let Chip { walker: Walker { planner, .. }, frame, .. } = &mut self.chips[ipu];
        planner.location = Location::default().within("Gradients");
        let value = frame.value(id);
        let least = self.options.off_chip.get(&TensorKind::Accumulators);
        let is_remote = least.is_some_and(|&least| value.ty.elements() >= least);
        *slot = Some((ipu, Sum::of(planner, value, self.periods.inner, is_remote)?));
        Ok(())
    }

    /// In a pipeline both ends last from round to round, since the meeting is outside the stages.
    fn copy(&mut self, node: &Node, from: usize, to: usize) -> Result<()> {
        let Chip { walker: Walker { planner, .. }, frame, link } = &mut self.chips[from];
        let (mut value, is_staged) = (frame.value(node.operands[0]), planner.stage.is_some());
        planner.location = node.origin();
        if is_staged {
            value = planner.kept(&value)?;
        }
        // The chips of a stage have like plans, so a part of a sum should arrive where their own lies.
        let shares_stage = from / self.options.width() == to / self.options.width();
        let is_row_major = |it: &Alignment| {
            let Variable { ty, layout, .. } = &planner.chip[it.variable];
            layout.order.iter().filter(|&&axis| ty.shape[axis] > 1).is_sorted()
        };
        let own =
            Alignment::of(&planner.chip, &value).filter(|it| shares_stage && is_row_major(it));
        let layout = own.as_ref().map(|it| planner.chip[it.variable].layout.clone());
        let value = own.as_ref().map_or(value, |it| planner.whole(it.variable));
        let (ty, sent) = (value.ty.clone(), planner.for_host(&value)?);
        link.sends.extend(sent.map(|end| Message { peer: to, ty: ty.clone(), end }));

        let Chip { walker: Walker { planner, .. }, frame, link } = &mut self.chips[to];
        planner.location = node.origin();
        let received = match layout {
            Some(layout) => Some(planner.temporary("", ty.clone(), layout)),
            None => planner.spread(&ty),
        };
        received.iter().filter(|_| is_staged).for_each(|&variable| planner.keep(variable));
        let views = own.map_or(Vec::new(), |it| it.backward(&[]).to_vec());
        frame.define(
            &node.results,
            vec![planner.viewed(&planner.whole_or_empty(received, &ty), &views)?],
        );
        link.receives.extend(received.map(|end| Message { peer: from, ty, end }));
        Ok(())
    }

    fn meet(&mut self) {
        for Chip { walker, link, .. } in self.chips.iter_mut().filter(|_| !self.is_alone) {
            walker.planner.location = Location::default().within("IpuCopy");
            walker.planner.step(StepKind::Link(std::mem::take(link)));
        }
    }

    /// Carries out a chip's updates so far. They may move back as far as the op at `earliest`.
    fn update(&mut self, ipu: usize, earliest: Option<usize>) -> Result<()> {
        let Walker { planner, updates, .. } = &mut self.chips[ipu].walker;
        let weights = self.ports.stream_updated(planner, std::mem::take(updates))?;
        self.has_stored |= !weights.is_empty();
        planner.store_weights(weights, earliest.filter(|_| self.stores_early))
    }

    fn planners(&mut self) -> impl Iterator<Item = &mut ChipPlanner<'a>> {
        self.chips.iter_mut().map(|chip| &mut chip.walker.planner)
    }
}
