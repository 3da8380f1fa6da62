//! Ops that the user defines.

use std::fmt;
use std::sync::Arc;

use poptile_graph::{Location, Result, TensorType, ensure, invalid};

use crate::record::Definition;
use crate::{Argument, AtenGraph, Expansion, Value};

type Forward = dyn Fn(&mut Expansion, &Call) -> Result<Vec<Value>> + Send + Sync;
type Gradient = dyn Fn(&mut Expansion, &Call, &[Value]) -> Result<Vec<Option<Value>>> + Send + Sync;

/// A definition, in aten ops, of an op that Poptile lacks.
#[derive(Clone)]
#[must_use]
pub struct CustomOp {
    name: String,
    forward: Arc<Forward>,
    gradient: Option<Arc<Gradient>>,
}

/// The arguments of one use of a [`CustomOp`].
#[derive(Debug)]
pub struct Call {
    tensors: Vec<Value>,
    arguments: Vec<(Option<String>, Argument)>,
}

impl Call {
    /// The tensors among them, in order.
    pub fn tensors(&self) -> &[Value] {
        &self.tensors
    }

    /// The one at this position among those.
    pub fn tensor(&self, position: usize) -> Result<Value> {
        let count = self.tensors.len();
        self.tensors
            .get(position)
            .copied()
            .ok_or_else(|| invalid!("it is given only {count} tensors"))
    }

    /// The argument or ONNX attribute of this name; or, since a `.pt` file has no names, the
    /// unnamed one at this position. Files leave out an argument that has its default.
    pub fn argument(&self, name: &str, position: usize) -> Option<&Argument> {
        let named = self.arguments.iter().find(|(keyword, _)| keyword.as_deref() == Some(name));
        named
            .or(self.arguments.get(position).filter(|(keyword, _)| keyword.is_none()))
            .map(|(_, value)| value)
    }
}

impl CustomOp {
    /// `name` is `aten::NAME` or a library's `NAMESPACE::NAME` for PyTorch, and `DOMAIN::NAME` for
    /// ONNX, or the name alone in its standard domain. `forward` gives the op's results.
    pub fn new(
        name: &str,
        forward: impl Fn(&mut Expansion, &Call) -> Result<Vec<Value>> + Send + Sync + 'static,
    ) -> CustomOp {
        CustomOp { name: name.replace("::", "."), forward: Arc::new(forward), gradient: None }
    }

    /// Uses this gradient in place of the expansion's. It gets the gradient of each result, and
    /// gives that of each of [`Call::tensors`], or `None` for zero.
    pub fn gradient(
        self,
        gradient: impl Fn(&mut Expansion, &Call, &[Value]) -> Result<Vec<Option<Value>>>
        + Send
        + Sync
        + 'static,
    ) -> CustomOp {
        CustomOp { gradient: Some(Arc::new(gradient)), ..self }
    }

    /// The last of `all` that has this name, which has dots for its colons.
    #[doc(hidden)]
    pub fn find<'a>(all: &'a [CustomOp], name: &str) -> Option<&'a CustomOp> {
        all.iter().rfind(|op| op.name == name)
    }

    pub(crate) fn definition(&self) -> Definition<'_> {
        let name = &self.name;
        Definition {
            name,
            graph: Box::new(|arguments, types, at| self.graph(arguments, types, at)),
        }
    }

    /// The graph of one use. Its inputs have `types`, and are the operands of `arguments`.
    #[doc(hidden)]
    pub fn graph(
        &self,
        arguments: &[poptile_graph::Argument],
        types: &[&TensorType],
        location: &Location,
    ) -> Result<AtenGraph> {
        let mut b = Expansion::new(location.within(&self.name));
        let tensors: Vec<_> = types.iter().map(|ty| b.input(ty)).collect::<Result<_>>()?;
        let arguments =
            arguments.iter().map(|x| (x.name.clone(), Argument::of(&x.value, &tensors)));
        let call = Call { arguments: arguments.collect(), tensors };
        let results = (self.forward)(&mut b, &call)?;
        let Some(gradient) = &self.gradient else { return b.finish(&results) };

        let types: Vec<_> = results.iter().map(|&x| b.ty(x).cloned()).collect::<Result<_>>()?;
        let incoming = b.recording.begin_region(&types)?.into_iter().zip(types.clone());
        let incoming: Vec<_> = incoming.map(|(value, ty)| b.typed(value, ty)).collect();
        let outgoing = gradient(&mut b, &call, &incoming)?;
        let (given, wanted) = (outgoing.len(), call.tensors.len());
        ensure!(given == wanted, "its gradient has {given} values for {wanted} tensors");
        let pairs =
            call.tensors.iter().zip(outgoing).filter_map(|(x, gradient)| Some((x.0, gradient?.0)));
        let (inputs, outgoing): (Vec<_>, Vec<_>) = pairs.unzip();
        let backward = b.recording.end_region(&outgoing)?;
        let results: Vec<_> = results.iter().map(|x| x.0).collect();
        let marked = b.recording.custom_gradient(&results, &inputs, &backward, &b.location)?;
        let marked: Vec<_> = marked.into_iter().zip(types).map(|(x, ty)| b.typed(x, ty)).collect();
        b.finish(&marked)
    }
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CustomOp").field(&self.name).finish()
    }
}
