//! The stages of a compile, and their texts.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use poptile_graph::text::{Style, join, print, unmarked};
use poptile_graph::{Error, Graph, Operation, Result, TensorType, Weights, invalid};
use poptile_ipu::{Profile, System, Verified};
use poptile_passes::{Optimized, Pieces};

use crate::{Cut, Fit};

/// A form that a model passes through. Each has a text that depends only on the graph and the
/// options: never on weights, paths, time or the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// The captured graph of aten ops.
    Aten,
    /// The same, with in-place ops and writes through views resolved into pure data flow.
    Functional,
    /// The PopART-like IR.
    Ir,
    /// The IR after folding, expansion, fusion, scheduling and outlining, with the graph that
    /// prepares its weights.
    Optimized,
    /// The tile program: variables with layouts and addresses, and steps.
    Tiles,
    /// Cycles and bytes.
    Profile,
}

impl Stage {
    /// The stages in order.
    pub const ALL: &[Stage] = &[
        Stage::Aten,
        Stage::Functional,
        Stage::Ir,
        Stage::Optimized,
        Stage::Tiles,
        Stage::Profile,
    ];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Stage::Aten => "aten",
            Stage::Functional => "functional",
            Stage::Ir => "ir",
            Stage::Optimized => "optimized",
            Stage::Tiles => "tiles",
            Stage::Profile => "profile",
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Stage {
    type Err = Error;

    fn from_str(name: &str) -> Result<Stage> {
        let found = Stage::ALL.iter().copied().find(|stage| stage.name() == name);
        found.ok_or_else(|| {
            invalid!("unknown stage `{name}`; the stages are {}", join(Stage::ALL, ", "))
        })
    }
}

/// The stages made so far. A model that starts at `ir` has none before it.
#[derive(Debug, Default)]
pub(crate) struct Stages {
    /// Those up to `ir` that are only there to be shown.
    pub early: Vec<(Stage, Box<dyn Shown>)>,
    /// A saved executable has only its text.
    pub ir: Option<poptile_ir::Graph>,
    /// The weights that the compiler adds, with their first values.
    pub state: Weights,
    pub optimized: Option<Optimized>,
    pub choices: Choices,
    pub tiles: Option<(Tiles, Profile)>,
    /// Whether the stages from `optimized` on came from the cache.
    pub is_cached: bool,
}

/// The planner's choices that cannot be read from the tile programs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Choices {
    /// The types of the inputs and the outputs of one batch, before complex numbers become pairs.
    pub declared: [Vec<TensorType>; 2],
    pub fit: Option<Fit>,
    pub cuts: Vec<Cut>,
    pub is_pipelined: bool,
    /// The batches of one call, over all replicas.
    pub batches: usize,
    /// The weights, the prepared ones included, that the main graph takes in pieces.
    pub pieces: BTreeMap<String, Pieces>,
}

#[derive(Debug)]
pub(crate) enum Tiles {
    Verified(Arc<Verified>),
    /// With the reason why it does not fit.
    #[cfg(feature = "compiler")]
    Draft(System, Box<poptile_graph::OutOfMemory>),
}

/// A graph, or what a saved executable has of one.
pub(crate) trait Shown: fmt::Debug + Send + Sync {
    fn text(&self, stage: Stage, style: Style) -> String;

    #[cfg(feature = "compiler")]
    fn dot(&self, _: Style) -> Result<String> {
        Err(invalid!("a saved executable has only the text of the stages before `optimized`"))
    }
}

impl<O: Operation + fmt::Debug + Send + Sync> Shown for Graph<O> {
    fn text(&self, stage: Stage, style: Style) -> String {
        print(stage.name(), self, style)
    }

    #[cfg(feature = "compiler")]
    fn dot(&self, style: Style) -> Result<String> {
        Ok(poptile_graph::text::dot(self, style))
    }
}

/// A stage's text in each style.
#[derive(Clone, Debug)]
pub(crate) struct Texts {
    pub marked: String,
    pub with_sources: String,
}

impl Shown for Texts {
    fn text(&self, _: Stage, style: Style) -> String {
        match style {
            Style { marks: true, .. } => self.marked.clone(),
            Style { sources: true, .. } => self.with_sources.clone(),
            _ => self.marked.split_inclusive('\n').map(|line| unmarked(line).0).collect(),
        }
    }
}

impl Stages {
    /// The tile programs, which must have been made, and what they cost.
    pub fn lowered(&self) -> (&System, &Profile) {
        match self.tiles.as_ref().expect("the last stage has been made") {
            (Tiles::Verified(system), profile) => (system, profile),
            #[cfg(feature = "compiler")]
            (Tiles::Draft(system, _), profile) => (system, profile),
        }
    }

    pub fn optimized(&self) -> &Optimized {
        self.optimized.as_ref().expect("the `optimized` stage has been made")
    }

    /// One of the stages up to `ir`.
    pub fn shown(&self, stage: Stage) -> Option<&dyn Shown> {
        match &self.ir {
            Some(ir) if stage == Stage::Ir => Some(ir),
            _ => self.early.iter().find(|(other, _)| *other == stage).map(|(_, shown)| &**shown),
        }
    }

    pub fn text(&self, stage: Stage, style: Style) -> String {
        let lowered = self.tiles.is_some().then(|| self.lowered());
        let text = match stage {
            Stage::Optimized => self.optimized.as_ref().map(|optimized| optimized.text(style)),
            Stage::Tiles => lowered.map(|(system, _)| system.text(style)),
            Stage::Profile => lowered.map(|(system, profile)| profile.text(system, style)),
            _ => self.shown(stage).map(|shown| shown.text(stage, style)),
        };
        text.unwrap_or_else(|| format!("// This model starts at a later stage than `{stage}`.\n"))
    }
}
