//! A plan is data: the lowering carries out whatever layouts and splits it is given.

use std::sync::Arc;

use poptile::{Target, Tensor};
use poptile_graph::{Monitor, Weights};
use poptile_ipu::{Profile, Split};
use poptile_plan::{Options, Plan, Work};
use poptile_sim::{Machine, Mode, Simulator};

use crate::tensor;

const LAYER: &str = "ir {
    input %x: f32[4,6]
    parameter %w: f32[8,6]
    %y = Linear(%x, %w) @fc
    %z = Neg(%y) @act
    return %z
}";

fn planned() -> Plan {
    let monitor = &Monitor::default();
    let main = poptile_passes::optimize(&poptile_graph::text::parse(LAYER).unwrap(), monitor);
    // A sync is so dear that the whole layer stays on one tile.
    let target = Target::from_toml("tiles = 16\nsync_cycles = 5000").unwrap();
    let options = Options { target, ..Options::default() };
    poptile_plan::plan(
        &main.unwrap().main,
        &options,
        &Default::default(),
        &[],
        &Default::default(),
        monitor,
    )
    .unwrap()
}

/// The plan's cycles, once it has given the right values.
fn checked_cycles(plan: Plan) -> u64 {
    let monitor = &Monitor::default();
    let system = poptile_lower::lower(plan, monitor).unwrap();
    let cycles = Profile::of(&system).cycles.total;
    let verified = Arc::new(poptile_lower::finish(system, monitor).unwrap());
    let simulator = Arc::new(Simulator::new(verified, monitor).unwrap());
    let weights = Weights::from([("w".into(), tensor(&[8, 6], |i| i as f32))]);
    let mut machine = Machine::new(simulator, &weights, monitor).unwrap();
    let x = tensor(&[4, 6], |i| 1.0 + i as f32);
    let outputs: Vec<Tensor> = machine
        .run(
            (None, &[x.view()]),
            Mode::Strict,
            &Default::default(),
            &mut Default::default(),
            monitor,
        )
        .unwrap();
    let dot = |i: usize| (0..6).map(|k| (i / 8 * 6 + k + 1) * (i % 8 * 6 + k)).sum::<usize>();
    assert_eq!(outputs, [tensor(&[4, 8], |i| -(dot(i) as f32))]);
    cycles
}

#[test]
fn a_weight_may_be_moved_to_any_tile() {
    let mut plan = planned();
    let weight = plan.chips[0].variables.iter_mut().find(|it| it.is_resident()).unwrap();
    weight.layout.first_tile = 16 - weight.layout.tiles;
    assert!(checked_cycles(plan) > checked_cycles(planned()), "the move costs an exchange");
}

#[test]
fn a_kernel_may_be_given_another_split() {
    let mut plan = planned();
    let chip = &mut plan.chips[0];
    let last = chip.ops.iter_mut().rev().find_map(|op| match &mut op.work {
        Work::Kernel(call) => Some(call),
        _ => None,
    });
    let map = last.unwrap();
    let block = map.split.extents.iter().map(|size| size.div_ceil(2)).collect();
    map.split = Split { first_tile: 5, block, ..map.split.clone() };
    chip.variables[map.output.0].layout = map.split.own_layout(map.order.clone());
    assert_ne!(checked_cycles(plan), checked_cycles(planned()));
}
