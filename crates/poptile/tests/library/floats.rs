//! Overflow, traps and stochastic rounding, which every mode and number of threads agrees on.

use std::sync::Arc;

use poptile::{Error, Mode, Options, Overflow, Tensor, ThreadPoolBuilder};

use crate::{chip, model, tensor};

const SQUARES: &str = "ir {
    input %x: f32[400,500]
    %half = Cast(%x, to=f16)
    %y = Mul(%half, %half) @square
    return %y
}";

/// The squares of those from 256 on are too large.
fn ramp() -> Tensor {
    tensor(&[400, 500], |i| (i % 500) as f32)
}

/// Every mode, on one thread and on three, with one split and the finest.
fn ways() -> impl Iterator<Item = (Options, Mode)> {
    let options = |threads| {
        let pool = ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        chip("tiles = 37").thread_pool(Arc::new(pool)).finest_split(threads > 1)
    };
    [Mode::Tiles, Mode::Strict, Mode::Evaluate]
        .into_iter()
        .flat_map(move |mode| [1, 3].map(|threads| (options(threads), mode)))
}

#[test]
fn overflows_are_replaced_and_counted_alike() {
    for (overflow, value) in [(Overflow::Saturate, 65504.0), (Overflow::Ieee, f64::INFINITY)] {
        for (options, mode) in ways() {
            let executable = model(SQUARES).compile(&options.overflow(overflow)).unwrap();
            let mut session = executable.session_with(mode).unwrap();
            let squares = session.run(&[ramp().view()]).unwrap()[0].to_f64_vec();
            assert_eq!(squares.iter().filter(|&&square| square == value).count(), 400 * 244);
            let [counted] = &session.report().overflows[..] else { panic!("one op overflows") };
            assert_eq!(
                (&*counted.op, &*counted.scope, counted.count),
                ("Mul", "square", 400 * 244)
            );
        }
    }
}

#[test]
fn a_trap_names_the_first_overflow() {
    for (options, mode) in ways() {
        let executable = model(SQUARES).compile(&options.floating_point_exceptions(true)).unwrap();
        let error = executable.session_with(mode).unwrap().run(&[ramp().view()]).unwrap_err();
        let Error::Runtime(trap) = error else { panic!("{error}") };
        assert_eq!(trap.location.to_string(), "Mul in square");
        assert!(trap.message.contains("overflow in f16, in Mul("), "{trap}");
        assert_eq!(trap.message.contains("on tile"), mode != Mode::Evaluate);
    }
}

#[test]
fn stochastic_rounding_draws_alike() {
    let run = |options: Options, mode: Mode| {
        let executable = model(SQUARES).compile(&options).unwrap();
        executable.session_with(mode).unwrap().run(&[ramp().view()]).unwrap()
    };
    let results: Vec<_> =
        ways().map(|(options, mode)| run(options.stochastic_rounding(true), mode)).collect();
    assert!(results.iter().all(|result| *result == results[0]));
    assert!(results[0] != run(Options::new(), Mode::Tiles));
}
