//! The composites of layers that ONNX has an op for. All operands are floats of one dtype.

use poptile_graph::{DType, TensorType};
use poptile_ir::composite::{
    Alignment, Convolution, Divisor, Interpolation, Outside, Pooling, Product, Recurrent,
    Resampling,
};

use super::checks::check;
use super::core_ops::{convolution, reduce, sliding};
use super::extremes::max_pool;
use super::writer::{Value, Writer, flag, float, int, ints, names, text, texts};

pub(super) fn convolve(w: &mut Writer, op: &Convolution, x: &[Value]) -> Option<String> {
    match op {
        Convolution::Conv { strides, dilations, pads, groups } if !strides.is_empty() => {
            Some(w.with("Conv", &names(x), convolution(strides, dilations, pads, *groups)))
        }
        Convolution::ConvTranspose { strides, dilations, pads, groups, field }
            if !field.is_empty() =>
        {
            let spare = |i: usize| {
                let (positions, taps) = (x[0].ty.shape[2 + i], x[1].ty.shape[2 + i]);
                let used = (positions - 1) * strides[i] + (taps - 1) * dilations[i] + 1;
                (pads.0[i][0] + field[i] + pads.0[i][1])
                    .checked_sub(used)
                    .filter(|&spare| spare < strides[i])
            };
            let spare = (0..field.len()).map(spare).collect::<Option<Vec<_>>>()?;
            let mut attributes = convolution(strides, dilations, pads, *groups);
            attributes.push(ints("output_padding", &spare));
            Some(w.with("ConvTranspose", &names(x), attributes))
        }
        _ => None,
    }
}

pub(super) fn pool(w: &mut Writer, op: &Pooling, x: &Value) -> Option<String> {
    let field = x.ty.shape.get(2..).filter(|field| (1..=3).contains(&field.len()))?;
    let (name, window, strides, pads, ceil, extra) = match op {
        Pooling::MaxPool { window, strides, dilations, pads, ceil } => {
            ("MaxPool", window, strides, pads, *ceil, ints("dilations", dilations))
        }
        // Runtimes disagree on whether an overhang counts as padding.
        Pooling::AveragePool { window, strides, pads, ceil, divisor }
            if *divisor == Divisor::Unpadded || (*divisor == Divisor::Padded && !ceil) =>
        {
            let counts_pads = flag("count_include_pad", *divisor == Divisor::Padded);
            ("AveragePool", window, strides, pads, *ceil, counts_pads)
        }
        Pooling::AdaptiveAveragePool { sizes } if *sizes == vec![1; field.len()] => {
            return Some(w.op("GlobalAveragePool", &[&x.name]));
        }
        _ => return None,
    };
    let is_short = |(taps, sides): (&usize, &[usize; 2])| sides.iter().all(|side| side < taps);
    let suits = window.len() == field.len() && window.iter().zip(&pads.0).all(is_short);
    let attributes = vec![ints("kernel_shape", window), flag("ceil_mode", ceil), extra];
    let attributes = [sliding(strides, pads), attributes].concat();
    let pool = |w: &mut Writer, x: &str| w.with(name, &[x], attributes.clone());
    suits.then(|| if name == "MaxPool" { max_pool(w, x, pool) } else { pool(w, &x.name) })
}

pub(super) fn multiply(w: &mut Writer, op: &Product, x: &[Value]) -> Option<String> {
    let shape = |index: usize| &x[index].ty.shape[..];
    match op {
        Product::MatMul => Some(w.op("MatMul", &names(x))),
        Product::Linear if shape(1).len() != 2 => None,
        Product::Linear if shape(0).len() == 2 => {
            Some(w.with("Gemm", &names(x), vec![flag("transB", true)]))
        }
        Product::Linear => {
            let weight = w.op("Transpose", &[&x[1].name]);
            let product = w.op("MatMul", &[&x[0].name, &weight]);
            Some(x.get(2).map_or(product.clone(), |bias| w.op("Add", &[&product, &bias.name])))
        }
        Product::Attention { scale } if scale.to_f64() > 0.0 => {
            let &[batch, heads, queries, _] = shape(0) else { return None };
            let suits = (1..3).all(|i| shape(i).len() == 4 && shape(i)[..2] == [batch, heads]);
            let scores = [batch, heads, queries, *shape(1).get(2).filter(|_| suits)?];
            let mut operands = x.to_vec();
            if let Some(mask) = operands.get_mut(3) {
                poptile_graph::ViewOp::Broadcast(scores.to_vec()).infer(&mask.ty.shape).ok()?;
                mask.name = w.expand(&mask.name, &[batch, 1, queries, scores[3]]);
            }
            // Runtimes keep the scores in the operands' dtype, and `f16` would overflow.
            let dtype = x[0].ty.dtype;
            for operand in &mut operands {
                operand.name = w.cast(&operand.name, dtype, DType::F32);
            }
            let result = w.with("Attention", &names(&operands), vec![float("scale", *scale)]);
            Some(w.cast(&result, DType::F32, dtype))
        }
        _ => None,
    }
}

pub(super) fn resample(
    w: &mut Writer,
    op: &Resampling,
    x: &[Value],
    ty: &TensorType,
) -> Option<String> {
    let field = x[0].ty.shape.get(2..)?;
    match op {
        Resampling::Resize { sizes, scales, mode, alignment, antialias: false }
            if sizes.len() == field.len() =>
        {
            let axes = || field.iter().zip(sizes).zip(scales);
            let is_ratio = axes().all(|((&from, &to), scale)| {
                [0.0, to as f64].contains(&(scale.to_f64() * from as f64))
            });
            let is_whole = axes()
                .all(|((&from, &to), _)| to.is_multiple_of(from) && (to / from).is_power_of_two());
            let mode = match mode {
                Interpolation::Floor if is_whole => "nearest",
                Interpolation::Linear if matches!(field.len(), 2 | 3) => "linear",
                Interpolation::Cubic if field.len() == 2 => "cubic",
                _ => return None,
            };
            let transform = match alignment {
                Alignment::Origin if is_ratio => "asymmetric",
                Alignment::Edges if is_ratio => "half_pixel",
                Alignment::Corners => "align_corners",
                _ => return None,
            };
            let attributes = vec![
                text("mode", mode),
                text("coordinate_transformation_mode", transform),
                text("nearest_mode", "floor"),
            ];
            let sizes = w.sizes(&ty.shape);
            Some(w.with("Resize", &[&x[0].name, "", "", &sizes], attributes))
        }
        Resampling::GridSample { mode, outside, align_corners } => {
            let mode = match mode {
                Interpolation::Nearest => "nearest",
                Interpolation::Linear => "linear",
                _ => return None,
            };
            let grid = safe_grid(w, &x[1], field, *outside);
            let outside = match outside {
                Outside::Zeros => "zeros",
                Outside::Border => "border",
                Outside::Reflection => "reflection",
            };
            let attributes = vec![
                text("mode", mode),
                text("padding_mode", outside),
                flag("align_corners", *align_corners),
            ];
            Some(w.with("GridSample", &[&x[0].name, &grid], attributes))
        }
        _ => None,
    }
}

/// ONNX Runtime turns a position in the `field` into an `i32` unchecked. So far coordinates are moved
/// nearer where that changes no result, and the call fails on any other that is too far or NaN.
fn safe_grid(w: &mut Writer, grid: &Value, field: &[usize], outside: Outside) -> String {
    let reflects = outside == Outside::Reflection;
    let longest = field.iter().fold(1, |longest, &size| size.max(longest));
    let limit = if reflects { 1e9 / longest as f64 } else { f64::INFINITY };
    let wide = w.cast(&grid.name, grid.ty.dtype, DType::F32);
    let (distance, limit) = (w.op("Abs", &[&wide]), w.scalar(limit, DType::F32));
    let is_near = w.op("Less", &[&distance, &limit]);
    let is_far = w.op("Not", &[&is_near]);
    let fault = reduce(w, "ReduceMax", &is_far, &Vec::from_iter(0..grid.ty.rank()), false);
    check(w, &fault, "a coordinate of the grid is NaN or too large");
    if reflects {
        return grid.name.clone();
    }
    // The field ends at 1, and no element is read from more than 2 beyond it.
    let [low, high] = [-4, 4].map(|bound| w.scalar(bound, grid.ty.dtype));
    w.op("Clip", &[&grid.name, &low, &high])
}

/// A recurrent layer, whose hidden states are of the type `ty`.
pub(super) fn recur(
    w: &mut Writer,
    op: &Recurrent,
    x: &[Value],
    ty: &TensorType,
) -> Option<Vec<String>> {
    if x.last()?.ty.dtype == DType::Bool {
        return None;
    }
    // `order` says where each of ONNX's gates lies.
    let (name, order, states, reverse, mut attributes): (_, &[usize], _, _, _) = match *op {
        Recurrent::Rnn { relu, reverse } => (
            "RNN",
            &[0],
            1,
            reverse,
            vec![texts("activations", &[if relu { "Relu" } else { "Tanh" }])],
        ),
        Recurrent::Gru { linear_before_reset, reverse } => {
            ("GRU", &[1, 0, 2], 1, reverse, vec![flag("linear_before_reset", linear_before_reset)])
        }
        Recurrent::Lstm { reverse } if x.len() < 8 => ("LSTM", &[0, 3, 1, 2], 2, reverse, vec![]),
        _ => return None,
    };
    let (size, (states, weights)) = (ty.shape[2], x[1..].split_at(states));
    if weights.len() == 3 {
        return None;
    }
    let rows = order.iter().flat_map(|gate| gate * size..(gate + 1) * size).collect::<Vec<_>>();
    let (rows, axis) = (w.sizes(&rows), w.sizes(&[0]));
    let mut operands = vec![x[0].name.clone()];
    for weight in weights {
        let ordered = w.op("Gather", &[&weight.name, &rows]);
        operands.push(w.op("Unsqueeze", &[&ordered, &axis]));
    }
    let biases = match &operands.split_off(3)[..] {
        [input, hidden] => w.with("Concat", &[input, hidden], vec![int("axis", 1)]),
        _ => String::new(),
    };
    operands.extend([biases, String::new()]);
    operands.extend(states.iter().map(|state| w.op("Unsqueeze", &[&state.name, &axis])));
    attributes.extend([
        int("hidden_size", size),
        text("direction", if reverse { "reverse" } else { "forward" }),
    ]);
    let operands: Vec<_> = operands.iter().map(String::as_str).collect();
    let results = w.node(name, &operands, attributes, 1 + states.len());
    let types = [ty].into_iter().chain(states.iter().map(|state| &state.ty));
    Some(results.iter().zip(types).map(|(result, ty)| w.reshape(result, &ty.shape)).collect())
}
