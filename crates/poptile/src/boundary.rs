//! What the library's callers see differently from a program.
//!
//! From `optimized` on, complex tensors are real, with a last axis of 2. The bytes are the same, so
//! crossing the boundary changes only a type. And an output whose shape depends on data is padded,
//! with its lengths as further outputs, which callers do not see.

use poptile_graph::{Result, Tensor, TensorType, TensorView, Weights, ensure};
use poptile_ipu::{Port, System};
use poptile_ir::counted::CountOutput;

/// The ports of a program with the types that the model has for them.
#[derive(Clone)]
pub(crate) struct Ports {
    pub inputs: Vec<Port>,
    /// Those that a caller gets.
    pub outputs: Vec<Port>,
    /// The same with the lengths of counted axes among them.
    pub with_counts: Vec<Port>,
}

impl Ports {
    pub fn new([inputs, outputs]: &[Vec<TensorType>; 2], program: &System) -> Result<Ports> {
        let counts = [program.inputs.len(), program.outputs.len() - program.updated_inputs.len()];
        ensure!(
            [inputs.len(), outputs.len()] == counts,
            "the program has other ports than the model"
        );
        let outputs: Vec<_> =
            program.outputs.iter().zip(outputs).map(declared).collect::<Result<_>>()?;
        let shown = outputs.iter().filter(|port| CountOutput::named(&port.name).is_none());
        Ok(Ports {
            inputs: program.inputs.iter().zip(inputs).map(declared).collect::<Result<_>>()?,
            outputs: shown.cloned().collect(),
            with_counts: outputs,
        })
    }

    /// The caller's inputs as `program` takes them.
    pub fn real_inputs<'a>(
        &self,
        given: &[TensorView<'a>],
        program: &System,
    ) -> Result<Vec<TensorView<'a>>> {
        let mut inputs = given.to_vec();
        for ((input, port), real) in inputs.iter_mut().zip(&self.inputs).zip(&program.inputs) {
            if port.ty.dtype.is_complex() {
                let (Port { name, ty, .. }, given) = (port, input.ty());
                ensure!(given == ty, "the input `{name}` must be {ty}, but is {given}");
                *input = TensorView::from_bytes(real.ty.dtype, &real.ty.shape, input.as_bytes())?;
            }
        }
        Ok(inputs)
    }
}

/// `port`, which joins the device iterations of a value of type `ty`.
fn declared((port, ty): (&Port, &TensorType)) -> Result<Port> {
    let shape = match (&port.ty.shape[..], ty.rank()) {
        _ if !ty.dtype.is_complex() => return Ok(port.clone()),
        (&[2], 0) => Vec::new(),
        // Scalars are joined on the axis of their parts.
        (&[parts], 0) => vec![parts / 2],
        (shape, rank) => shape.iter().copied().take(rank).collect(),
    };
    let whole = TensorType::new(ty.dtype, shape);
    let suits = whole.bytes() == port.ty.bytes() && whole.dtype.part() == port.ty.dtype;
    ensure!(suits, "the port `{}` does not hold a {whole}", port.name);
    Ok(Port::new(&port.name, whole))
}

/// What the program gave for `port`, as the caller expects it.
pub(crate) fn restored(tensor: &Tensor, port: &Port) -> Result<Tensor> {
    Tensor::from_shared(port.ty.clone(), tensor.shared_bytes().clone())
}

/// The weights as the optimized graphs take them.
pub(crate) fn real_weights(weights: &Weights) -> Result<Weights> {
    weights.iter().map(|(name, tensor)| Ok((name.clone(), tensor.as_real()?))).collect()
}
