//! The nodes that cannot be compiled. Only those count that an output depends on.

use std::collections::HashSet;

use poptile_graph::{Diagnostic, Error};

use crate::proto::NodeProto;
use crate::read::used_names;

/// Why some names have no value, in the order of their nodes.
#[derive(Default)]
pub(super) struct Refusals<'a>(Vec<(&'a [String], Vec<Diagnostic>)>);

impl<'a> Refusals<'a> {
    pub fn add(&mut self, names: &'a [String], reasons: Vec<Diagnostic>) {
        self.0.push((names, reasons));
    }

    /// One error with the reasons that bear on the names `returned`.
    pub fn into_error(self, nodes: &[NodeProto], returned: &[&str]) -> Error {
        let mut needed: HashSet<&str> = returned.iter().copied().collect();
        let is_needed = |needed: &HashSet<&str>, names: &[String]| {
            names.iter().any(|name| !name.is_empty() && needed.contains(name.as_str()))
        };
        for node in nodes.iter().rev() {
            if is_needed(&needed, &node.output) {
                needed.extend(used_names(node));
            }
        }
        let relevant = self.0.into_iter().filter(|(names, _)| is_needed(&needed, names));
        Error::Unsupported(relevant.flat_map(|(_, reasons)| reasons).collect())
    }
}
