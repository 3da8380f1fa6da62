//! An estimate of the tile memory that holds no variable: code, exchange tables and stacks.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use poptile_kernels::Kernel;

use crate::loads::{Load, Loads};
use crate::movement::Movement;
use crate::{Compute, Numbered, Program, StepKind};

/// The bytes of one address.
const POINTER: usize = 4;

impl Program {
    /// The bytes that each tile needs above its variables. A tile without variables needs none.
    ///
    /// Calls of one function share code: a step that differs from an earlier one of the function
    /// only in its addresses needs memory only for those.
    pub fn overhead(&self) -> Vec<usize> {
        let target = &self.target;
        let mut loads = Loads::default();
        let mut add = |tiles: Range<usize>, bytes: usize| loads.add(tiles, bytes as u64);
        let mut codelets: HashMap<_, Range<usize>> = HashMap::new();
        let (mut shared, mut within) = (HashSet::new(), None);
        for Numbered { at, last, kind, .. } in self.walk() {
            if let StepKind::Call { function, .. } = kind {
                within = Some((function, last));
            }
            let function = within.filter(|&(_, end)| at < end).map(|(function, _)| function);
            let is_known = function.is_some_and(|f| !shared.insert((f, self.fingerprint(kind))));
            let variables = [kind.reads(), kind.writes()].concat();
            variables.iter().for_each(|&id| add(self[id].layout.tile_range(), POINTER));
            match kind {
                _ if is_known => {}
                StepKind::Exchange(deliveries) => {
                    for (to, transfer) in deliveries
                        .iter()
                        .flat_map(|d| d.transfers.iter().map(|transfer| (&self[d.to], transfer)))
                    {
                        let from = &self[transfer.from];
                        let counts = Movement { from, to, mapping: &transfer.mapping }.messages();
                        for (variable, count) in [from, to].into_iter().zip(counts) {
                            add(variable.layout.tile_range(), count * target.message_bytes);
                        }
                    }
                }
                StepKind::Compute(Compute { kernel, inputs, output, .. }) => {
                    let Range { start, end } = self[*output].layout.tile_range();
                    add(start..end, target.vertex_bytes);
                    let dtype = self[*inputs.first().unwrap_or(output)].ty.dtype;
                    let users = codelets.entry((codelet(kernel), dtype)).or_insert(start..end);
                    *users = users.start.min(start)..users.end.max(end);
                }
                _ => (variables.iter())
                    .for_each(|&id| add(self[id].layout.tile_range(), target.vertex_bytes)),
            }
        }
        codelets.into_values().for_each(|tiles| add(tiles, target.codelet_bytes));
        let on_tile = |(code, data): (u64, usize)| match data {
            0 => 0,
            _ => code as usize + target.stack_bytes,
        };
        loads.each(target.tiles).zip(self.high_water(|_| true)).map(on_tile).collect()
    }

    /// All that a step's code depends on, apart from addresses.
    fn fingerprint(&self, kind: &StepKind) -> u64 {
        let mut hasher = DefaultHasher::new();
        for id in [kind.reads(), kind.writes()].concat() {
            (&self[id].ty, &self[id].layout).hash(&mut hasher);
        }
        match kind {
            StepKind::Exchange(_) => {
                kind.transfers().iter().for_each(|t| t.mapping.hash(&mut hasher))
            }
            StepKind::Compute(compute) => compute.kernel.to_string().hash(&mut hasher),
            other => std::mem::discriminant(other).hash(&mut hasher),
        }
        hasher.finish()
    }
}

/// What tells a kernel's machine code apart. Sizes and strides are in the vertex, not in the code.
fn codelet(kernel: &Kernel) -> String {
    match kernel {
        Kernel::Reduce(op, _) => format!("reduce {}", op.name()),
        Kernel::Window(op, _) => format!("window {}", op.name()),
        Kernel::Contract(_, partials) => format!("product {partials:?}"),
        _ => kernel.to_string(),
    }
}
