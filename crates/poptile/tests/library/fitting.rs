//! Trading cycles for memory: slices, recomputation, outlining, and the advice when nothing fits.

use std::fmt::Write;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use poptile::{
    DType, Error, Executable, Mode, Model, Options, Partials, Remedy, Sgd, Stage, Tensor,
    TensorKind, Training,
};

use crate::{assert_close, chip, tensor};

fn noise(shape: &[usize], seed: usize) -> Tensor {
    tensor(shape, |i| (((i + seed) * 7919 % 1009) as f32 - 504.0) / 2000.0)
}

/// The model of `text`, with noise for its weights.
fn with_weights(text: &str) -> Model {
    let mut model = crate::model(text);
    let weights = model.weights().iter().enumerate();
    let weights: Vec<_> =
        weights.map(|(i, port)| (port.name.clone(), noise(&port.ty.shape, i))).collect();
    model.set_weights(weights).unwrap();
    model
}

/// The outputs of one call, and then the weights that it leaves.
fn results(executable: &Executable) -> Vec<Tensor> {
    let input = |port: &poptile::Port| match (port.ty.dtype, &port.ty.shape) {
        (DType::I64, shape) => Tensor::new(shape, &Vec::from_iter(0..shape[0] as i64)).unwrap(),
        (_, shape) => noise(shape, port.name.len()),
    };
    let inputs: Vec<_> = executable.inputs().iter().map(input).collect();
    let mut session = executable.session_with(Mode::Strict).unwrap();
    let mut all = session.run(&Vec::from_iter(inputs.iter().map(Tensor::view))).unwrap().to_vec();
    let parameters = executable.weights().iter().filter(|port| port.ty.dtype == DType::F32);
    all.extend(parameters.map(|port| session.weight(&port.name).unwrap()));
    all
}

/// Compiles for 16 tiles of so many bytes, and holds the results to those of a roomy chip.
fn squeezed(text: &str, bytes: usize, options: impl Fn(Options) -> Options) -> Executable {
    let compile = |bytes| with_weights(text).compile(&options(tiles_of(bytes))).unwrap();
    let (tight, roomy) = (compile(bytes), compile(1 << 26));
    assert_eq!(roomy.report().fit, None);
    results(&tight).iter().zip(results(&roomy)).for_each(|(a, b)| assert_close(a, &b));
    tight
}

fn tiles_of(bytes: usize) -> Options {
    chip(&format!("tiles = 16\nbytes_per_tile = {bytes}"))
}

fn trained(options: Options) -> Options {
    options.training(Training::new(Sgd::new(0.5)))
}

fn remedies(text: &str, options: &Options) -> Vec<Remedy> {
    match with_weights(text).compile(options) {
        Err(Error::DoesNotFit(why)) => why.remedies,
        other => panic!("{other:?}"),
    }
}

/// Its scores take 4 MiB.
const ATTENTION: &str = "ir {
  input %q: f32[1024,8]
  parameter %k: f32[8,1024]
  parameter %v: f32[1024,8]
  %scores = MatMul(%q, %k) @scores
  %weights = Softmax(%scores, axis=1) @softmax
  %mixed = MatMul(%weights, %v) @mix
  %square = Mul(%mixed, %mixed)
  %loss = ReduceSum(%square, axes=[0,1], keep=false)
  Objective(%loss)
  return %mixed
}";

#[test]
fn attention_scores_larger_than_the_chip_never_exist_whole() {
    for options in [std::convert::identity, trained] {
        let executable = squeezed(ATTENTION, 128 << 10, options);
        let fit = executable.report().fit.unwrap();
        assert_eq!(fit.sliced[0].scope, "scores");
        assert!(!executable.stage(Stage::Optimized).contains("[1024,1024]"));
    }
}

#[test]
fn logits_larger_than_the_chip_feed_their_loss_in_slices() {
    let text = "ir {
      input %h: f32[512,8]
      input %labels: i64[512]
      parameter %w: f32[2048,8]
      %logits = Linear(%h, %w) @head
      %loss = CrossEntropyLoss(%logits, %labels, ignore_index=3, smoothing=0.0, reduction=\"Mean\")
      Objective(%loss)
      return %loss
    }";
    let fit = squeezed(text, 128 << 10, trained).report().fit.unwrap();
    assert!(fit.sliced.iter().all(|chain| chain.slices > 1) && !fit.sliced.is_empty(), "{fit}");
}

#[test]
fn an_empty_tensor_among_layers_in_slices_is_left_whole() {
    let text = "ir {
      input %x: f32[4096,8]
      parameter %w: f32[512,8]
      %h = Linear(%x, %w)
      %t = Tanh(%h)
      %none = Slice(%t, starts=[0,0], sizes=[4096,0])
      %other = Reshape(%none, shape=[4096,0,2])
      %sums = ReduceSum(%other, axes=[1], keep=false)
      %y = ReduceSum(%t, axes=[1], keep=true)
      %z = Add(%y, %sums)
      return %z, %other
    }";
    // Its operand then stays whole too, which is too large unless it is the input.
    let refused = with_weights(text).compile(&tiles_of(128 << 10));
    assert!(matches!(refused, Err(Error::DoesNotFit(_))));
    let text = text.replace("Slice(%t", "Slice(%x");
    assert!(!squeezed(&text, 128 << 10, |same| same).report().fit.unwrap().sliced.is_empty());
}

#[test]
fn a_proportion_from_the_user_is_kept_and_the_search_is_offered() {
    let fixed = |proportion| tiles_of(128 << 10).available_memory_proportion(proportion);
    assert_eq!(with_weights(ATTENTION).compile(&fixed(0.3)).unwrap().report().fit, None);
    let deep = tower(32, 256, None);
    assert_eq!(remedies(&deep, &trained(fixed(0.6)))[0], Remedy::AutomaticFit);
    let error = with_weights(ATTENTION).compile(&fixed(1.5)).unwrap_err();
    assert_eq!(error.to_string(), "the memory proportion 1.5 is not from 0 to 1");
}

/// Layers that each keep `256 * batch` bytes for the backward pass, with a checkpoint after every
/// so many. Each takes a mean over the batch, so none can run on a slice of it.
fn tower(depth: usize, batch: usize, checkpoints: Option<usize>) -> String {
    let mut text = format!("ir {{ input %h0: f32[{batch},64] parameter %w: f32[64,64]\n");
    for i in 1..=depth {
        let last = if checkpoints.is_some_and(|every| i % every == 0) {
            format!("%t{i} = Tanh(%l{i}) @layers.{i}\n%h{i} = RecomputationCheckpoint(%t{i})")
        } else {
            format!("%h{i} = Tanh(%l{i}) @layers.{i}")
        };
        writeln!(text, "%p{i} = Linear(%h{}, %w) @layers.{i}", i - 1).unwrap();
        writeln!(text, "%m{i} = ReduceMean(%p{i}, axes=[0], keep=true) @layers.{i}").unwrap();
        writeln!(text, "%l{i} = Sub(%p{i}, %m{i}) @layers.{i}\n{last}").unwrap();
    }
    format!(
        "{text} %loss = ReduceMean(%h{depth}, axes=[0,1], keep=false) Objective(%loss) return %loss }}"
    )
}

#[test]
fn activations_that_do_not_fit_are_computed_again_at_a_reported_cost() {
    let text = tower(32, 256, None);
    let report = squeezed(&text, 128 << 10, trained).report();
    let fit = report.fit.unwrap();
    assert!(fit.recomputed_ops > 0 && fit.extra_cycles > 0, "{fit}");
}

#[test]
fn checkpoints_save_memory_and_change_no_result() {
    let [plain, marked] = [None, Some(4)].map(|checkpoints| {
        with_weights(&tower(32, 256, checkpoints)).compile(&trained(tiles_of(1 << 20))).unwrap()
    });
    results(&plain).iter().zip(results(&marked)).for_each(|(a, b)| assert_close(a, &b));
    let [plain, marked] = [plain.report(), marked.report()];
    assert!(marked.memory.max_tile_bytes * 3 < plain.memory.max_tile_bytes * 2, "{marked}{plain}");
    assert!(marked.cycles.compute > plain.cycles.compute);
}

/// The advice for the model of `text` at `batch`, each piece of which has been followed.
fn followed(text: &dyn Fn(usize) -> String, batch: usize, options: &Options) -> Vec<Remedy> {
    let advice = remedies(&text(batch), options);
    for &remedy in &advice {
        let options = options.clone();
        let (batch, options) = match remedy {
            Remedy::Batch(size) => (size, options),
            Remedy::HalfPrecision => (batch, options.precision(DType::F16)),
            Remedy::HalfPartials => (batch, options.partials(Partials::F16)),
            Remedy::Ipus(count) => (batch, options.ipus(NonZeroUsize::new(count).unwrap())),
            Remedy::StreamedWeights => (batch, options.off_chip(TensorKind::Weights, 2)),
            Remedy::StreamedActivations => (batch, options.off_chip(TensorKind::Activations, 2)),
            other => panic!("{other}"),
        };
        with_weights(&text(batch)).compile(&options).unwrap_or_else(|e| panic!("{remedy}: {e}"));
    }
    advice
}

/// Layers whose weights take 256 KiB each.
fn heavy(depth: usize, batch: usize) -> String {
    let mut text = format!("ir {{ input %h0: f32[{batch},256]\n");
    (1..=depth).for_each(|i| writeln!(text, "parameter %w{i}: f32[256,256]").unwrap());
    (1..=depth).for_each(|i| writeln!(text, "%h{i} = Linear(%h{}, %w{i})", i - 1).unwrap());
    format!("{text} return %h{depth} }}")
}

#[test]
fn all_that_a_refusal_advises_does_fit() {
    let advice = followed(&|batch| tower(4, batch, None), 8192, &trained(tiles_of(128 << 10)));
    // Each of the 8,192 samples takes 256 bytes in each of about eight values, on a chip of 2 MiB.
    assert!(matches!(advice[0], Remedy::Batch(512..)), "{advice:?}");

    let advice = followed(&|batch| heavy(10, batch), 4, &tiles_of(128 << 10));
    assert_eq!(advice, [Remedy::HalfPrecision, Remedy::Ipus(2), Remedy::StreamedWeights]);
    let error = with_weights(&heavy(10, 4)).compile(&tiles_of(128 << 10)).unwrap_err().to_string();
    assert!(error.contains("would fit in f16 (`Options::precision(DType::F16)`)"), "{error}");
}

#[test]
fn what_would_not_help_is_not_advised() {
    // A streamed weight is loaded whole.
    let wide = |batch| {
        format!(
            "ir {{ input %x: f32[{batch},512] parameter %w: f32[1280,512] %y = Linear(%x, %w) return %y }}"
        )
    };
    assert_eq!(followed(&wide, 4, &tiles_of(128 << 10)), [Remedy::HalfPrecision, Remedy::Ipus(2)]);

    let no_streaming = chip("tiles = 16\nbytes_per_tile = 131072\nstreaming_bytes = 4096");
    assert!(!followed(&|x| heavy(10, x), 4, &no_streaming).contains(&Remedy::StreamedWeights));
}

#[test]
fn f16_partial_sums_are_advised_where_those_in_f32_are_what_does_not_fit() {
    let text =
        "ir { input %x: f16[1,768,16] input %y: f16[1,16,768] %z = MatMul(%x, %y) return %z }";
    let (product, options) = (|_| text.to_owned(), tiles_of(128 << 10).skip_pass("slice_chains"));
    assert!(followed(&product, 1, &options).contains(&Remedy::HalfPartials));
}

/// How many times a compile plans and lowers the model, and whether it fits.
fn attempts(text: &str, options: Options) -> (usize, bool) {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    let options = options.on_progress(move |progress| {
        counter.fetch_add(usize::from(progress.phase == "attempt"), Ordering::Relaxed);
        ControlFlow::Continue(())
    });
    let fits = with_weights(text).review(&options).unwrap().report().fits;
    (count.load(Ordering::Relaxed), fits)
}

#[test]
fn a_search_or_a_refusal_makes_at_most_five_times_the_attempts_of_a_compile_that_fits_at_once() {
    let on_two: fn(Options) -> Options = |options| options.ipus(NonZeroUsize::new(2).unwrap());
    type Change = fn(Options) -> Options;
    let cases: [(String, Change, bool); 8] = [
        (ATTENTION.to_owned(), std::convert::identity, true),
        (ATTENTION.to_owned(), trained, true),
        (tower(32, 256, None), trained, true),
        (tower(4, 8192, None), trained, false),
        (heavy(10, 4), std::convert::identity, false),
        (heavy(10, 256), on_two, true),
        (heavy(20, 4), on_two, false),
        (heavy(4, 8192), on_two, false),
    ];
    for (case, (text, options, fits)) in cases.into_iter().enumerate() {
        let (at_once, _) = attempts(&text, options(tiles_of(1 << 26)));
        let (count, has_fitted) = attempts(&text, options(tiles_of(128 << 10)));
        assert!(has_fitted == fits && count <= 5 * at_once, "case {case}: {count}, {has_fitted}");
    }
}

#[test]
fn repeated_layers_share_their_code_unless_attributes_keep_them_apart() {
    let compile = |attribute: &dyn Fn(usize) -> usize| {
        let mut text = String::from("ir { input %h0: f32[64,64]\n");
        (1..=8).for_each(|i| writeln!(text, "parameter %w{i}: f32[64,64]").unwrap());
        for i in 1..=8 {
            let place = format!("@layers.{i} with [\"__outline:layer\"=\"{}\"]", attribute(i));
            writeln!(text, "%l{i} = Linear(%h{}, %w{i}) {place}", i - 1).unwrap();
            writeln!(text, "%h{i} = Softmax(%l{i}, axis=1) {place}").unwrap();
        }
        with_weights(&(text + "return %h8 }")).compile(&tiles_of(1 << 20)).unwrap()
    };
    let (shared, apart) = (compile(&|_| 0), compile(&|layer| layer));
    let calls =
        |executable: &Executable| executable.stage(Stage::Optimized).matches("Call(").count();
    assert_eq!([calls(&shared), calls(&apart)], [8, 0]);
    let code = |executable: &Executable| executable.report().memory.overhead_tile_bytes;
    assert!(code(&shared) < code(&apart));
    results(&shared).iter().zip(results(&apart)).for_each(|(a, b)| assert_close(a, &b));
}

#[test]
fn the_small_weights_of_many_repeated_layers_do_not_all_lie_on_one_tile() {
    const LAYERS: usize = 400;
    let mut text = String::from("ir { input %h0: f32[1,8]\n");
    (1..=LAYERS).for_each(|i| writeln!(text, "parameter %w{i}: f32[8,8]").unwrap());
    for i in 1..=LAYERS {
        writeln!(text, "%l{i} = Linear(%h{}, %w{i}) @layers.{i}", i - 1).unwrap();
        writeln!(text, "%h{i} = Softmax(%l{i}, axis=1) @layers.{i}").unwrap();
    }
    let executable = squeezed(&format!("{text} return %h{LAYERS} }}"), 96 << 10, |same| same);
    assert_eq!(executable.stage(Stage::Optimized).matches("Call(").count(), LAYERS);
    assert_eq!(executable.report().fit, None);
}

#[test]
fn the_code_of_many_ops_that_each_take_a_few_tiles_is_spread_over_the_others() {
    const OPS: usize = 3000;
    let mut text = String::from("ir { input %v0: f32[256,2]\n");
    for i in 1..=OPS {
        writeln!(text, "%v{i} = Scan(%v{}, op=\"Sum\", axis=1)", i - 1).unwrap();
    }
    let executable = squeezed(&format!("{text} return %v{OPS} }}"), 64 << 10, |same| same);
    assert_eq!(executable.report().fit, None);
}

/// The bytes of variables on the one tile of a chip.
fn data_bytes(text: &str) -> usize {
    let memory = crate::model(text).compile(&chip("tiles = 1")).unwrap().report().memory;
    memory.max_tile_bytes - memory.overhead_tile_bytes
}

#[test]
fn a_map_overwrites_an_operand_that_it_reads_last() {
    assert_eq!(data_bytes("ir { input %x: f32[4096] %y = Tanh(%x) return %y }"), 4 * 4096);
    assert_eq!(data_bytes("ir { input %x: f32[4096] %y = Tanh(%x) return %y, %x }"), 8 * 4096);
}

#[test]
fn each_large_value_is_used_up_before_the_next_is_made() {
    let (mut text, all) = (String::from("ir { input %x: f32[128,4]\n"), 0..4);
    all.clone().for_each(|i| writeln!(text, "parameter %w{i}: f32[128,4]").unwrap());
    all.clone().for_each(|i| writeln!(text, "%l{i} = Linear(%x, %w{i})").unwrap());
    all.for_each(|i| writeln!(text, "%r{i} = ReduceMax(%l{i}, axes=[1], keep=false)").unwrap());
    assert!(data_bytes(&(text + "return %r0, %r1, %r2, %r3 }")) < 2 * 4 * 128 * 128);
}

#[test]
fn a_bias_an_activation_and_a_residual_run_in_the_vertices_of_their_product() {
    let text = "ir {
      input %x: f32[256,256]
      parameter %w: f32[256,256]
      parameter %b: f32[256]
      %l = Linear(%x, %w, %b)
      %sum = Add(%l, %x)
      %y = Relu(%sum)
      return %y
    }";
    let tiles = crate::model(text).stage(Stage::Tiles, &Options::new()).unwrap();
    let map = tiles.lines().find(|line| line.contains("Max(")).unwrap();
    assert!(map.trim_start().starts_with("then "), "{tiles}");
}
