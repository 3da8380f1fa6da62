//! Closures traced from Rust, whose weights are extra inputs of the trace.

use poptile_graph::{InputKind, Location, Result, Rewriter, SharedBytes, Tensor, ensure};

use super::{Captured, Code};
use crate::AtenGraph;
use crate::archive::Archive;
use crate::record::{Recorder, Value};
use crate::script::{Script, Structure};
use crate::unknown_gradient::Cause;
use crate::weights::{DataInput, Variable, WeightTable};

impl Captured {
    /// Reads a TorchScript archive whose `forward` takes the `samples` and then the `variables`,
    /// and ends by passing the list of its outputs to `atleast_1d`.
    #[doc(hidden)]
    pub fn from_trace(
        archive: SharedBytes,
        samples: &[Tensor],
        variables: &[Variable],
    ) -> Result<Captured> {
        let mut weights = WeightTable::default();
        let held: Vec<_> =
            variables.iter().map(|variable| weights.add_variable(variable)).collect();
        let mut script = Script::read(&Archive::open(archive)?, &mut weights)?;
        script.adapt_to_rust()?;
        let arguments = (0..samples.len()).map(Structure::Input);
        script.arguments = arguments.chain(held.into_iter().map(Structure::Held)).collect();
        ensure!(script.arguments.len() == script.arity()?, "the trace takes other inputs");

        let inputs = samples.iter().enumerate().map(|(index, sample)| DataInput {
            name: weights.input_name(&format!("input{index}")),
            ty: Some(sample.ty().clone()),
            is_strided: false,
            sample: Some(sample.clone()),
        });
        let inputs = inputs.collect();
        Ok(Captured {
            code: Code::Script(script.into()),
            weights: weights.into(),
            inputs,
            unknown_gradients: Vec::new(),
        })
    }

    /// The same trace, which may not be trained on the outputs at these positions.
    #[doc(hidden)]
    pub fn with_unknown_gradients(self, outputs: Vec<usize>) -> Captured {
        Captured { unknown_gradients: outputs, ..self }
    }

    pub(super) fn mark_outputs(
        &self,
        mut returned: Value,
        recorder: &mut Recorder,
    ) -> Result<Value> {
        if let (Value::List(outputs), true) = (&mut returned, recorder.is_training) {
            let location = Cause::Trace.mark(Location::default());
            for (at, output) in outputs.iter_mut().enumerate() {
                if self.unknown_gradients.contains(&at) {
                    *output =
                        recorder.call("aten.clone", vec![(None, output.clone())], &location)?;
                }
            }
        }
        Ok(returned)
    }
}

/// `graph` with each node that reads a weight, or a value made of weights alone, put in the scope
/// that holds the weight.
pub(super) fn with_scopes_of_weights(graph: &AtenGraph) -> Result<AtenGraph> {
    let mut scopes: Vec<Option<&str>> = vec![None; graph.value_count()];
    for weight in graph.inputs().iter().filter(|input| input.kind != InputKind::Data) {
        scopes[weight.value.index()] = Some(weight.name.rsplit_once('.').unwrap_or_default().0);
    }
    let mut rewriter = Rewriter::<_>::new(graph)?;
    for node in graph.nodes() {
        let scope = node.operands.iter().find_map(|operand| scopes[operand.index()]);
        if node.operands.iter().all(|operand| scopes[operand.index()].is_some()) {
            node.results.iter().for_each(|result| scopes[result.index()] = scope);
        }
        let (operands, attributes) =
            (rewriter.operands(node)?, node.location.attributes().to_vec());
        let location = Location::new(scope.unwrap_or(""), "").with_attributes(attributes);
        let results = rewriter.new.add_node(node.op.clone(), &operands, Vec::new(), location)?;
        let results = results.to_vec();
        rewriter.replace(&node.results, &results)?;
    }
    rewriter.finish()
}
