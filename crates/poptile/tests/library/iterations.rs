//! Device iterations and output modes.

use std::num::NonZeroUsize;

use poptile::{Mode, Options, OutputMode, Stage};

use crate::{chip, model, tensor};

/// Returns the buffer as it found it, twice its input, and the input's sum; and adds to the buffer.
const ACCUMULATOR: &str = "ir {
    input %x: f32[2]
    buffer %total: f32[2]
    %next = Add(%total, %x)
    %twice = Add(%x, %x)
    %sum = ReduceSum(%x, axes=[0], keep=false)
    VarUpdate(%total, %next)
    VarUpdate(%x, %twice)
    return %total, %x, %sum
}";

fn iterating(options: Options, count: usize, mode: OutputMode) -> Options {
    options.device_iterations(NonZeroUsize::new(count).unwrap()).output_mode(mode)
}

#[test]
fn each_mode_returns_its_iterations_and_state_carries_through_all() {
    type Outputs = [&'static [f64]; 3];
    // The four iterations get [0,1], [2,3], [4,5] and [6,7].
    let cases: [(_, Outputs, &[usize]); 4] = [
        (
            OutputMode::All,
            [
                &[0., 0., 0., 1., 2., 4., 6., 9.],
                &[0., 1., 2., 3., 4., 5., 6., 7.],
                &[1., 5., 9., 13.],
            ],
            &[4],
        ),
        (OutputMode::Final, [&[6., 9.], &[6., 7.], &[13.]], &[]),
        (OutputMode::Sum, [&[8., 14.], &[12., 16.], &[28.]], &[]),
        (OutputMode::Every(2), [&[0., 1., 6., 9.], &[2., 3., 6., 7.], &[5., 13.]], &[2]),
    ];
    let mut model = model(ACCUMULATOR);
    model.set_weights([("total", tensor(&[2], |_| 0.0))]).unwrap();
    for (output_mode, expected, scalar_shape) in cases {
        for (finest, mode) in [(false, Mode::Tiles), (true, Mode::Tiles), (true, Mode::Strict)] {
            let executable = model
                .compile(&iterating(chip("tiles = 3").finest_split(finest), 4, output_mode))
                .unwrap();
            assert!(executable.stage(Stage::Tiles).contains("repeat"));
            let mut session = executable.session_with(mode).unwrap();
            let outputs = session.run(&[tensor(&[8], |i| i as f32).view()]).unwrap();
            assert_eq!(
                outputs.iter().map(|output| output.to_f64_vec()).collect::<Vec<_>>(),
                expected
            );
            assert_eq!(outputs[2].shape(), scalar_shape);
            assert_eq!(outputs.updated_input("x"), Some(&tensor(&[8], |i| 2.0 * i as f32)));
            assert_eq!(session.weight("total").unwrap().to_f64_vec(), [12.0, 16.0]);
        }
    }
}

#[test]
fn iterations_multiply_the_cycles_and_leave_the_memory() {
    let report = |count| {
        model(ACCUMULATOR)
            .compile(&iterating(Options::new(), count, OutputMode::All))
            .unwrap()
            .report()
    };
    assert_eq!(
        (report(50).cycles.total, report(50).memory),
        (50 * report(1).cycles.total, report(1).memory)
    );
}

#[test]
fn a_period_must_divide_the_iterations() {
    for period in [0, 3] {
        let error = model(ACCUMULATOR)
            .compile(&iterating(Options::new(), 4, OutputMode::Every(period)))
            .unwrap_err();
        assert!(error.to_string().contains("does not divide 4 device iterations"));
    }
}
