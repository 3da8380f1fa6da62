//! Finding the op where accuracy is lost.

use std::sync::Arc;

use poptile::{Check, CheckOptions, Options, Overflow, Tensor, ThreadPoolBuilder};

use crate::{chip, model, tensor};

fn check(text: &str, options: &Options, x: &Tensor) -> Check {
    model(text).compile(options).unwrap().check(&[x.view()], &CheckOptions::new()).unwrap()
}

fn first_jump(check: &Check) -> Option<&str> {
    check.first_jump.map(|position| &*check.ops[position].scope)
}

const ROOT_OF_SQUARE: &str = "ir {
    input %x: f32[500]
    %half = Cast(%x, to=f16)
    %square = Mul(%half, %half) @square
    %y = Sqrt(%square) @root
    return %y
}";

#[test]
fn an_overflow_is_counted_and_named_on_one_thread_too() {
    let pool = Arc::new(ThreadPoolBuilder::new().num_threads(1).build().unwrap());
    let options = [
        Options::new(),
        Options::new().overflow(Overflow::Ieee).thread_pool(pool),
        Options::new().stochastic_rounding(true).anchor("x", None),
    ];
    for options in options {
        let found = check(ROOT_OF_SQUARE, &options, &tensor(&[500], |i| i as f32));
        let square = &found.ops[1];
        assert_eq!((found.passed, first_jump(&found)), (false, Some("square")));
        assert_eq!((square.overflows, square.range), (244, Some([0.0, 499.0 * 499.0])));
        assert!(!found.ops[2].jumps, "the root only inherits its error");
    }
}

#[test]
fn an_underflow_is_counted_and_named() {
    let found = check(ROOT_OF_SQUARE, &Options::new(), &tensor(&[500], |_| 1e-4));
    assert_eq!((found.passed, first_jump(&found)), (false, Some("square")));
    assert_eq!((found.ops[1].underflows, found.ops[1].overflows), (500, 0));
}

#[test]
fn rounding_alone_is_within_half_an_ulp() {
    let found = check(ROOT_OF_SQUARE, &Options::new(), &tensor(&[500], |i| i as f32 / 7.0));
    assert_eq!((found.passed, first_jump(&found)), (true, None));
    assert!((0.4..=0.5).contains(&found.ops[0].worst_ulps));
}

#[test]
fn cancellation_counts_in_a_whole_tensor_but_not_in_one_element() {
    let text = "ir {
        input %x: f32[500]
        %half = Cast(%x, to=f16)
        %level = Constant(value=f16[]{1000.0})
        %y = Sub(%half, %level) @difference
        return %y
    }";
    let all = check(text, &Options::new(), &tensor(&[500], |i| 1000.0 + i as f32 / 500.0));
    assert_eq!((all.passed, first_jump(&all)), (false, Some("difference")));
    let one = check(text, &Options::new(), &tensor(&[500], |i| 0.01 + 4.0 * i as f32));
    assert_eq!((one.passed, first_jump(&one)), (true, None));
    assert!(one.ops[1].worst_ulps > 1000.0);
}

#[test]
fn every_round_of_a_loop_counts() {
    let text = "ir {
        input %x: f32[4]
        %half = Cast(%x, to=f16)
        %y = Repeat(%half, count=20) { input %h: f16[4] %twice = Add(%h, %h) @body return %twice }
        return %y
    }";
    let found = check(text, &Options::new(), &tensor(&[4], |_| 1.0));
    // 2^16 to 2^20 are too large.
    assert_eq!((first_jump(&found), found.ops[1].overflows), (Some("body"), 4 * 5));
}

#[test]
fn a_model_that_fits_only_when_fused_is_still_checked() {
    let text = "ir {
        input %x: f32[256]
        %column = Reshape(%x, shape=[256,1])
        %products = Mul(%column, %x) @products
        %y = Less(%products, %x) @less
        return %y
    }";
    let options = chip("tiles = 4\nbytes_per_tile = 65536");
    let found = check(text, &options, &tensor(&[256], |i| i as f32));
    assert_eq!(found.unobserved, ["Mul in products"]);
    assert_eq!((found.passed, &*found.ops[0].scope), (true, "less"));
}
