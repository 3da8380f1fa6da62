//! The tile program is what runs: damage to it, or to tile memory, is refused or shows.

use std::sync::Arc;

use poptile::{Target, Tensor};
use poptile_graph::{Monitor, Weights};
use poptile_ipu::{
    Contents, Delivery, Program, Step, StepKind, System, VariableId, Verified, verify,
};
use poptile_sim::{Machine, Mode, Simulator};

use crate::tensor;

const LAYER: &str = "ir {
    input %x: f32[4,6]
    parameter %w: f32[8,6]
    parameter %b: f32[8]
    %y = Linear(%x, %w, %b) @fc
    %z = Relu(%y) @act
    return %z
}";

/// The layer, cut finely over eight of the chip's sixteen tiles or more.
fn system() -> System {
    lowered(LAYER)
}

fn lowered(text: &str) -> System {
    let optimized =
        poptile_passes::optimize(&poptile_graph::text::parse(text).unwrap(), &Monitor::default())
            .unwrap();
    let options = poptile_plan::Options {
        target: Target::from_toml("tiles = 16").unwrap(),
        finest_split: true,
        ..Default::default()
    };
    let monitor = &Monitor::default();
    let plan = poptile_plan::plan(
        &optimized.main,
        &options,
        &Default::default(),
        &[],
        &Default::default(),
        monitor,
    );
    poptile_lower::lower(plan.unwrap(), monitor).unwrap()
}

fn program() -> Program {
    let mut program = system().chips.remove(0);
    // Room to move a variable to, without leaving the chip.
    program.target.tiles += 1;
    program
}

fn verified(program: Program) -> poptile::Result<Verified> {
    verify(System { chips: vec![program], ..system() }, &Monitor::default())
}

fn machine(program: Program) -> Machine {
    let weights = Weights::from([
        ("w".into(), tensor(&[8, 6], |i| i as f32)),
        ("b".into(), tensor(&[8], |_| 1.0)),
    ]);
    let monitor = &Monitor::default();
    let simulator = Simulator::new(Arc::new(verified(program).unwrap()), monitor).unwrap();
    Machine::new(Arc::new(simulator), &weights, monitor).unwrap()
}

fn run(machine: &mut Machine, mode: Mode) -> Tensor {
    let x = tensor(&[4, 6], |i| 1.0 + i as f32);
    machine
        .run(
            (None, &[x.view()]),
            mode,
            &Default::default(),
            &mut Default::default(),
            &Monitor::default(),
        )
        .unwrap()
        .remove(0)
}

fn right_answer() -> Tensor {
    tensor(&[4, 8], |i| {
        (0..6).map(|k| ((i / 8 * 6 + k + 1) * (i % 8 * 6 + k)) as f32).sum::<f32>() + 1.0
    })
}

fn refusal(program: Program) -> String {
    verified(program).unwrap_err().to_string()
}

fn first_delivery(program: &mut Program) -> &mut Delivery {
    let deliveries = program.steps.iter_mut().find_map(|step| match &mut step.kind {
        StepKind::Exchange(deliveries) => Some(deliveries),
        _ => None,
    });
    &mut deliveries.unwrap()[0]
}

/// The inputs and output of each compute step.
fn operands(program: &Program) -> Vec<(Vec<VariableId>, VariableId)> {
    let computes = program.steps.iter().filter(|step| matches!(step.kind, StepKind::Compute(_)));
    computes.map(|step| (step.kind.reads(), step.kind.writes()[0])).collect()
}

#[test]
fn the_undamaged_program_is_right() {
    for mode in [Mode::Tiles, Mode::Strict] {
        assert_eq!(run(&mut machine(program()), mode), right_answer());
    }
}

#[test]
fn dropping_any_exchange_is_refused() {
    let steps = program().steps;
    let exchanges: Vec<_> =
        (0..steps.len()).filter(|&at| matches!(steps[at].kind, StepKind::Exchange(_))).collect();
    assert!(exchanges.len() >= 3);
    for at in exchanges {
        let mut damaged = program();
        damaged.steps.remove(at);
        assert!(refusal(damaged).contains("is read before it is written"));
    }
}

#[test]
fn overlapping_a_result_with_any_live_operand_is_refused() {
    for (inputs, output) in operands(&program()) {
        for input in inputs {
            let mut damaged = program();
            // A map may overwrite the operand that it reads last.
            let handed_on = |step: &Step| damaged.overwritten(&step.kind);
            if damaged.steps.iter().any(|step| handed_on(step) == Some([input, output])) {
                continue;
            }
            damaged[output].address = damaged[input].address;
            let message = refusal(damaged);
            assert!(
                message.contains("overlap") || message.contains("among the resident"),
                "{message}"
            );
        }
    }
}

#[test]
fn overlapping_two_weights_is_refused() {
    let mut damaged = program();
    for variable in damaged.variables.iter_mut().filter(|variable| variable.name == "b") {
        variable.address = 0;
    }
    let tiles =
        damaged.variables.iter().find(|variable| variable.name == "w").unwrap().layout.first_tile;
    damaged.variables.iter_mut().find(|variable| variable.name == "b").unwrap().layout.first_tile =
        tiles;
    assert!(refusal(damaged).contains("are both live, and overlap"));
}

#[test]
fn pointing_any_vertex_at_another_tile_is_refused() {
    for (inputs, output) in operands(&program()) {
        for operand in inputs.into_iter().chain([output]) {
            let mut damaged = program();
            damaged[operand].layout.first_tile += 1;
            assert!(refusal(damaged).contains("is not on its own tile"));
        }
    }
}

#[test]
fn a_variable_beyond_the_tile_or_a_copy_beyond_a_variable_is_refused() {
    let mut damaged = program();
    damaged.variables[0].address = damaged.target.bytes_per_tile;
    assert!(refusal(damaged).contains("ends beyond the tile"));

    let mut damaged = program();
    let Some(StepKind::StreamOut { transfer, .. }) =
        damaged.steps.last_mut().map(|step| &mut step.kind)
    else {
        panic!()
    };
    transfer.mapping.from += 1;
    assert!(refusal(damaged).contains("out of bounds"));
}

#[test]
fn an_exchange_that_sends_the_wrong_elements_gives_wrong_numbers() {
    let mut damaged = program();
    first_delivery(&mut damaged).transfers[0].mapping.axes[0].from = 0;
    assert_ne!(run(&mut machine(damaged), Mode::Tiles), right_answer());
}

#[test]
fn strict_mode_shows_elements_that_no_exchange_wrote() {
    let mut damaged = program();
    // The first half twice: as many elements as before, which is all that the verifier counts.
    let transfers = &mut first_delivery(&mut damaged).transfers;
    transfers[0].mapping.axes[0].size /= 2;
    transfers.push(transfers[0].clone());
    assert!(
        run(&mut machine(damaged), Mode::Strict).to_f64_vec().iter().any(|value| value.is_nan())
    );
}

#[test]
fn changing_a_byte_of_a_weight_in_tile_memory_changes_the_output() {
    let program = program();
    let is_weight =
        |contents: &Contents| matches!(contents, Contents::Weight(port, _) if port.name == "w");
    let weight =
        program.variables.iter().find(|variable| is_weight(&variable.contents)).unwrap().clone();
    let mut machine = machine(program);
    // The first element is w[0,0] = 0. With this top byte it is 2.
    machine.tile_memory(weight.layout.first_tile, weight.addresses()).unwrap()[3] = 0x40;

    let before = right_answer().to_f64_vec();
    let expected = tensor(&[4, 8], |i| {
        before[i] as f32 + if i % 8 == 0 { 2.0 * (1 + i / 8 * 6) as f32 } else { 0.0 }
    });
    assert_eq!(run(&mut machine, Mode::Tiles), expected);
    assert_eq!(machine.download("w", 0).unwrap().unwrap().to_f64_vec()[0], 2.0);
}

/// Doubles `x` until it has passed 100.
const LOOP: &str = "ir {
    input %x: f32[1]
    %limit = Constant(value=f32[1]{100.0})  %first = Less(%x, %limit)
    %y = While(%first, %x, %limit) @loop {
        input %h: f32[1]  input %limit: f32[1]
        %twice = Add(%h, %h)  %small = Sub(%twice, %limit)  %sign = Neg(%small)  %more = Less(%small, %sign)
        return %more, %twice
    }
    return %y
}";

/// Why the verifier refuses the loop after `damage`, which is also given the position of its step.
fn refusal_of_loop(damage: impl FnOnce(&mut Program, usize)) -> String {
    let mut system = lowered(LOOP);
    let program = &mut system.chips[0];
    let at = program.steps.iter().position(|step| matches!(step.kind, StepKind::While { .. }));
    damage(program, at.unwrap());
    verify(system, &Monitor::default()).unwrap_err().to_string()
}

#[test]
fn nothing_may_count_on_a_round_of_a_while_loop() {
    // The output is streamed from within the loop.
    let error = refusal_of_loop(|program, at| {
        let last = program.steps.pop().unwrap();
        let StepKind::While { body, .. } = &mut program.steps[at].kind else { unreachable!() };
        body.push(last);
    });
    assert!(error.contains("is streamed within a branch or a while loop"), "{error}");
    // A step after the loop reads what only its body writes.
    let error = refusal_of_loop(|program, at| {
        let StepKind::While { condition, body } = &mut program.steps[at].kind else {
            unreachable!()
        };
        let flag = VariableId(program.variables.len());
        program.variables.push(program.variables[condition.0].clone());
        let delivery = Delivery { to: flag, fill: Some(false.into()), transfers: Vec::new() };
        let step = |kind| Step { kind, location: Default::default() };
        body.push(step(StepKind::Exchange(vec![delivery])));
        program.steps.push(step(StepKind::Check { condition: flag, message: String::new() }));
    });
    assert!(error.contains("is read before it is written"), "{error}");
}

#[test]
fn a_condition_keeps_its_memory_to_the_end_of_each_round() {
    let program = &lowered(LOOP).chips[0];
    let mut loops = program.walk().filter_map(|step| match step.kind {
        StepKind::While { condition, .. } => Some((*condition, step.last)),
        _ => None,
    });
    let (condition, end) = loops.next().unwrap();
    assert_eq!(poptile_ipu::lifetimes(program)[condition.0].unwrap().last, end);
}
