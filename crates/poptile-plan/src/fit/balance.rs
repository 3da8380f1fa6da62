//! Automatic partitioning.
//!
//! The model is first lowered for one chip, whether or not it fits, to learn what each op costs
//! with its gradient, and what it keeps for that. It is cut by those figures. What the chips then
//! need and take corrects them, for a second set of cuts. The last resort is cut by memory alone,
//! and so at once is a model whose weights crowd its chips.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use poptile_graph::{DType, InputKind, Result, ValueId};
use poptile_ipu::Profile;
use poptile_ir::chips::{entry_of, labelled, stage_of};
use poptile_ir::{Graph, Node, Op};
use poptile_passes::training::Training;
use poptile_passes::weights_behind;

use super::candidate::{Attempt, Candidate, Context, Tradeoff};
use super::cuts::{Room, Row, Unit, Values};
use super::memory::CORRECTIONS;
use super::packing::{Packing, pack};
use crate::arrange::{kept_for_backward, pairwise_uses};
use crate::options::{Execution, Options, OutputMode, TensorKind};
use crate::partition::{Partition, Spans, does_work};

/// The share of a chip that its weights may take in inference, and the share that a stage is estimated
/// to take in all.
const FOR_WEIGHTS: f64 = 0.85;
const FOR_ALL: f64 = 0.95;

/// Weights crowd a stage if they take this share of it.
const CROWDED: f64 = 0.75;

/// Training is taken to hold each weight so many times, with its gradient and the optimizer's state.
const HELD_IN_TRAINING: f64 = 4.0;

/// A weight is cut between crowded stages if the fullest one would otherwise hold this many times as much.
const WORTH_CUTTING: f64 = 1.02;

/// The share of a chip that training is taken to leave for code, until that has been measured.
const FOR_CODE: f64 = 0.15;

/// The most of a chip that one op is taken to make at once, and to keep. A larger value is computed
/// in slices.
const MOST_AT_ONCE: f64 = 0.25;
const MOST_KEPT: f64 = 0.125;

/// For each set of cuts that is tried, how often its first attempt may be corrected.
const TRIES: [usize; 2] = [CORRECTIONS - 1, 2];

/// In inference, other cuts are tried in place of a fit that takes this many times the cycles of its
/// first attempt.
const DEAR: f64 = 1.1;

/// In training, they are tried if they promise to be this many times as fast.
const PROMISING: f64 = 1.08;

/// What a byte of a result counts in a cut by memory, against one of a weight. Inference soon frees
/// it. Training keeps it, but also has gradients and state for each weight.
const PER_FREED_BYTE: f64 = 0.01;
const PER_KEPT_BYTE: f64 = 0.25;

/// What a cut is charged for each module that it goes through, as a share of the model's cycles. So
/// of two nearly equal cuts, the one between whole layers is taken.
const PER_MODULE: f64 = 0.0005;

pub(super) fn best<'a>(
    ir: &Graph,
    chips: usize,
    options: &Options,
    context: &Context<'a>,
) -> Result<(Candidate<'a>, Attempt)> {
    let may_be_crowded =
        options.purpose.training.is_none() && !options.off_chip.contains_key(&TensorKind::Weights);
    let mut packed = may_be_crowded.then(|| packed_whole(ir, chips, options));
    let cut_by_memory = |packed| {
        Candidate::new(ir, from_packing(ir, packed, chips, options)?, options, context.clone())
    };
    if let Some(packed) = packed.take_if(|(_, it)| it.fullest > CROWDED * stage_bytes(options)) {
        let candidate = cut_by_memory(packed)?;
        let attempt = candidate.searched(candidate.first_attempt()?)?;
        return Ok((candidate, attempt));
    }
    let (mut row, values, chip_bytes) = measured(ir, options, context)?;
    let is_training = options.purpose.training.is_some();
    let tiles = (options.target.tiles * options.width()) as f64;
    let room = |stage| {
        let (weights, all) = match is_training {
            true => (f64::INFINITY, (FOR_ALL - FOR_CODE) * chip_bytes),
            false => (FOR_WEIGHTS * chip_bytes, FOR_ALL * chip_bytes),
        };
        Room { weights, all, stashes: stashes(stage, chips, options), values }
    };
    let mut rooms: Vec<_> = (0..chips).map(room).collect();
    let (mut best, mut tried) = (None::<(Candidate, Attempt)>, Vec::new());
    let rating = |(_, attempt): &(Candidate, Attempt)| attempt.rating();
    for tries in TRIES {
        let cuts = row.cuts(&rooms);
        let slowest = |cuts: &[usize]| {
            let stages = rooms.iter().zip(ranges(cuts, ir));
            stages.map(|(room, units)| row.need(room, units).1).fold(0.0, f64::max)
        };
        let gains_little = || is_training && slowest(&tried) < PROMISING * slowest(&cuts);
        if best.as_ref().is_some_and(|(_, it)| cuts == tried || (it.fits() && gains_little())) {
            break;
        }
        let stages = cut_at(ir, &cuts, &Spans::new(), options)?;
        let candidate = Candidate::new(ir, stages, options, context.clone())?;
        let first = candidate.first_attempt()?;
        tracing::debug!(target: "ir", "cuts at {cuts:?}: {:?}", first.profile.memory);
        let needed = Vec::from_iter(first.profile.chips.iter().map(|x| x.memory.max_tile_bytes));
        let has_room = first.profile.chips.iter().any(|chip| chip.memory.fits());
        let attempt = candidate.corrected(first, tries)?;
        let chips = attempt.profile.chips.iter().zip(needed).zip(&attempt.least_tile_bytes);
        // The first chip of a stage stands for all of them.
        let chips = chips.step_by(options.width());
        for ((room, units), ((chip, needed), &smallest)) in
            rooms.iter_mut().zip(ranges(&cuts, ir)).zip(chips)
        {
            if !is_training {
                room.values = row.per_byte(room, units, needed as f64 * tiles);
                continue;
            }
            let (least, _) = row.need(room, units.clone());
            let lacking = smallest as f64 * tiles - chip_bytes;
            room.all =
                if lacking > 0.0 { room.all.min(least - lacking) } else { room.all.max(least) };
            row.scale_cycles(room, units, chip.cycles.total as f64 / batches(options));
        }
        let is_cheap = attempt.profile.cycles.total as f64 <= DEAR * attempt.first().cycles as f64;
        // If training's search finds nothing worth trying, the attempt is no guide to other cuts.
        let is_no_guide = !has_room || (is_training && !candidate.is_fixed());
        let is_last = !candidate.holds_weights()
            || (attempt.extra_cycles().is_none() && (attempt.fits() || is_no_guide))
            || (!is_training && ((attempt.fits() && is_cheap) || !has_room));
        (best, tried) = (best.into_iter().chain([(candidate, attempt)]).min_by_key(rating), cuts);
        if is_last {
            break;
        }
    }
    let best = best.expect("the first cuts are tried");
    if best.1.fits() || !best.0.holds_weights() {
        return Ok(best);
    }
    let candidate = cut_by_memory(packed.unwrap_or_else(|| packed_whole(ir, chips, options)))?;
    let last = candidate.instead_of(&best.1)?;
    Ok(std::cmp::min_by_key(best, (candidate, last), rating))
}

/// The positions of the nodes of each stage.
fn ranges(cuts: &[usize], ir: &Graph) -> Vec<Range<usize>> {
    let edges = [&[0], cuts, &[ir.nodes().len()]].concat();
    edges.windows(2).map(|edges| edges[0]..edges[1]).collect()
}

/// Those of one replica in a call.
fn batches(options: &Options) -> f64 {
    let accumulation = options.purpose.training.as_ref().map_or(1, Training::accumulation);
    accumulation as f64 * options.iterations().get() as f64
}

/// Stages that hold about equally many bytes. They follow from the graph, with no trial.
pub(super) fn by_memory(ir: &Graph, chips: usize, options: &Options) -> Result<Partition> {
    from_packing(ir, packed_whole(ir, chips, options), chips, options)
}

/// The model's ops, and stages for them that cut no weight.
fn packed_whole(ir: &Graph, chips: usize, options: &Options) -> (Row, Packing) {
    let row = row_of(ir, options);
    let whole = pack(ir, &row, chips, None);
    (row, whole)
}

/// The stages of [`by_memory`], given what [`packed_whole`] has found.
fn from_packing(
    ir: &Graph,
    (mut row, whole): (Row, Packing),
    chips: usize,
    options: &Options,
) -> Result<Partition> {
    let is_training = options.purpose.training.is_some();
    let room = stage_bytes(options) / if is_training { HELD_IN_TRAINING } else { 1.0 };
    if whole.fullest > CROWDED * room && !options.off_chip.contains_key(&TensorKind::Weights) {
        let cut = pack(ir, &row, chips, Some(room));
        let is_better = whole.fullest > WORTH_CUTTING * cut.fullest;
        if is_better || !is_training {
            let Packing { cuts, spans, .. } = if is_better { cut } else { whole };
            return cut_at(ir, &cuts, &spans, options);
        }
    }
    let per_byte = if is_training { PER_KEPT_BYTE } else { PER_FREED_BYTE };
    for unit in &mut row.units {
        let weights = unit.weights.iter().map(|&at| row.weight_bytes[at]).sum::<f64>();
        unit.cycles = weights + per_byte * unit.kept_bytes;
    }
    price_cuts(ir, &mut row.units, per_byte * stashes(chips / 2, chips, options));
    cut_at(ir, &row.cuts(&vec![Room::PLENTY; chips]), &Spans::new(), options)
}

/// How many stages the model's weights would fill to the last byte.
pub(super) fn stages_filled(ir: &Graph, options: &Options) -> f64 {
    let Row { units, weight_bytes } = row_of(ir, options);
    let read = BTreeSet::from_iter(units.into_iter().flat_map(|unit| unit.weights));
    read.into_iter().map(|at| weight_bytes[at]).sum::<f64>() / stage_bytes(options)
}

/// The memory of the chips of one stage.
fn stage_bytes(options: &Options) -> f64 {
    options.target.tiles as f64 * options.target.bytes_per_tile as f64 * options.width() as f64
}

/// How many batches are between the forward and the backward pass of a stage, or else 1.
fn stashes(stage: usize, chips: usize, options: &Options) -> f64 {
    let has_batches = |training: &Training| training.accumulation() + 1 >= 2 * chips;
    let is_pipelined = matches!(options.execution, None | Some(Execution::Pipelined))
        && options.purpose.training.as_ref().is_some_and(has_batches);
    if is_pipelined { (2 * (chips - stage) - 1) as f64 } else { 1.0 }
}

fn cut_at(ir: &Graph, cuts: &[usize], spans: &Spans, options: &Options) -> Result<Partition> {
    Partition::preferred(options, |is_pipelined| {
        Ok(Partition { spans: spans.clone(), ..Partition::cut_at(ir, cuts, is_pipelined) })
    })
}

/// The model's ops with the bytes that they read and make, but no cycles. A cut costs its bytes.
fn row_of(ir: &Graph, options: &Options) -> Row {
    let weights = ir.inputs().iter().filter(|input| input.kind != InputKind::Data);
    let positions: HashMap<_, _> = weights.clone().map(|input| input.value).zip(0..).collect();
    let bytes = |&value: &ValueId| ir.ty(value).bytes() as f64;
    let unit = |(node, read): (&Node, Vec<ValueId>)| Unit {
        weights: read.iter().map(|value| positions[value]).collect(),
        kept_bytes: if does_work(node) { node.results.iter().map(bytes).sum() } else { 0.0 },
        ..Unit::default()
    };
    let narrows = options.purpose.runs_in_half() && options.purpose.training.is_none();
    let held =
        |value| bytes(&value) / if narrows && ir.ty(value).dtype == DType::F32 { 2.0 } else { 1.0 };
    let mut units = Vec::from_iter(ir.nodes().iter().zip(weights_behind(ir)).map(unit));
    price_cuts(ir, &mut units, 1.0);
    Row { units, weight_bytes: weights.map(|input| held(input.value)).collect() }
}

/// The model's ops with their costs for one batch, what their values need, and the bytes of a chip.
fn measured(ir: &Graph, options: &Options, context: &Context) -> Result<(Row, Values, f64)> {
    let mut alone =
        Options { device_iterations: None, output_mode: OutputMode::All, ..options.clone() };
    alone.anchor_modes.fill(None);
    alone.tensor_parallel = None;
    (alone.input_group, alone.purpose.weight_groups) = Default::default();
    let replication = &mut alone.purpose.replication;
    (replication.replicas, replication.processes, replication.process) = (1, 1, 0);
    let whole = Partition::cut_at(ir, &[], false);
    let trial = Candidate::of_labelled(&labelled(ir, &Some)?, whole, &alone, context.clone())?;
    let arranged = trial.arrange(&Tradeoff::default())?;
    let (system, batches) = (trial.emit(&arranged, &Tradeoff::default())?, batches(&alone));

    let (Row { mut units, weight_bytes: bytes }, mut per_weight) = (row_of(ir, options), 0.0);
    let profile = Profile::of(&system);
    for (step, cycles) in system.chips[0].by_number().iter().zip(&profile.chips[0].steps) {
        let cycles = cycles.total as f64 / batches;
        match stage_of(step.location).map(|at| &mut units[at]) {
            Some(unit) if step.location.is_gradient() => unit.cycles += cycles,
            Some(unit) => {
                unit.cycles += cycles;
                unit.recomputed_cycles += cycles;
            }
            // What belongs to no op is the work on gradients and weights.
            None => per_weight += cycles,
        }
    }
    let all_bytes = bytes.iter().sum::<f64>().max(1.0);
    for unit in &mut units {
        unit.cycles +=
            per_weight * unit.weights.iter().map(|&at| bytes[at]).sum::<f64>() / all_bytes;
    }
    price_cuts(ir, &mut units, 1.0 / system.target().link_bytes_per_cycle as f64);
    let (target, mut held) = (&options.target, trial.weight_bytes() * options.target.tiles as f64);
    let mut values = Values::PerByte(0.0);
    if trial.is_training() {
        units.iter_mut().for_each(|unit| unit.kept_bytes = 0.0);
        let main = &trial.optimized.main;
        for value in kept_for_backward(main) {
            let unit = main.producer(value).and_then(|node| stage_of(&node.location));
            let bytes = (main.ty(value).bytes() as f64).min(MOST_KEPT * trial.chip_bytes() as f64);
            unit.inspect(|&unit| units[unit].kept_bytes += bytes);
        }
        for node in main.nodes().iter().filter(|node| does_work(node)) {
            let bytes = (main.ty(node.results[0]).bytes() as f64)
                .min(MOST_AT_ONCE * trial.chip_bytes() as f64);
            let unit = stage_of(&node.location).map(|at| &mut units[at]);
            unit.into_iter().for_each(|unit| unit.largest_bytes = unit.largest_bytes.max(bytes));
        }
        for ends in pairwise_uses(main) {
            if let [Some(first), Some(last)] = ends.map(|at| stage_of(&main.nodes()[at].location)) {
                units
                    .iter_mut()
                    .take(last + 1)
                    .skip(first + 1)
                    .for_each(|unit| unit.cut_cycles = None);
            }
        }
        held += if batches > 1.0 { arranged.needs[0].sums as f64 } else { all_bytes };
        let (state, replication) =
            (trial.streamable_bytes() * target.tiles as f64, options.purpose.replication);
        let own = state / replication.least_sharded.map_or(1.0, |_| replication.replicas as f64);
        held -= state - own;
        let streaming_cycles = 2.0 / target.streaming_bytes_per_cycle as f64 / batches;
        values = Values::Recomputable { streamable: own / held.max(1.0), streaming_cycles };
    }
    let factor = held / all_bytes;
    let weight_bytes = bytes.iter().map(|bytes| bytes * factor).collect();
    Ok((Row { units, weight_bytes }, values, stage_bytes(options)))
}

/// A cut costs so much for each byte that crosses it. None may part a buffer's reads from its update,
/// or one entry's use of a weight from another's.
fn price_cuts(ir: &Graph, units: &mut [Unit], per_byte: f64) {
    let nodes = ir.nodes();
    let (mut first_reads, mut last_reads) = (HashMap::new(), HashMap::new());
    for (at, node) in nodes.iter().enumerate().filter(|(_, node)| node.op != Op::VarUpdate) {
        for &value in &node.operands {
            first_reads.entry(value).or_insert(at);
            last_reads.insert(value, at);
        }
    }
    // How the bytes that cross, and the buffers that must not, change at each position.
    let mut changes = vec![(0.0, 0i64); nodes.len() + 1];
    for (at, node) in nodes.iter().enumerate() {
        for (result, last) in node.results.iter().filter_map(|x| Some((*x, *last_reads.get(x)?))) {
            changes[at + 1].0 += ir.ty(result).bytes() as f64;
            changes[last + 1].0 -= ir.ty(result).bytes() as f64;
        }
        if let (Op::VarUpdate, &[target, value]) = (&node.op, &node.operands[..])
            && let Some((&first, ready)) = first_reads.get(&target).zip(ir.producer_index(value))
            && first < ready
        {
            changes[first + 1].1 += 1;
            changes[ready + 1].1 -= 1;
        }
    }
    let per_module = PER_MODULE * units.iter().map(|unit| unit.cycles).sum::<f64>();
    for at in 1..nodes.len() {
        let [before, here] = [at - 1, at].map(|at| entry_of(&nodes[at].location));
        if before != here && units[at].weights.iter().any(|it| units[at - 1].weights.contains(it)) {
            changes[at].1 += 1;
            changes[at + 1].1 -= 1;
        }
    }
    let (mut crossing, mut torn, mut before) = (0.0, 0, None::<&str>);
    for ((unit, node), change) in units.iter_mut().zip(nodes).zip(changes) {
        (crossing, torn) = (crossing + change.0, torn + change.1);
        let Some(scope) = does_work(node).then(|| node.location.scope()) else { continue };
        if let Some(before) = before.replace(scope).filter(|_| torn == 0) {
            let shared =
                before.split('.').zip(scope.split('.')).take_while(|(a, b)| a == b).count();
            unit.crossing_bytes = crossing;
            unit.cut_cycles = Some(crossing * per_byte + shared as f64 * per_module);
        }
    }
}
