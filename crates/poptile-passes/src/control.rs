//! The list of passes, and the user's say in it: which to skip, which to add, and where to stop.

use std::fmt;
use std::sync::{Arc, OnceLock};

use poptile_graph::text::join;
use poptile_graph::{Error, Result, ensure, invalid, suggestion};
use poptile_ir::{Graph, Node, Op, expand, verify};

/// Each pass in order, and whether the compile can do without it.
const ALL: &[(&str, bool)] = &[
    ("canonicalize", false),
    ("specialize", false),
    ("prune", true),
    ("fold_batch_norm", true),
    ("expand", false),
    ("split_complex", false),
    ("fold_constants", true),
    ("merge_common", true),
    ("remove_dead_code", true),
    ("split_prepare", true),
    ("fuse_elementwise", true),
    ("recompute", true),
    ("slice_chains", true),
    ("schedule", true),
    ("offload", false),
    ("split_chips", false),
    ("outline", true),
];

/// A pass of the user's can come after any pass up to this one.
const LAST_OPEN: &str = "remove_dead_code";

/// A pass of the user's.
#[derive(Clone)]
pub struct AddedPass {
    /// What errors call it.
    pub name: String,
    /// The built-in pass that it follows.
    pub after: String,
    /// It may make composite ops.
    #[allow(clippy::type_complexity)]
    pub run: Arc<dyn Fn(&Graph) -> Result<Graph> + Send + Sync>,
}

impl fmt::Debug for AddedPass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} after {}", self.name, self.after)
    }
}

/// How the user has changed the passes.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Passes {
    /// By name.
    pub skipped: Vec<String>,
    /// In order.
    #[serde(skip)]
    pub added: Vec<AddedPass>,
    /// A pass that ends the compile with [`Error::Cancelled`], and leaves its graph before and
    /// after.
    #[serde(skip)]
    pub last: Option<(String, Arc<OnceLock<[Graph; 2]>>)>,
}

fn position(name: &str) -> Option<usize> {
    ALL.iter().position(|(own, _)| *own == name)
}

impl Passes {
    /// The names of all that run from the `ir` stage on, in order.
    pub fn names(&self) -> Vec<&str> {
        let added = |after| {
            self.added.iter().filter(move |pass| pass.after == after).map(|pass| &*pass.name)
        };
        ALL.iter().flat_map(|&(name, _)| [name].into_iter().chain(added(name))).skip(1).collect()
    }

    /// Whether a pass comes after the last that is the same in every plan.
    pub fn is_arranging(name: &str) -> bool {
        position(name) >= position("recompute")
    }

    /// Refuses a name that no pass has, and a change that the compile cannot take.
    pub fn check(&self) -> Result<()> {
        let names = self.names();
        for AddedPass { name, after, .. } in &self.added {
            let open =
                ALL.iter().map(|(name, _)| *name).take(position(LAST_OPEN).map_or(0, |at| at + 1));
            ensure!(
                open.clone().any(|own| own == after),
                "the pass `{name}` cannot follow `{after}`, but one of {}",
                join(open, ", ")
            );
            ensure!(
                names.iter().filter(|own| *own == name).count() == 1,
                "two passes are named `{name}`"
            );
        }
        for name in self.skipped.iter().chain(self.last.iter().map(|(name, _)| name)) {
            ensure!(
                names.contains(&&**name),
                "there is no pass `{name}`{}; the passes are {}",
                suggestion(name, &names),
                join(&names, ", ")
            );
        }
        match self.skipped.iter().find(|name| position(name).is_some_and(|at| !ALL[at].1)) {
            Some(name) => {
                Err(invalid!("the compile needs the pass `{name}`, so it cannot be skipped"))
            }
            None => Ok(()),
        }
    }

    /// Whether the user has left this pass in.
    pub fn runs(&self, name: &str) -> bool {
        self.skipped.iter().all(|skipped| skipped != name)
    }

    /// Runs a built-in pass and those that follow it, with the verifier after each.
    pub fn run(
        &self,
        name: &str,
        graph: &Graph,
        pass: impl FnOnce(&Graph) -> Result<Graph>,
    ) -> Result<Graph> {
        let mut graph = self.one(name, graph, pass)?;
        for added in self.added.iter().filter(|added| added.after == name) {
            let run = |graph: &Graph| {
                let new = (added.run)(graph).and_then(|new| verify(&new).map(|()| new))?;
                let new = if position(name) >= position("expand") { expand(&new)? } else { new };
                ensure!(
                    name == ALL[0].0 || !new.nodes().iter().any(draws),
                    "it draws random numbers, so it must follow `{}`",
                    ALL[0].0
                );
                Ok(new)
            };
            graph = self
                .one(&added.name, &graph, |graph| run(graph).map_err(|e| e.context(&added.name)))?;
        }
        Ok(graph)
    }

    fn one(
        &self,
        name: &str,
        graph: &Graph,
        pass: impl FnOnce(&Graph) -> Result<Graph>,
    ) -> Result<Graph> {
        let _span = tracing::debug_span!("pass", name).entered();
        let new = if self.runs(name) { pass(graph)? } else { graph.clone() };
        verify(&new).map_err(|error| error.context(name).into_internal())?;
        match &self.last {
            Some((last, graphs)) if last == name => {
                graphs.get_or_init(|| [graph.clone(), new]);
                Err(Error::Cancelled)
            }
            _ => Ok(new),
        }
    }
}

fn draws(node: &Node) -> bool {
    node.op == Op::RandomKey || node.regions.iter().flat_map(Graph::nodes).any(draws)
}

/// Blames the compiler for a pass's error, unless the pass has found what it cannot do.
pub fn blamed(name: &str, result: Result<Graph>) -> Result<Graph> {
    result.map_err(|error| match error {
        Error::Unsupported(_) => error,
        _ => error.context(name).into_internal(),
    })
}
