//! IO tiles: what overlap hides, and that nothing can use a buffer in flight.

use std::num::NonZeroUsize;
use std::sync::Arc;

use poptile::{Cycles, Mode, Options, Stage, Target, TensorKind};
use poptile_graph::{Monitor, Weights};
use poptile_ipu::{Step, StepKind, System, verify};
use poptile_sim::{Machine, Simulator};

use crate::{assert_close, chip, model, tensor};

fn iterations(options: Options, count: usize) -> Options {
    options.device_iterations(NonZeroUsize::new(count).unwrap())
}

const SCALED: &str = "ir { input %x: f32[2,4]  parameter %w: f32[2,4]
    %y = Mul(%x, %w) @scale  return %y }";

#[test]
fn streams_and_loads_go_through_the_io_tiles() {
    let mut model = model(SCALED);
    model.set_weights([("w", tensor(&[2, 4], |i| i as f32))]).unwrap();
    let options = chip("tiles = 4").io_tiles(2).off_chip(TensorKind::Weights, 2);
    let executable = model.compile(&iterations(options, 3)).unwrap();
    for mode in [Mode::Tiles, Mode::Strict] {
        let x = tensor(&[6, 4], |i| i as f32);
        let y = executable.session_with(mode).unwrap().run(&[x.view()]).unwrap();
        assert_close(&y[0], &tensor(&[6, 4], |i| (i * (i % 8)) as f32));
    }
    insta::with_settings!({
        snapshot_path => "../../../../snapshots/chips/overlap",
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, { insta::assert_snapshot!("tiles", executable.stage(Stage::Tiles)) });
}

/// What one more batch adds to a long call.
fn per_batch(text: &str, options: Options) -> Cycles {
    let [short, long] = [100, 200]
        .map(|count| model(text).compile(&iterations(options.clone(), count)).unwrap().report());
    (long.cycles - short.cycles) / 100
}

#[test]
fn a_batch_takes_the_longer_of_its_stream_and_its_computing() {
    let text = "ir { input %x: f32[60000]  %y = Sin(%x)  return %y }";
    let on_host = |bytes: usize| chip(&format!("host_bytes_per_cycle = {bytes}"));
    // Each way takes 40,000 cycles, and the sines take over 90,000.
    assert!(per_batch(text, on_host(6)).host_io > 80_000);
    let hidden = per_batch(text, on_host(6).io_tiles(32));
    assert!(hidden.compute > 90_000 && hidden.host_io < 600, "{hidden:?}");
    // Each way now takes 240,000, but both at once.
    let bound = per_batch(text, on_host(1).io_tiles(32)).total;
    assert!((240_000..246_000).contains(&bound), "{bound}");
    let input_alone = per_batch(text, on_host(6).io_tiles(32).overlap_only([0], []));
    assert!((40_000..41_000).contains(&input_alone.host_io), "{input_alone:?}");
}

#[test]
fn weights_are_loaded_while_earlier_layers_compute_but_no_faster() {
    let layer = |i| {
        let ops = format!("%a{i} = Mul(%h{i}, %w{i})  %h{} = Sin(%a{i})\n", i + 1);
        (format!("parameter %w{i}: f32[60000]\n"), ops)
    };
    let (weights, ops): (String, String) = (0..8).map(layer).unzip();
    let text = format!("ir {{ input %h0: f32[60000]\n{weights}{ops} return %h8 }}");
    let cycles = |rate: usize, io_tiles: usize| {
        let options = chip(&format!("streaming_bytes_per_cycle = {rate}")).io_tiles(io_tiles);
        let options = options.off_chip(TensorKind::Weights, 2).skip_pass("fuse_elementwise");
        model(&text).compile(&options.synthetic_data(true)).unwrap().report().cycles
    };
    // A load takes over 20,000 cycles, and only the first has nothing to hide behind.
    assert!(cycles(12, 0).host_io > 8 * 20_000);
    assert!((20_000..24_000).contains(&cycles(12, 32).host_io), "{:?}", cycles(12, 32));
    assert!(cycles(1, 32).total > 8 * 240_000);
}

fn lowered(text: &str) -> System {
    let monitor = &Monitor::default();
    let ir = poptile_graph::text::parse(text).unwrap();
    let graph = poptile_passes::optimize(&ir, monitor).unwrap().main;
    let options = poptile_plan::Options {
        target: Target::from_toml("tiles = 4").unwrap(),
        io_tiles: 2,
        device_iterations: NonZeroUsize::new(3),
        ..Default::default()
    };
    let (options, weights) = (options.for_planning().unwrap(), Default::default());
    let plan = poptile_plan::plan(&graph, &options, &weights, &[], &Default::default(), monitor);
    poptile_lower::lower(plan.unwrap(), monitor).unwrap()
}

#[test]
fn the_verifier_refuses_any_use_of_a_buffer_in_flight() {
    let refusal = |damage: &dyn Fn(&mut Vec<Step>)| {
        let mut system = lowered(SCALED);
        damage(&mut system.chips[0].steps);
        verify(system, &Monitor::default()).unwrap_err().to_string()
    };
    let in_loop = |name: &'static str, damage: fn(&mut Vec<Step>, usize)| {
        refusal(&|steps| {
            for step in steps {
                if let StepKind::Repeat { body, .. } = &mut step.kind {
                    let at = body.iter().position(|step| step.kind.name() == name).unwrap();
                    damage(body, at);
                }
            }
        })
    };
    assert!(verify(lowered(SCALED), &Monitor::default()).is_ok());
    let too_early = in_loop("prefetch", |body, at| body.swap(at - 1, at));
    let unawaited = in_loop("stream_in", |body, at| body.swap(at, at + 1));
    let overwritten = in_loop("drain", |body, at| drop(body.remove(at)));
    for (message, buffer) in [(too_early, "x"), (unawaited, "x"), (overwritten, "output")] {
        assert!(message.contains(&format!("%{buffer}.buffer is used while it is in")), "{message}");
    }
    let unfinished = refusal(&|steps| drop(steps.pop()));
    assert!(unfinished.contains("in flight when the call ends"), "{unfinished}");
}

#[test]
fn strict_mode_poisons_a_buffer_in_flight() {
    // The first batch fails while the second is on its way.
    let text = r#"ir { input %x: f32[1]  %stop = Equal(%x, %x)  Check(%stop, message="stop")
        return %x }"#;
    let (monitor, system) = (&Monitor::default(), lowered(text));
    let buffer = system.chips[0].variables.iter().find(|it| it.name == "x.buffer").unwrap().clone();
    let simulator = Simulator::new(Arc::new(verify(system, monitor).unwrap()), monitor).unwrap();
    let mut machine = Machine::new(Arc::new(simulator), &Weights::new(), monitor).unwrap();
    let modes =
        [(poptile_sim::Mode::Tiles, 1.0f32.to_le_bytes()), (poptile_sim::Mode::Strict, [0xff; 4])];
    for (mode, bytes) in modes {
        let (x, host) = (tensor(&[3], |_| 1.0), &Default::default());
        assert!(
            machine.run((None, &[x.view()]), mode, host, &mut Default::default(), monitor).is_err()
        );
        assert_eq!(
            machine.tile_memory(buffer.layout.first_tile, buffer.addresses()).unwrap(),
            bytes
        );
    }
}
