//! The plan: where each tensor lies, and how each kernel is split over the tiles.
//!
//! It says what each kernel reads, but not how that reaches the kernel's tiles. The lowering derives
//! those exchanges, so a kernel's split and its output's layout can be changed here together without
//! touching the kernels around it.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use poptile_graph::{Location, Result, Scalar, TensorType, View};
use poptile_ipu::{
    Delivery, Layout, Port, Remote, Rounds, Split, Step, StepKind, Target, Transfer, Variable,
    VariableId,
};
use poptile_ir::Pads;
use poptile_kernels::{Group, Kernel, Signature};

/// The plans of all chips of one replica. The other fields are those of a [`poptile_ipu::System`].
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Plan {
    pub inputs: Vec<Port>,
    pub input_group: Group,
    pub has_synthetic_data: bool,
    pub outputs: Vec<Port>,
    pub updated_inputs: Vec<usize>,
    pub replicas: usize,
    pub sharded: Vec<Port>,
    pub weight_groups: BTreeMap<String, Group>,
    pub chips: Vec<ChipPlan>,
}

/// What one chip holds and does.
#[derive(Clone, Debug)]
pub struct ChipPlan {
    /// The chip.
    pub target: Target,
    /// How many of its last tiles are IO tiles.
    pub io_tiles: usize,
    /// The weights, inputs and results, with layouts but no addresses.
    pub variables: Vec<Variable>,
    /// What it has in streaming memory.
    pub remotes: Vec<Remote>,
    /// In order.
    pub ops: Vec<PlannedOp>,
}

/// Some work, and the op of the graph that it is for.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct PlannedOp {
    pub work: Work,
    pub location: Location,
}

/// What a chip does at one point of its plan. Loops, branches and calls are as in [`StepKind`].
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Work {
    /// Runs a kernel.
    Kernel(KernelCall),
    /// A step that only moves data or checks it, and so is complete as it stands.
    Step(StepKind),
    /// Gives weights their new values by these steps. The lowering may move each one back, as far as
    /// the op at the position `earliest` of the same list.
    Update {
        stores: Vec<Step>,
        earliest: Option<usize>,
    },
    Repeat {
        count: usize,
        body: Vec<PlannedOp>,
    },
    While {
        condition: VariableId,
        body: Vec<PlannedOp>,
    },
    When {
        rounds: Rounds,
        body: Vec<PlannedOp>,
    },
    If {
        condition: VariableId,
        then: Vec<PlannedOp>,
        otherwise: Vec<PlannedOp>,
    },
    Call {
        function: String,
        body: Vec<PlannedOp>,
    },
    Entry {
        name: String,
        body: Vec<PlannedOp>,
    },
}

/// One kernel over a split.
#[derive(Clone, Debug)]
pub struct KernelCall {
    /// What each vertex runs.
    pub kernel: Kernel,
    /// Which tile has which box of the iteration space.
    pub split: Split,
    /// The order in memory of operands with one axis per iteration axis, unless the kernel fixes it.
    pub order: Vec<usize>,
    /// What it reads, wherever that lies.
    pub operands: Vec<Operand>,
    /// What it writes. That has the layout which the split gives it.
    pub output: VariableId,
    /// Whether it combines its result with what the output holds.
    pub accumulates: bool,
}

/// A view of a variable, and the padding around it.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Operand {
    pub variable: VariableId,
    pub view: View,
    pub pads: Pads,
    /// The value of the padding, if there is any.
    pub fill: Option<Scalar>,
}

impl Operand {
    /// Whether a kernel that needs it with this type and layout can read its variable. A kernel reads
    /// its operands in any order of axes.
    pub fn is_in_place(&self, variables: &[Variable], ty: &TensorType, layout: &Layout) -> bool {
        let source = &variables[self.variable.0];
        self.fill.is_none()
            && source.ty == *ty
            && self.view == View::contiguous(&ty.shape)
            && *layout == Layout { order: layout.order.clone(), ..source.layout.clone() }
    }

    /// What copies it, with its padding, to a variable of type `ty`.
    pub fn delivery(&self, to: VariableId, ty: &TensorType) -> Delivery {
        let mapping = self.view.copy_into(&ty.shape, &self.pads.around(&self.view.shape()).1);
        Delivery { to, fill: self.fill, transfers: vec![Transfer { from: self.variable, mapping }] }
    }
}

impl KernelCall {
    /// The type of each operand with its padding, and the layout in which the vertices read it.
    pub fn needs(&self, variables: &[Variable]) -> Result<Vec<(TensorType, Layout)>> {
        let padded = |Operand { variable, view, pads, .. }: &Operand| {
            TensorType::new(variables[variable.0].ty.dtype, pads.around(&view.shape()).0)
        };
        let types: Vec<_> = self.operands.iter().map(padded).collect();
        let Signature { inputs, .. } =
            self.kernel.signature(&self.split.extents, &Vec::from_iter(&types))?;
        let with_layout = |(ty, operand): (TensorType, _)| {
            let layout = layout_under(&self.split, &self.order, operand, &ty.shape);
            (ty, layout)
        };
        Ok(types.into_iter().zip(&inputs).map(with_layout).collect())
    }
}

/// The layout that `split` gives a kernel's operand or output. `order` is [`KernelCall::order`].
pub(crate) fn layout_under(
    split: &Split,
    order: &[usize],
    operand: &poptile_kernels::Operand,
    shape: &[usize],
) -> Layout {
    let default =
        || if order.len() == shape.len() { order.to_vec() } else { Vec::from_iter(0..shape.len()) };
    split.layout(operand, shape, operand.order.clone().unwrap_or_else(default))
}

/// What the names of an op's variables start with: its layer, or else the op's own name.
pub fn name_stem(location: &Location) -> String {
    match location.scope() {
        "" => location.op().unwrap_or_default().to_lowercase(),
        scope => scope.to_owned(),
    }
}

impl Index<VariableId> for ChipPlan {
    type Output = Variable;

    fn index(&self, id: VariableId) -> &Variable {
        &self.variables[id.0]
    }
}

impl IndexMut<VariableId> for ChipPlan {
    fn index_mut(&mut self, id: VariableId) -> &mut Variable {
        &mut self.variables[id.0]
    }
}
