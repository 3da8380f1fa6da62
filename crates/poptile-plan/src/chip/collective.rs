//! Planning an op of all replicas.

use poptile_graph::{Result, TensorType};
use poptile_ipu::{CollectiveCall, StepKind};
use poptile_ir::Collective;

use super::planner::ChipPlanner;
use super::value::Value;

impl ChipPlanner<'_> {
    /// A result of its operand's shape gets its operand's layout.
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
            let layout = self.splitter.even_layout(&result.shape, 1);
            (operand.clone(), self.temporary("", result.clone(), layout), Vec::new())
        };
        if let Some(from) = self.for_host(&operand)? {
            self.step(StepKind::Collective(CollectiveCall { op, ty: operand.ty, from, to }));
        }
        self.viewed(&self.whole(to), &back)
    }
}
