//! Loops that end on a value: their results, their cost, and stopping those that never end.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};

use poptile::{Error, Executable, Execution, Mode, Options, SessionOptions, Stage, Tensor};

use crate::{chip, model, tensor};

const MODES: [Mode; 3] = [Mode::Tiles, Mode::Strict, Mode::Evaluate];

/// Counts the steps of the Collatz sequence from `n` down to 1. From 0 it never gets there.
const COLLATZ: &str = "ir {
    input %n: i64[1]
    %zero = Constant(value=i64[1]{0})  %one = Constant(value=i64[1]{1})
    %first = NotEqual(%n, %one)
    %last, %steps = While(%first, %n, %zero, %one) @collatz {
        input %n: i64[1]  input %steps: i64[1]  input %one: i64[1]
        %two = Add(%one, %one)  %rest = Rem(%n, %two)  %is_odd = Equal(%rest, %one)
        %half = Div(%n, %two)  %twice = Add(%n, %n)  %thrice = Add(%twice, %n)  %up = Add(%thrice, %one)
        %next = Where(%is_odd, %up, %half)  %counted = Add(%steps, %one)
        %more = NotEqual(%next, %one)  %flag = Reshape(%more, shape=[])
        return %flag, %next, %counted
    }
    return %steps
}";

fn integers(values: &[i64]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

fn collatz_steps(mut n: i64) -> u64 {
    let mut steps = 0;
    while n != 1 {
        (n, steps) = (if n % 2 == 0 { n / 2 } else { 3 * n + 1 }, steps + 1);
    }
    steps
}

#[test]
fn a_loop_takes_the_rounds_that_the_data_asks_for() {
    let executable = model(COLLATZ).compile(&chip("tiles = 3")).unwrap();
    let reread = model(&executable.stage(Stage::Ir)).compile(&chip("tiles = 3")).unwrap();
    let loaded = Executable::from_bytes(executable.to_bytes().unwrap()).unwrap();
    assert!(executable.stage(Stage::Tiles).contains("while %collatz @collatz {"));
    for (executable, mode) in
        [executable, reread, loaded].iter().flat_map(|x| MODES.map(|m| (x, m)))
    {
        let mut session = executable.session_with(mode).unwrap();
        for n in [27, 1, 2, 6] {
            let outputs = session.run(&[integers(&[n]).view()]).unwrap();
            assert_eq!(outputs[0].to_f64_vec(), [collatz_steps(n) as f64]);
        }
    }
}

#[test]
fn a_loop_of_the_wrong_form_is_refused() {
    let refusal = |operands: &str, returned: &str| {
        let text = format!(
            "ir {{ input %c: bool[]  input %x: f32[2]
                %y = While({operands}) {{
                    input %h: f32[2]  %all = Less(%h, %h)  %yes = Constant(value=bool[]{{true}})
                    return {returned}
                }}
                return %y }}"
        );
        poptile::Model::from_bytes(text).unwrap_err().to_string()
    };
    assert!(refusal("%x, %x", "%yes, %h").contains("the condition is f32[2]"));
    assert!(refusal("%c, %x", "%all, %h").contains("the condition is bool[2]"));
    assert!(refusal("%c, %x", "%yes, %all").contains("the types of its first inputs"));
    assert!(refusal("%c, %x", "%yes, %h, %h").contains("the types of its first inputs"));
    assert!(refusal("%c, %x", "").contains("the next condition"));
    assert!(refusal("%c", "%yes, %h").contains("a region takes (f32[2])"));
}

#[test]
fn an_aten_condition_is_true_unless_it_is_zero() {
    let text = "aten {
        input %n: f32[1,1]  input %x: f32[2]
        %zero, %y = poptile.while_loop(%n, [%n, %x, %x]) {
            input %left: f32[1,1]  input %h: f32[2]  input %x: f32[2]
            %next = aten.sub(%left, 0.5)  %product = aten.mul(%h, %x)
            return %next, %next, %product
        }
        return %y
    }";
    let mut session = model(text).compile(&Options::new()).unwrap().session().unwrap();
    let x = tensor(&[2], |i| i as f32 + 2.0);
    for (n, expected) in [(0.0, [2.0, 3.0]), (1.5, [16.0, 81.0])] {
        let outputs = session.run(&[tensor(&[1, 1], |_| n).view(), x.view()]).unwrap();
        assert_eq!(outputs[0].to_f64_vec(), expected);
    }
}

#[test]
fn the_report_counts_one_round_and_then_those_of_the_latest_call() {
    let executable = model(COLLATZ).compile(&chip("tiles = 3")).unwrap();
    let compiled = executable.report();
    let [only] = &compiled.loops[..] else { panic!("{compiled}") };
    assert_eq!((&*only.op, &*only.scope, only.rounds), ("While", "collatz", None));
    assert!(compiled.to_string().contains("the totals count only one round"), "{compiled}");
    let mut session = executable.session().unwrap();
    assert_eq!(session.report().loops, compiled.loops);
    for n in [27, 1, 2] {
        session.run(&[integers(&[n]).view()]).unwrap();
        let (report, rounds) = (session.report(), collatz_steps(n));
        assert_eq!(report.loops[0].rounds, Some(rounds));
        let expected = compiled.cycles.total - only.round_cycles + rounds * only.round_cycles;
        assert_eq!(report.cycles.total, expected);
        assert_eq!(report.ops.iter().map(|op| op.cycles).sum::<u64>(), expected);
        assert!(session.review().stage(Stage::Profile).contains(&format!("cycles: {expected} =")));
    }
}

#[test]
fn a_branch_that_holds_a_loop_counts_as_it_was_taken() {
    let inner = COLLATZ.strip_prefix("ir ").unwrap();
    let text = format!(
        "ir {{ input %n: i64[1]  input %c: bool[]
            %y = If(%c, %n) {{ input %n: i64[1]  %a = Neg(%n)  return %a }} {inner}
            return %y }}"
    );
    let mut session = model(&text).compile(&chip("tiles = 3")).unwrap().session().unwrap();
    let mut report = |n: i64, skips: bool| {
        let skips = Tensor::from_bytes(poptile::DType::Bool, &[], &[skips.into()]).unwrap();
        session.run(&[integers(&[n]).view(), skips.view()]).unwrap();
        session.report()
    };
    let [long, skipped, short] = [report(27, false), report(27, true), report(2, false)];
    assert_eq!([&long, &skipped, &short].map(|it| it.loops[0].rounds), [111, 0, 1].map(Some));
    assert_eq!(long.cycles.total - short.cycles.total, 110 * long.loops[0].round_cycles);
    assert!(skipped.cycles.total < short.cycles.total);
}

#[test]
fn each_batch_and_replica_has_rounds_of_its_own() {
    let two = 2.try_into().unwrap();
    let on_two_chips = COLLATZ.replace("@collatz {", "@collatz with [ipu=\"1\"] {");
    let on_two_chips =
        on_two_chips.replace("NotEqual(%n, %one)", "NotEqual(%n, %one) with [ipu=\"0\"]");
    let batches = || chip("tiles = 64").device_iterations(two).replicas(two);
    for (text, options, ipu) in [
        (COLLATZ, batches(), 0),
        (COLLATZ, batches().io_tiles(32), 0),
        (&on_two_chips, batches().execution(Execution::Pipelined), 1),
        (&on_two_chips, batches().execution(Execution::Sharded), 1),
    ] {
        let executable = model(text).compile(&options).unwrap();
        for mode in [Mode::Tiles, Mode::Strict] {
            let (mut session, starts) = (executable.session_with(mode).unwrap(), [6, 27, 1, 3]);
            let outputs = session.run(&[integers(&starts).view()]).unwrap();
            assert_eq!(outputs[0].to_f64_vec(), starts.map(|n| collatz_steps(n) as f64));
            // The second replica has 27 and 3.
            let report = session.report();
            assert_eq!((report.loops[0].ipu, report.loops[0].rounds), (ipu, Some(111 + 7)));
            assert!(report.cycles.total > 118 * report.loops[0].round_cycles);
        }
    }
}

#[test]
fn replicas_cannot_meet_within_a_loop() {
    let sum =
        "Cast(%steps, to=f32)  %sum = AllReduce(%own, replicas=2)  %counted = Cast(%sum, to=i64)";
    let text = COLLATZ.replace("%counted = Add(%steps, %one)", &format!("%own = {sum}"));
    let error = model(&text).compile(&Options::new().replicas(2.try_into().unwrap())).unwrap_err();
    assert!(error.to_string().contains("within a branch or a while loop"), "{error}");
}

/// Options that cancel a call after every so many steps.
fn impatient(mode: Mode) -> SessionOptions {
    let steps = AtomicUsize::new(1);
    SessionOptions::from(mode).on_progress(move |_| {
        let is_over = steps.fetch_add(1, Ordering::Relaxed).is_multiple_of(10_000);
        if is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })
}

#[test]
fn a_loop_that_never_ends_can_be_cancelled_and_changes_no_weight() {
    // The buffer is large, and its new value is ready before the loop.
    let text = COLLATZ.replace(
        "input %n: i64[1]\n",
        "input %n: i64[1]  buffer %calls: i64[4096]
        %calls_now = Add(%calls, %n)  %unit = Constant(value=i64[1]{1})  %more = Add(%calls_now, %unit)
        VarUpdate(%calls, %more)\n",
    );
    let executable = model(&text).compile(&chip("tiles = 2")).unwrap();
    for mode in MODES {
        let options = impatient(mode).weights([("calls", integers(&[0; 4096]))]);
        let mut session = executable.session_with(options).unwrap();
        assert!(matches!(session.run(&[integers(&[0]).view()]), Err(Error::Cancelled)));
        assert_eq!(session.run(&[integers(&[6]).view()]).unwrap()[0].to_f64_vec(), [8.0]);
        assert_eq!(session.weight("calls").unwrap(), integers(&[7; 4096]));
    }
}

#[test]
fn a_loop_on_constants_and_weights_runs_only_in_a_call() {
    let text = "ir {
        parameter %w: f32[2]
        %yes = Constant(value=bool[]{true})
        %y = While(%yes, %w, %yes) { input %h: f32[2]  input %yes: bool[]  return %yes, %h }
        return %y
    }";
    let executable = model(text).compile(&Options::new()).unwrap();
    for mode in MODES {
        let options = impatient(mode).weights([("w", tensor(&[2], |_| 1.0))]);
        assert!(matches!(
            executable.session_with(options).unwrap().run(&[]),
            Err(Error::Cancelled)
        ));
    }
}
