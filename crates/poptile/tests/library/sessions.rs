//! Running: weights, state, and what the data can get wrong.

use std::sync::Arc;

use poptile::{Error, Mode, Options, Session, Stage, Tensor, TensorView, ThreadPoolBuilder};

use crate::{assert_close, chip, model, tensor};

const MODES: [Mode; 3] = [Mode::Tiles, Mode::Strict, Mode::Evaluate];

fn session(text: &str, weights: &[(&str, Tensor)], mode: Mode) -> Session {
    let mut model = model(text);
    model.set_weights(weights.to_vec()).unwrap();
    model.compile(&chip("tiles = 6").finest_split(true)).unwrap().session_with(mode).unwrap()
}

#[test]
fn a_folded_batch_norm_is_folded_again_for_new_weights() {
    let text = "ir {
        input %x: f32[1,1,3]
        parameter %w: f32[1,1,1]
        parameter %scale: f32[1]
        parameter %shift: f32[1]
        buffer %mean: f32[1]
        buffer %variance: f32[1]
        %c = Conv(%x, %w, strides=[1], dilations=[1], pads=[0,0], groups=1)
        %y = BatchNormalization(%c, %scale, %shift, %mean, %variance, epsilon=0.0)
        return %y
    }";
    let one = |value: f32| tensor(&[1], |_| value);
    let filter = |value: f32| tensor(&[1, 1, 1], |_| value);
    let weights = [
        ("w", filter(2.0)),
        ("scale", one(3.0)),
        ("shift", one(5.0)),
        ("mean", one(1.0)),
        ("variance", one(4.0)),
    ];
    let x = tensor(&[1, 1, 3], |i| i as f32);
    let formula = |w: f32, variance: f32| {
        tensor(&[1, 1, 3], |i| (w * i as f32 - 1.0) / variance.sqrt() * 3.0 + 5.0)
    };
    for mode in MODES {
        let mut session = session(text, &weights, mode);
        assert!(!session.executable().stage(Stage::Tiles).contains("Sqrt"));
        assert_close(&session.run(&[x.view()]).unwrap()[0], &formula(2.0, 4.0));
        session.set_weights([("variance", one(9.0))]).unwrap();
        assert_close(&session.run(&[x.view()]).unwrap()[0], &formula(2.0, 9.0));
        session.set_weights([("w", filter(-1.0))]).unwrap();
        assert_close(&session.run(&[x.view()]).unwrap()[0], &formula(-1.0, 9.0));
        assert_eq!(session.weight("w").unwrap(), filter(-1.0));

        // A set with one bad weight changes none, and other sessions never saw any of this.
        assert!(session.set_weights([("variance", one(1.0)), ("w", one(1.0))]).is_err());
        assert_close(&session.run(&[x.view()]).unwrap()[0], &formula(-1.0, 9.0));
        let mut other = session.executable().session_with(mode).unwrap();
        assert_close(&other.run(&[x.view()]).unwrap()[0], &formula(2.0, 4.0));
    }
}

const LOOKUP_AND_COUNT: &str = r#"aten {
    input %ids: i64[2]
    parameter %table: f32[5,2]
    buffer %total: f32[2,2]
    %rows = aten.embedding(%table, %ids) @embed at "net.py:3"
    %sum = aten.add_(%total, %rows)
    %doubled = aten.mul_(%ids, 2)
    return %sum
}"#;

fn counter(mode: Mode) -> Session {
    session(
        LOOKUP_AND_COUNT,
        &[("table", tensor(&[5, 2], |i| i as f32)), ("total", tensor(&[2, 2], |_| 0.0))],
        mode,
    )
}

fn ids(values: &[i64; 2]) -> [TensorView<'_>; 1] {
    [TensorView::new(&[2], values).unwrap()]
}

#[test]
fn a_buffer_keeps_its_state_and_a_changed_input_comes_back() {
    for mode in MODES {
        let mut session = counter(mode);
        session.run(&ids(&[0, 4])).unwrap();
        session.set_weights([("table", tensor(&[5, 2], |i| 10.0 * i as f32))]).unwrap();
        let outputs = session.run(&ids(&[1, 1])).unwrap();
        assert_eq!(outputs.len(), 1);
        assert_eq!(outputs[0].as_slice::<f32>().unwrap(), [20.0, 31.0, 28.0, 39.0]);
        assert_eq!(session.weight("total").unwrap(), outputs[0]);
        assert_eq!(outputs.updated_input("ids").unwrap().as_slice::<i64>().unwrap(), [2, 2]);
    }
}

#[test]
fn an_index_out_of_range_names_the_op_and_changes_nothing() {
    for (mode, index) in MODES.into_iter().zip([5, -1, i64::MAX]) {
        let mut session = counter(mode);
        let error = session.run(&ids(&[0, index])).unwrap_err();
        assert!(matches!(error, Error::Runtime(_)));
        let expected = format!(
            "Embedding in embed (net.py:3): index {index} is out of range for an axis of size 5"
        );
        assert_eq!(error.to_string(), expected);
        assert_eq!(
            session.run(&ids(&[1, 0])).unwrap()[0].as_slice::<f32>().unwrap(),
            [2.0, 3.0, 0.0, 1.0]
        );
    }
}

#[test]
fn an_integer_division_by_zero_names_its_own_op_inside_a_fused_map() {
    let text = "ir { input %n: i64[2] %q = Div(%n, %n) @ratio %y = Neg(%q) @flip return %y }";
    for mode in MODES {
        let error = session(text, &[], mode).run(&ids(&[3, 0])).unwrap_err();
        assert_eq!(error.to_string(), "Div in ratio: integer division by zero");
    }
}

#[test]
fn wrong_inputs_and_weights_are_named() {
    for mode in MODES {
        let mut session = counter(mode);
        assert!(session.run(&[]).unwrap_err().to_string().contains("takes 1 inputs, but got 0"));
        let error = session.run(&[tensor(&[2], |_| 0.0).view()]).unwrap_err().to_string();
        assert!(error.contains("`ids` must be i64[2], but is f32[2]"), "{error}");
        let error = session.weight("tabel").unwrap_err().to_string();
        assert_eq!(
            error,
            "the model has no weight `tabel`; the nearest is `table`; it has table, total"
        );
    }
    let error = model(LOOKUP_AND_COUNT).compile(&Options::new()).unwrap().session().unwrap_err();
    assert!(error.to_string().contains("without values for its weights `table`"), "{error}");
}

#[test]
fn strict_and_tiles_give_the_same_bits_on_one_thread_and_on_two() {
    let text = "ir {
        input %x: f32[2,24,30,30]
        input %w: f32[40,24,3,3]
        %c = Conv(%x, %w, strides=[1,1], dilations=[1,1], pads=[1,1,1,1], groups=1)
        %g = Gelu(%c, approximate=false)
        %n = LayerNormalization(%g, axis=1, epsilon=0.00001)
        %y = Softmax(%n, axis=1)
        return %y
    }";
    let (x, w) = (
        tensor(&[2, 24, 30, 30], |i| (i as f32).sin()),
        tensor(&[40, 24, 3, 3], |i| (i as f32 * 0.7).cos()),
    );
    let run = |threads, mode| {
        let pool = Arc::new(ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
        let executable = model(text).compile(&Options::new().thread_pool(pool)).unwrap();
        executable.session_with(mode).unwrap().run(&[x.view(), w.view()]).unwrap()
    };
    let first = run(1, Mode::Tiles);
    assert!(
        [run(2, Mode::Tiles), run(1, Mode::Strict), run(2, Mode::Strict)]
            .iter()
            .all(|other| *other == first)
    );
    assert!(run(1, Mode::Evaluate) == run(2, Mode::Evaluate));
    assert_close(&first[0], &run(2, Mode::Evaluate)[0]);
}

/// A softmax of large scores would turn the least difference into a wrong class.
#[test]
fn equal_rows_and_columns_of_a_product_get_equal_bits_on_whichever_tile() {
    for (rows, depth, columns) in [(1, 2048, 1000), (1, 700, 333), (3, 512, 1001), (17, 300, 250)] {
        let text = format!(
            "ir {{ input %x: f32[{rows},{depth}]  input %w: f32[{depth},{columns}]
            %y = MatMul(%x, %w)  return %y }}"
        );
        let x = tensor(&[rows, depth], |i| ((i % depth) as f32).sin());
        let w = tensor(&[depth, columns], |i| ((i / columns) as f32 * 0.7).cos());
        for tiles in [4, 64, 1472] {
            let executable = model(&text)
                .compile(&chip(&format!("tiles = {tiles}\nbytes_per_tile = 4194304")))
                .unwrap();
            let mut session = executable.session().unwrap();
            let y = session.run(&[x.view(), w.view()]).unwrap()[0].to_f64_vec();
            assert!(y.iter().all(|&own| own == y[0]), "{rows}x{depth}x{columns} on {tiles} tiles");
        }
    }
}

#[test]
fn a_long_sum_or_product_stays_accurate() {
    let text = "ir {
        input %x: f32[4000000]
        %mean = ReduceMean(%x, axes=[0], keep=false)
        %dot = MatMul(%x, %x)
        return %mean, %dot
    }";
    let x = tensor(&[4_000_000], |i| (i as f32).sin().abs());
    let values = x.to_f64_vec();
    let exact = [values.iter().sum::<f64>() / 4e6, values.iter().map(|v| v * v).sum()];
    let executable = model(text).compile(&Options::new()).unwrap();
    for mode in [Mode::Tiles, Mode::Evaluate] {
        let outputs = executable.session_with(mode).unwrap().run(&[x.view()]).unwrap();
        for (output, exact) in outputs.iter().zip(exact) {
            assert_close(output, &tensor(&[], |_| exact as f32));
        }
    }
}

#[test]
fn a_window_may_span_more_than_a_tile() {
    let text = "ir {
        input %x: f32[1,1,904,904]
        input %w: f32[1,1,4,4]
        %max = MaxPool(%x, window=[904,904], strides=[1,1], dilations=[1,1], pads=[0,0,0,0], ceil=false)
        %conv = Conv(%x, %w, strides=[4,4], dilations=[301,301], pads=[0,0,3,0], groups=1)
        return %max, %conv
    }";
    let (x, w) =
        (tensor(&[1, 1, 904, 904], |i| (i * 5 % 1001) as f32), tensor(&[1, 1, 4, 4], |i| i as f32));
    let values = x.as_slice::<f32>().unwrap();
    let sum = (0..16).map(|tap| tap as f32 * values[tap / 4 * 301 * 904 + tap % 4 * 301]).sum();
    let mut session = model(text).compile(&Options::new()).unwrap().session().unwrap();
    let outputs = session.run(&[x.view(), w.view()]).unwrap();
    assert_eq!(*outputs, [tensor(&[1; 4], |_| 1000.0), tensor(&[1; 4], |_| sum)]);
}
