//! The list of passes, and the user's changes: which to skip, which to add, and where to stop.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, OnceLock};

use poptile_graph::text::join;
use poptile_graph::{Error, Result, ensure, invalid, suggestion};
use poptile_ir::{Graph, expand, verify};

use crate::random_keys::draws;

/// Each pass in order, and whether the compile can do without it.
const ALL: &[(&str, bool)] = &[
    (FIRST, false),
    ("anchor", false),
    ("place_memory_hints", false),
    ("set_precision", false),
    ("narrow_attention", false),
    ("derive_keys", false),
    ("differentiate", false),
    ("update_weights", false),
    ("broadcast_buffers", false),
    ("group_weights", false),
    ("quantize_products", false),
    ("narrow_partials", false),
    ("round_stochastically", false),
    // The passes from `anchor` to here, as one.
    ("specialize", false),
    ("prune", true),
    ("fold_batch_norm", true),
    ("expand", false),
    ("split_complex", false),
    ("fold_constants", true),
    ("merge_common", true),
    ("narrow_arithmetic", true),
    ("remove_dead_code", true),
    ("route_integer_products", true),
    ("pack_nibbles", true),
    ("split_prepare", true),
    ("fuse_elementwise", true),
    ("shard", false),
    ("slice_chains", true),
    ("recompute", true),
    ("schedule", true),
    ("slice_updates", true),
    ("offload", false),
    ("split_chips", false),
    ("merge_collectives", true),
    ("outline", true),
];

/// The pass that makes the `ir` stage.
const FIRST: &str = "canonicalize";

/// A pass of the user's.
#[derive(Clone)]
pub struct AddedPass {
    /// Its name in errors and in the list of passes.
    pub name: String,
    /// The built-in pass that it follows.
    pub after: String,
    /// The pass itself, which may make composite ops.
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
    /// The names of the passes to leave out.
    pub skipped: Vec<String>,
    /// The passes to add, in order.
    #[serde(skip)]
    pub added: Vec<AddedPass>,
    /// The pass after which the compile stops with [`Error::Cancelled`], and a cell that gets the
    /// graph before and after it.
    #[serde(skip)]
    pub last: Option<(String, Arc<OnceLock<[Graph; 2]>>)>,
}

fn position(name: &str) -> Option<usize> {
    ALL.iter().position(|(other, _)| *other == name)
}

/// Whether a pass of the user's can come after this one. None can come within `specialize`, whose
/// passes hand each other ids of values.
fn can_be_followed(name: &str) -> bool {
    name == FIRST
        || (position("specialize")..=position("remove_dead_code")).contains(&position(name))
}

impl Passes {
    /// The names of all that run from the `ir` stage on, in order.
    pub fn names(&self) -> Vec<&str> {
        let added = |after| {
            self.added.iter().filter(move |pass| pass.after == after).map(|pass| &*pass.name)
        };
        ALL.iter().flat_map(|&(name, _)| [name].into_iter().chain(added(name))).skip(1).collect()
    }

    /// Whether the result of a pass depends on the search for a fit.
    pub fn is_arranging(name: &str) -> bool {
        position(name) >= position("slice_chains")
    }

    /// Refuses a name that no pass has, and a change that the compile cannot take.
    pub fn check(&self) -> Result<()> {
        let names = self.names();
        for AddedPass { name, after, .. } in &self.added {
            let open = ALL.iter().map(|&(name, _)| name).filter(|name| can_be_followed(name));
            ensure!(
                can_be_followed(after),
                "the pass `{name}` cannot follow `{after}`, but one of {}",
                join(open, ", ")
            );
            ensure!(
                names.iter().filter(|other| *other == name).count() == 1,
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

    /// Runs a built-in pass and the user's that follow it, with the verifier after each.
    pub fn run(
        &self,
        name: &str,
        graph: &Graph,
        pass: impl FnOnce(&Graph) -> Result<Graph>,
    ) -> Result<Graph> {
        let mut graph = Cow::Borrowed(graph);
        self.apply(name, &mut graph, |graph| pass(graph).map(Some))?;
        for added in self.added.iter().filter(|added| added.after == name) {
            let run = |graph: &Graph| {
                let new = (added.run)(graph).and_then(|new| verify(&new).map(|()| new))?;
                let new = if position(name) >= position("expand") { expand(&new)? } else { new };
                ensure!(
                    name == FIRST || !new.nodes().iter().any(draws),
                    "it draws random numbers, so it must follow `{FIRST}`"
                );
                Ok(Some(new))
            };
            self.apply(&added.name, &mut graph, |x| run(x).map_err(|e| e.context(&added.name)))?;
        }
        Ok(graph.into_owned())
    }

    /// Replaces `graph` by the verified result of one pass, which is `None` if it does not apply.
    pub(crate) fn apply(
        &self,
        name: &str,
        graph: &mut Cow<Graph>,
        pass: impl FnOnce(&Graph) -> Result<Option<Graph>>,
    ) -> Result<()> {
        let _span = tracing::debug_span!("pass", name).entered();
        let new = if self.runs(name) { pass(graph)? } else { None };
        new.iter().try_for_each(verify).map_err(|error| error.context(name).into_internal())?;
        if let Some((_, graphs)) = self.last.as_ref().filter(|(last, _)| last == name) {
            graphs.get_or_init(|| [&**graph, new.as_ref().unwrap_or(graph)].map(Graph::clone));
            return Err(Error::Cancelled);
        }
        if let Some(new) = new {
            *graph = Cow::Owned(new);
        }
        Ok(())
    }
}

/// Turns a pass's error into an internal one, unless it refuses something as unsupported.
pub fn blamed(name: &str, result: Result<Graph>) -> Result<Graph> {
    result.map_err(|error| match error {
        Error::Unsupported(_) => error,
        _ => error.context(name).into_internal(),
    })
}
