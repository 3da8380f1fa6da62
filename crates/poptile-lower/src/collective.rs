//! Lowering an op of all replicas.

use poptile_graph::{Result, TensorType};
use poptile_ipu::{Action, Gathering};
use poptile_ir::Collective;

use crate::emit::Emitter;
use crate::value::Value;

impl Emitter<'_> {
    /// A result that has its operand's elements lies as that does.
    pub fn collective(
        &mut self,
        op: Collective,
        operand: &Value,
        result: &TensorType,
    ) -> Result<Value> {
        if result.elements() == 0 {
            return Ok(Value::empty(result));
        }
        let (operand, to, back) = if matches!(op, Collective::AllReduce | Collective::FromFirst) {
            let (variable, back) = self.as_variable(operand)?;
            (self.whole(variable), self.like(variable, ".shared"), back)
        } else {
            (operand.clone(), self.spread(result, vec![0]), Vec::new())
        };
        if let Some(from) = self.for_host(&operand)? {
            self.step(Action::Collective(Gathering { op, ty: operand.ty, from, to }));
        }
        self.viewed(&self.whole(to), &back)
    }
}
