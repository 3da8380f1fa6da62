//! Tracing, with the check that no value was frozen into the graph.

use std::collections::HashSet;

use poptile_aten::{Captured, Variable};
use poptile_graph::text::{Style, print};
use poptile_graph::{InputKind, Result, invalid};
use tch::nn::{ModuleT, VarStore};
use tch::{Kind, TchError, Tensor};

use crate::convert::{duplicate, from_tch, libtorch};
use crate::gradients::Closure;
use crate::record::record;

/// Captures what `forward` does to tensors of the types of `inputs`.
///
/// The variables of `store` become the model's weights, under their names, and the inputs its
/// samples. `forward` runs several times on copies of both, so neither
/// changes. No other thread may use the variables meanwhile. A panic in `forward` becomes an error.
///
/// # Limits
///
/// - Only calls into libtorch are seen. Sizes are frozen, so the model takes the types of `inputs`
///   alone.
/// - A value read from a tensor into Rust would be frozen too. So `forward` is traced again with
///   other inputs and variables, and refused if the graph differs. A branch that both runs take the
///   same way is not found.
/// - `tch` fills a tensor made from Rust data (`from_slice`, `Tensor::from`) where the tracer cannot
///   see. Making one within `forward` is refused; make it before, and close over it.
/// - Tensors that `forward` closes over and that are not in `store`, views of variables among them,
///   are captured by value. They must not need gradients, and must not be written to.
/// - There are no source lines. An op's scope is the path of the variable that it reads, if any.
/// - `tch::no_grad` within `forward` leaves no mark. So libtorch's gradients are compared with those
///   of the trace, and training on an output where they differ is refused; use `detach`. To compare
///   them, a closure that draws random numbers has libtorch's generator seeded from itself.
///
/// ```
/// use tch::nn::{self, Module};
/// use tch::{Device, Kind, Tensor};
///
/// let store = nn::VarStore::new(Device::Cpu);
/// let layer = nn::linear(store.root() / "fc", 4, 2, Default::default());
/// let x = Tensor::randn([3, 4], (Kind::Float, Device::Cpu));
/// let model = poptile_trace::trace(|x| vec![layer.forward(&x[0]).relu()], &store, &[x])?;
/// assert_eq!(model.weights()["fc.weight"].shape(), [2, 4]);
/// # Ok::<(), poptile_graph::Error>(())
/// ```
pub fn trace(
    forward: impl Fn(&[Tensor]) -> Vec<Tensor>,
    store: &VarStore,
    inputs: &[Tensor],
) -> Result<Captured> {
    let _no_grad = tch::no_grad_guard();
    let samples: Vec<_> = inputs.iter().map(from_tch).collect::<Result<_>>()?;
    let (variables, tensors) = variables_of(store)?;
    let capture = |values: &dyn Fn(&Tensor) -> Result<Tensor, TchError>| {
        let copy = |x: &Tensor| values(&x.f_detach()?.f_contiguous()?);
        let copies = |all: &[Tensor]| all.iter().map(copy).collect::<Result<Vec<_>, _>>();
        let (inputs, values) =
            (copies(inputs).map_err(libtorch)?, copies(&tensors).map_err(libtorch)?);
        Captured::from_trace(record(&forward, &inputs, &tensors, &values)?, &samples, &variables)
    };
    let types: Vec<_> = samples.iter().map(|sample| sample.ty().clone()).collect();
    let text = |model: &Captured| Result::Ok(print("aten", &model.bind(&types)?, Style::default()));

    let model = capture(&duplicate)?;
    let first = text(&model)?;
    // Other integers may be no valid divisors or indices.
    let other = capture(&|x| altered(x, true)).or_else(|_| capture(&|x| altered(x, false)));
    let (second, other) = other
        .and_then(|other| Ok((text(&other)?, other)))
        .map_err(|error| error.context("when traced again with other values"))?;
    let difference = match first.lines().zip(second.lines()).find(|(one, other)| one != other) {
        Some((one, other)) => format!("`{}` became `{}`", one.trim(), other.trim()),
        None if model.weights() != other.weights() => "a tensor that it closes over changed".into(),
        None => {
            let closure = Closure { forward: &forward, inputs, variables: &tensors };
            let outputs = closure.outputs_with_other_gradients(model.bind(&types)?.outputs().len());
            return Ok(model.with_unknown_gradients(outputs));
        }
    };
    Err(invalid!(
        "the closure depends on values that it reads from tensors, which a trace would freeze: \
         with other values, {difference}; keep them in tensors, and choose with `where_self`"
    ))
}

/// [`trace`] of a module of one input, in eval mode. Every `nn::Module` is a [`ModuleT`].
pub fn trace_module(module: &impl ModuleT, store: &VarStore, input: &Tensor) -> Result<Captured> {
    trace(|inputs| vec![module.forward_t(&inputs[0], false)], store, std::slice::from_ref(input))
}

/// The variables in the order of their names, as Poptile and as libtorch hold them. One that is
/// frozen counts as a buffer, so training leaves it alone.
fn variables_of(store: &VarStore) -> Result<(Vec<Variable>, Vec<Tensor>)> {
    let trainable: HashSet<_> = store.trainable_variables().iter().map(Tensor::data_ptr).collect();
    let mut named: Vec<_> = store.variables().into_iter().collect();
    named.sort_by(|(one, _), (other, _)| one.cmp(other));
    let describe = |(name, tensor): (String, Tensor)| {
        let is_parameter = trainable.contains(&tensor.data_ptr()) && tensor.requires_grad();
        let kind = if is_parameter { InputKind::Parameter } else { InputKind::Buffer };
        let value = from_tch(&tensor).map_err(|error| error.context(&name))?;
        Ok((Variable { name, kind, value, is_contiguous: tensor.is_contiguous() }, tensor))
    };
    named.into_iter().map(describe).collect()
}

/// Values whose signs, sums and extremes differ from those of `x`. Integers move towards zero, so
/// that indices stay in range.
fn altered(x: &Tensor, integers_too: bool) -> Result<Tensor, TchError> {
    match x.f_kind()? {
        _ if x.f_is_floating_point()? => x.f_mul_scalar(-0.75)?.f_add_scalar(0.0625),
        _ if !integers_too => duplicate(x),
        Kind::Bool => x.f_logical_not(),
        _ if x.f_any()?.f_int64_value(&[])? == 0 => x.f_ones_like(),
        _ => x.f_div_scalar_mode(2, "trunc"),
    }
}
