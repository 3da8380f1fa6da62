//! What the rewrites that move a write past other steps need to know of those, and to do to them.

use poptile_graph::View;
use poptile_ipu::{Delivery, StepKind, Variable, VariableId};
use poptile_kernels::{BinaryOp, Instruction, Kernel, ScalarOp};

/// The value and the destination of a delivery, if those have the same type and layout.
pub(crate) fn plain_copy(
    delivery: &Delivery,
    variables: &[Variable],
) -> Option<(VariableId, VariableId)> {
    let Delivery { to, fill: None, transfers } = delivery else { return None };
    let [transfer] = &transfers[..] else { return None };
    let (value, destination) = (&variables[transfer.from.0], &variables[to.0]);
    let is_plain = (&value.ty, &value.layout) == (&destination.ty, &destination.layout)
        && transfer.mapping == View::contiguous(&value.ty.shape).copy_out();
    is_plain.then_some((transfer.from, *to))
}

/// Whether the data or the host can make a step fail, with floating-point exceptions off. A loop that
/// may never end counts, since it must then be cancelled.
pub(crate) fn can_fail(kind: &StepKind) -> bool {
    let StepKind::Compute(compute) = kind else {
        return matches!(
            kind,
            StepKind::Check { .. } | StepKind::HostCall(_) | StepKind::While { .. }
        );
    };
    match &compute.kernel {
        Kernel::Gather(_) | Kernel::Scatter(..) => true,
        Kernel::Map(map) => map.instructions().iter().any(|(instruction, dtype)| {
            let divides = |op| matches!(op, ScalarOp::Binary(BinaryOp::Div | BinaryOp::Rem));
            !dtype.is_float()
                && matches!(instruction, Instruction::Apply { op, .. } if divides(*op))
        }),
        _ => false,
    }
}

/// Makes a step, and those of a call, read `turned(x)` in place of each variable `x`. Only vertices
/// and exchanges change.
pub(crate) fn turn_reads(kind: &mut StepKind, turned: &impl Fn(VariableId) -> VariableId) {
    let turn = |read: &mut VariableId| *read = turned(*read);
    match kind {
        StepKind::Compute(compute) => compute.inputs.iter_mut().for_each(turn),
        StepKind::Exchange(all) => {
            all.iter_mut().flat_map(|it| &mut it.transfers).for_each(|it| turn(&mut it.from));
        }
        StepKind::Call { body, .. } => {
            body.iter_mut().for_each(|step| turn_reads(&mut step.kind, turned));
        }
        _ => {}
    }
}
