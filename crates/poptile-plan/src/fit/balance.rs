//! Automatic partitioning.
//!
//! The model is first lowered for one chip, whether or not it fits, to learn what each op costs
//! with its gradient. It is cut by those figures. While a chip overflows, its stage is given less.

use std::collections::HashMap;

use poptile_graph::{InputKind, Result};
use poptile_ipu::Profile;
use poptile_ir::chips::{labelled, stage_of};
use poptile_ir::{Graph, Op};

use super::candidate::{Attempt, Backend, Candidate, Tradeoff};
use super::cuts::{Room, Row, Unit};
use super::memory::USABLE;
use crate::options::{Options, OutputMode};
use crate::partition::{Partition, does_work};

/// How often the cuts may move to relieve a chip.
const ATTEMPTS: usize = 6;

/// What a cut is charged for each module that it goes through, as a share of the model's cycles. So
/// of two nearly equal cuts, the one between whole layers is taken.
const PER_MODULE: f64 = 0.0005;

pub(super) fn best<'a>(
    ir: &Graph,
    chips: usize,
    options: &Options,
    backend: Backend<'a>,
) -> Result<(Candidate<'a>, Attempt)> {
    let (row, chip_bytes) = measured(ir, options, backend)?;
    let mut rooms = vec![Room { weights: USABLE * chip_bytes, all: f64::INFINITY }; chips];
    let (mut best, mut tried) = (None::<(Candidate, Attempt)>, Vec::new());
    for _ in 0..ATTEMPTS {
        let cuts = row.cuts(&rooms);
        if tried.contains(&cuts) {
            break;
        }
        let stages = Partition::preferred(options, |is_pipelined| {
            Ok(Partition::cut_at(ir, &cuts, is_pipelined))
        })?;
        let candidate = Candidate::new(ir, stages, options, backend)?;
        let attempt = candidate.first_attempt()?;
        tracing::debug!(target: "ir", "cuts at {cuts:?}: {:?}", attempt.profile.memory);
        if attempt.fits() {
            return Ok((candidate, attempt));
        }
        let edges = [&[0], &cuts[..], &[ir.nodes().len()]].concat();
        for ((room, chip), stage) in
            rooms.iter_mut().zip(&attempt.profile.chips).zip(edges.windows(2))
        {
            let share = chip.memory.available_tile_bytes as f64 / chip.memory.max_tile_bytes as f64;
            if !chip.memory.fits() {
                room.all = row.bytes(stage[0]..stage[1]) * share.min(0.9);
            }
        }
        tried.push(cuts);
        best = best
            .into_iter()
            .chain([(candidate, attempt)])
            .min_by_key(|(_, attempt)| attempt.rating());
    }
    let (candidate, attempt) = best.expect("the first attempt is new");
    candidate.searched(attempt).map(|attempt| (candidate, attempt))
}

/// The model's ops with their costs for one batch, and the bytes of a chip.
fn measured(ir: &Graph, options: &Options, backend: Backend) -> Result<(Row, f64)> {
    let mut alone =
        Options { device_iterations: None, output_mode: OutputMode::All, ..options.clone() };
    alone.anchor_modes.fill(None);
    let replication = &mut alone.purpose.replication;
    (replication.replicas, replication.processes, replication.process) = (1, 1, 0);
    let whole = Partition::cut_at(ir, &[], false);
    let trial = Candidate::of_labelled(&labelled(ir, &Some)?, whole, &alone, backend)?;
    let system = trial.emit(&trial.arrange(&Tradeoff::default())?, &Tradeoff::default())?;
    let training = options.purpose.training.as_ref();
    let batches = training.map_or(1, |training| training.accumulation()) as f64;

    let (mut units, mut per_weight) = (vec![Unit::default(); ir.nodes().len()], 0.0);
    for (step, cycles) in
        system.chips[0].by_number().iter().zip(&Profile::of(&system).chips[0].steps)
    {
        // What belongs to no op is the work on gradients and weights.
        *stage_of(step.location).map_or(&mut per_weight, |at| &mut units[at].cycles) +=
            cycles.total as f64 / batches;
    }
    let weights = ir.inputs().iter().filter(|input| input.kind != InputKind::Data);
    let positions: HashMap<_, _> = weights.clone().map(|input| input.value).zip(0..).collect();
    let bytes: Vec<_> = weights.map(|input| ir.ty(input.value).bytes() as f64).collect();
    let all_bytes = bytes.iter().sum::<f64>().max(1.0);
    for (unit, node) in
        units.iter_mut().zip(ir.nodes()).filter(|(_, node)| node.op != Op::VarUpdate)
    {
        unit.weights =
            node.operands.iter().filter_map(|value| positions.get(value).copied()).collect();
        unit.cycles +=
            per_weight * unit.weights.iter().map(|&at| bytes[at]).sum::<f64>() / all_bytes;
        let results = node.results.iter().map(|&result| ir.ty(result).bytes() as f64);
        unit.kept_bytes = if does_work(node) { results.sum() } else { 0.0 };
    }
    price_cuts(ir, &mut units, system.target().link_bytes_per_cycle);
    let gradients = if training.is_some() { all_bytes } else { 0.0 };
    let factor = (trial.resident_bytes() as f64 + gradients) / all_bytes;
    let weight_bytes = bytes.iter().map(|bytes| bytes * factor).collect();
    Ok((Row { units, weight_bytes }, trial.chip_bytes() as f64))
}

/// A cut costs the link time of what crosses it. None may part a buffer's reads from its update.
fn price_cuts(ir: &Graph, units: &mut [Unit], link_bytes_per_cycle: usize) {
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
    let (mut crossing, mut torn, mut before) = (0.0, 0, None::<&str>);
    for ((unit, node), change) in units.iter_mut().zip(nodes).zip(changes) {
        (crossing, torn) = (crossing + change.0, torn + change.1);
        let Some(scope) = does_work(node).then(|| node.location.scope()) else { continue };
        if let Some(before) = before.replace(scope).filter(|_| torn == 0) {
            let shared =
                before.split('.').zip(scope.split('.')).take_while(|(a, b)| a == b).count();
            unit.cut_cycles =
                Some(crossing / link_bytes_per_cycle as f64 + shared as f64 * per_module);
        }
    }
}
