//! Ops whose gradient in PyTorch is not that of their formula, in a way that the file does not keep.
//!
//! For training, a reader gives them an attribute, and canonicalization makes their results
//! `Underived`. So training is refused if a gradient reaches one, and only then.

use std::collections::{BTreeSet, HashMap};

use poptile_graph::{Error, Location, Node, Result, ValueId};
use poptile_ir::Builder;
use poptile_ir::composite::Annotation;

use crate::AtenOp;

const ATTRIBUTE: &str = "poptile:unknown_gradient";

/// Why a gradient is not known.
#[derive(Clone, Copy)]
pub(crate) enum Cause {
    /// The op is in the `forward` of an `autograd.Function`.
    Function,
    /// It is in a block that sets the grad mode, to a value that the file has lost.
    GradMode,
    /// libtorch gives an output of a closure another gradient than it gives that of the trace.
    Trace,
}

impl Cause {
    fn name(self) -> &'static str {
        match self {
            Cause::Function => "autograd.Function",
            Cause::GradMode => "no_grad",
            Cause::Trace => "tch::no_grad",
        }
    }

    fn message(self) -> &'static str {
        match self {
            Cause::Function => {
                "the gradient passes a `forward` that is not a registered module's, as that of an \
                 autograd.Function is, and the file has no backward for it; train the module from \
                 Python, or write the function with ordinary ops and detach()"
            }
            Cause::GradMode => {
                "the gradient passes a no_grad or enable_grad block or an autograd.Function, which \
                 the file does not keep; use detach(), or save a .pt2 file before \
                 run_decompositions()"
            }
            Cause::Trace => {
                "libtorch gives this output another gradient than its trace has, as it does with \
                 tch::no_grad in the closure; use detach()"
            }
        }
    }

    pub fn mark(self, location: Location) -> Location {
        location.with_attributes([(ATTRIBUTE.to_owned(), self.name().to_owned())])
    }
}

/// For each marked value that is no float, the `ir` floats that it was computed from. A function may
/// give a gradient to what it only compares.
#[derive(Default)]
pub(crate) struct Sources(HashMap<ValueId, BTreeSet<ValueId>>);

impl Sources {
    /// The `results` that `node` became on these `operands`, made `Underived` if it is marked.
    pub fn guard(
        &mut self,
        b: &mut Builder,
        node: &Node<AtenOp>,
        operands: &[ValueId],
        mut results: Vec<ValueId>,
    ) -> Result<Vec<ValueId>> {
        if node.location.attribute(ATTRIBUTE).is_none() {
            return Ok(results);
        }
        let floats = operands.iter().filter(|&&operand| b.dtype(operand).part().is_float());
        let behind = node.operands.iter().filter_map(|operand| self.0.get(operand)).flatten();
        let sources: BTreeSet<_> = floats.chain(behind).copied().collect();
        for (&old, new) in node.results.iter().zip(&mut results) {
            if b.dtype(*new).part().is_float() {
                let operands: Vec<_> = [*new].into_iter().chain(sources.iter().copied()).collect();
                *new = b.op(Annotation::Underived, &operands)?;
            } else {
                self.0.insert(old, sources.clone());
            }
        }
        Ok(results)
    }
}

/// `error`, with the cause in each refusal to differentiate a marked op.
#[doc(hidden)]
pub fn explain_unknown_gradients(error: Error) -> Error {
    let Error::Unsupported(mut refusals) = error else { return error };
    for refusal in refusals.iter_mut().filter(|refusal| refusal.location.op() == Some("Underived"))
    {
        let (at, causes) = (&refusal.location, [Cause::Function, Cause::GradMode, Cause::Trace]);
        if let Some(cause) = causes.iter().find(|x| at.attribute(ATTRIBUTE) == Some(x.name())) {
            refusal.message = cause.message().to_owned();
            refusal.location = Location::new(at.scope(), at.source().unwrap_or_default());
        }
    }
    Error::Unsupported(refusals)
}
