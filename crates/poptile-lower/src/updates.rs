//! Where the new values of weights are stored.
//!
//! Every read must see the old value, and a batch that fails should change no weight. So a store
//! comes after both, but no later than that if it is large: the weight would be held twice until
//! then.

use std::collections::{BTreeMap, HashMap};

use poptile_ipu::{Step, StepKind, Target, Variable, VariableId};
use poptile_kernels::{BinaryOp, Instruction, Kernel, ScalarOp};

/// A value of less than one part in this many of a tile waits for the end, and shares one sync
/// there.
const NEGLIGIBLE: usize = 1024;

#[derive(PartialEq, Eq, Hash)]
enum Memory {
    Variable(VariableId),
    Remote(usize),
}

fn touched(kind: &StepKind) -> impl Iterator<Item = Memory> {
    let remote = match kind {
        StepKind::Load { from: slot, .. } | StepKind::Store { to: slot, .. } => Some(slot.remote),
        _ => None,
    };
    let variables = [kind.reads(), kind.writes()].concat();
    variables.into_iter().map(Memory::Variable).chain(remote.map(Memory::Remote))
}

/// Adds `stores` to the end of `steps`, but the large ones as early as the position `earliest`.
pub(crate) fn insert_stores(
    steps: &mut Vec<Step>,
    stores: Vec<Step>,
    earliest: usize,
    variables: &[Variable],
    target: &Target,
) {
    let (mut last_uses, mut safe, mut gaps) = (HashMap::new(), earliest, Vec::new());
    for (at, kind) in steps.iter().map(|step| &step.kind).enumerate().skip(earliest) {
        // A step may come between any two but an exchange and its vertices, or their stages.
        let follows_exchange = at > 0 && matches!(steps[at - 1].kind, StepKind::Exchange(_));
        let is_joined =
            kind.is_fused() || (follows_exchange && matches!(kind, StepKind::Compute(_)));
        gaps.extend((!is_joined).then_some(at));
        let mut within = vec![kind];
        while let Some(kind) = within.pop() {
            within.extend(kind.bodies().flatten().map(|step| &step.kind));
            last_uses.extend(touched(kind).map(|memory| (memory, at + 1)));
            safe = if can_fail(kind) { at + 1 } else { safe };
        }
    }
    let end = steps.len();
    let mut places: BTreeMap<usize, Vec<Step>> = BTreeMap::new();
    for mut store in stores {
        let ready = touched(&store.kind).filter_map(|memory| last_uses.get(&memory).copied());
        let ready = ready.fold(safe, usize::max);
        let source = &variables[store.kind.reads()[0].0];
        let is_large = source.bytes_per_tile() >= target.bytes_per_tile / NEGLIGIBLE;
        let gap = gaps.get(gaps.partition_point(|&gap| gap < ready)).filter(|_| is_large);
        if gap.is_some() {
            store.location = source.location.clone();
        }
        let batch = places.entry(gap.copied().unwrap_or(end)).or_default();
        match (batch.last_mut().map(|last| &mut last.kind), &mut store.kind) {
            (Some(StepKind::Exchange(all)), StepKind::Exchange(one)) => all.append(one),
            _ => batch.push(store),
        }
    }
    let old = steps.split_off(earliest);
    for (at, step) in (earliest..).zip(old.into_iter().map(Some).chain([None])) {
        steps.extend(places.remove(&at).into_iter().flatten().chain(step));
    }
}

/// Whether the data or the host can make a step fail, with floating-point exceptions off.
fn can_fail(kind: &StepKind) -> bool {
    let StepKind::Compute(compute) = kind else {
        return matches!(kind, StepKind::Check { .. } | StepKind::HostCall(_));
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
