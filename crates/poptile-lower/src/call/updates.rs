//! Storing the new values of weights.
//!
//! Every read must see the old value, and a batch that fails should change no weight. So a store
//! comes after both, but no later than that if it is large: the weight would be held twice until
//! then.

use std::collections::{BTreeMap, HashMap};

use poptile_graph::Result;
use poptile_ipu::{Action, Program, Step, VariableId};
use poptile_kernels::{BinaryOp, Instruction, Kernel, ScalarOp};

use crate::control::Update;
use crate::emit::Emitter;
use crate::value::Storage;

/// A value of less than one part in this many of a tile waits for the end, and shares one sync
/// there.
const NEGLIGIBLE: usize = 1024;

impl Emitter<'_> {
    /// Emits the stores, and moves the large ones back as far as the step `earliest`, if there is
    /// one.
    pub(super) fn store_weights(
        &mut self,
        updates: Vec<Update>,
        earliest: Option<usize>,
    ) -> Result<()> {
        let (mut assignments, mut remote) = (Vec::new(), Vec::new());
        for Update { target, value, location, .. } in updates {
            self.location = location;
            let Storage::Host(host, _) = target.storage else { continue };
            if let Some(slot) = self.remote_of(host) {
                remote.push((slot, self.owned(&value)?, self.location.clone()));
            } else {
                let (variable, ops) = self.home(host);
                assignments.push((variable, self.viewed(&value, &ops)?));
            }
        }
        let deliveries = self.deliveries(&assignments)?;
        let mut stores = Vec::new();
        for (slot, value, location) in remote {
            stores.push(Step { action: self.store_action(slot, &value)?, location });
        }
        stores.extend(deliveries.into_iter().map(|delivery| Step {
            action: Action::Exchange(vec![delivery]),
            location: self.location.clone(),
        }));
        self.hosts.forget_loads();
        let end = self.program.steps.len();
        insert_early(&mut self.program, stores, earliest.unwrap_or(end));
        Ok(())
    }
}

#[derive(PartialEq, Eq, Hash)]
enum Memory {
    Variable(VariableId),
    Remote(usize),
}

fn touched(action: &Action) -> impl Iterator<Item = Memory> {
    let remote = match action {
        Action::Load { from: slot, .. } | Action::Store { to: slot, .. } => Some(slot.remote),
        _ => None,
    };
    let variables = [action.reads(), action.writes()].concat();
    variables.into_iter().map(Memory::Variable).chain(remote.map(Memory::Remote))
}

fn insert_early(program: &mut Program, stores: Vec<Step>, earliest: usize) {
    let (mut last_uses, mut safe, mut gaps, mut depth) = (HashMap::new(), earliest, Vec::new(), 0);
    for (at, action) in program.steps.iter().map(|step| &step.action).enumerate().skip(earliest) {
        // A step may come between any two but an exchange and its vertices, or their stages.
        let follows_exchange =
            at > 0 && matches!(program.steps[at - 1].action, Action::Exchange(_));
        let is_joined =
            action.is_fused() || (follows_exchange && matches!(action, Action::Compute(_)));
        gaps.extend((depth == 0 && !is_joined).then_some(at));
        depth +=
            i32::from(action.opens()) - i32::from(matches!(action, Action::Else | Action::End));
        last_uses.extend(touched(action).map(|memory| (memory, at + 1)));
        safe = if can_fail(action) { at + 1 } else { safe };
    }
    let end = program.steps.len();
    let mut places: BTreeMap<usize, Vec<Step>> = BTreeMap::new();
    for mut store in stores {
        let ready = touched(&store.action).filter_map(|memory| last_uses.get(&memory).copied());
        let ready = ready.fold(safe, usize::max);
        let source = &program[store.action.reads()[0]];
        let is_large = source.bytes_per_tile() >= program.target.bytes_per_tile / NEGLIGIBLE;
        let gap = gaps.get(gaps.partition_point(|&gap| gap < ready)).filter(|_| is_large);
        if gap.is_some() {
            store.location = source.location.clone();
        }
        let steps = places.entry(gap.copied().unwrap_or(end)).or_default();
        match (steps.last_mut().map(|last| &mut last.action), &mut store.action) {
            (Some(Action::Exchange(all)), Action::Exchange(one)) => all.append(one),
            _ => steps.push(store),
        }
    }
    let old = program.steps.split_off(earliest);
    for (at, step) in (earliest..).zip(old.into_iter().map(Some).chain([None])) {
        program.steps.extend(places.remove(&at).into_iter().flatten().chain(step));
    }
}

/// Whether the data or the host can make a step fail, with floating-point exceptions off.
fn can_fail(action: &Action) -> bool {
    let Action::Compute(compute) = action else {
        return matches!(action, Action::Check { .. } | Action::HostCall(_));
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
