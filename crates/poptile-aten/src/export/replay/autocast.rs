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
        let Some(dtype) = self.result_dtype(node).filter(|&dtype| is_eligible(dtype)) else {
            return Ok(());
        };
        // An op that writes in place is never cast.
        if name.ends_with('_') || recorder.dtype_of_call(name, arguments) == Some(dtype) {
            return Ok(());
        }
        arguments.iter_mut().try_for_each(|(_, value)| cast(value, dtype, recorder, at))
    }

    fn result_dtype(&self, node: &Node) -> Option<DType> {
        let first = match node.outputs.first()? {
            Argument::Tensor(only) => only,
            Argument::Tensors(all) => all.first()?,
            _ => return None,
        };
        dtypes::from_export(self.graph.tensor_values.get(&first.name)?.dtype).ok()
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
