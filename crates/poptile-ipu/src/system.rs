//! The programs of all chips of one replica, and the ports that they share.

use std::collections::BTreeMap;

use poptile_kernels::Group;

use crate::{Port, Program, StepKind, Target};

/// The most replicas, of all processes together.
pub const MAX_REPLICAS: usize = 1 << 12;

/// What an executable runs. Replicas are a count: each runs these same programs.
#[derive(Clone, Debug)]
pub struct System {
    /// What the host streams in at each call. Each time that a stream runs, every replica takes the
    /// next part in turn.
    pub inputs: Vec<Port>,
    /// The replicas that take the same part of each input.
    pub input_group: Group,
    /// Whether the streams cost nothing, and bring made-up data in place of the host's.
    pub has_synthetic_data: bool,
    /// What it streams out. Each replica has parts of its own.
    pub outputs: Vec<Port>,
    /// The inputs that the model changes in place. Their new values are the last outputs.
    pub updated_inputs: Vec<usize>,
    /// At least one.
    pub replicas: usize,
    /// The weights of which each replica holds an equal part, as a vector with zeros at the very
    /// end.
    pub sharded: Vec<Port>,
    /// For those of them that have one part for each group of replicas, the groups.
    pub weight_groups: BTreeMap<String, Group>,
    /// At least one.
    pub chips: Vec<Program>,
}

impl System {
    /// The kind of chip.
    pub fn target(&self) -> &Target {
        &self.chips[0].target
    }

    /// The replicas that hold the same part of a sharded weight.
    pub fn group_of(&self, weight: &str) -> Group {
        self.weight_groups.get(weight).copied().unwrap_or(Group::ALONE)
    }

    /// The names of its entries, if it has several programs in place of one.
    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.chips[0].steps.iter().filter_map(|step| match &step.kind {
            StepKind::Entry { name, .. } => Some(&**name),
            _ => None,
        })
    }

    /// Whether it is one chip, which waits for no other.
    pub fn is_alone(&self) -> bool {
        self.chips.len() * self.replicas == 1
    }
}
