//! The casts within a `torch.autocast` block, which a program leaves to the dispatcher.
//!
//! Which ops autocast changes depends on the device and on PyTorch's version. But it always casts an
//! op's float operands to the dtype of its result, and the file records that dtype. So an op whose
//! operands would give another dtype, or none, is one of them.

use poptile_graph::{DType, Location, Result};

use super::Replay;
use crate::dtypes;
use crate::export::schema::{Argument, Node};
use crate::record::{Recorder, Value};

impl Replay<'_> {
    /// Casts the arguments of `node` as autocast did.
    pub(super) fn autocast(
        &self,
        name: &str,
        node: &Node,
        arguments: &mut [(Option<&str>, Value)],
        recorder: &mut Recorder,
        at: &Location,
    ) -> Result<()> {
        // An op that writes in place is never cast.
        let Some(dtype) = self.autocast_dtype(node).filter(|_| !name.ends_with('_')) else {
            return Ok(());
        };
        // Attention would take a mask of another dtype, but autocast casts that too.
        let is_cast = name == "aten.scaled_dot_product_attention"
            || recorder.type_of_call(name, arguments).is_none_or(|ty| ty.dtype != dtype);
        if !is_cast {
            return Ok(());
        }
        arguments.iter_mut().try_for_each(|(_, value)| cast(value, dtype, recorder, at))
    }

    /// The dtype of the node's first result, if autocast is on for its device and could give that.
    fn autocast_dtype(&self, node: &Node) -> Option<DType> {
        let first = match node.outputs.first().filter(|_| self.modes.autocast.contains(&true))? {
            Argument::Tensor(only) => only,
            Argument::Tensors(all) => all.first()?,
            _ => return None,
        };
        let meta = self.graph.tensor_values.get(&first.name)?;
        let is_on = self.modes.autocast[usize::from(meta.device.kind != "cpu")];
        dtypes::from_export(meta.dtype).ok().filter(|&dtype| is_on && is_eligible(dtype))
    }
}

fn cast(value: &mut Value, dtype: DType, recorder: &mut Recorder, at: &Location) -> Result<()> {
    match *value {
        Value::List(ref mut items) => {
            items.iter_mut().try_for_each(|x| cast(x, dtype, recorder, at))?
        }
        Value::Tensor(x) if is_eligible(recorder.ty(x).dtype) && recorder.ty(x).dtype != dtype => {
            *value = recorder.apply("aten.to", [value.clone(), Value::DType(dtype)], at)?;
        }
        _ => {}
    }
    Ok(())
}

fn is_eligible(dtype: DType) -> bool {
    dtype.is_float() && dtype != DType::F64
}
