//! A model's weights, by name.

use std::collections::HashSet;

use poptile_graph::text::join;
use poptile_graph::{Result, Tensor, Weights, ensure, invalid, suggestion};
use poptile_ipu::Port;
use poptile_passes::Optimized;

/// How many names a message lists.
const LISTED: usize = 5;

/// The weights that a model declares, and the values that it has for them.
#[derive(Clone, Debug)]
pub(crate) struct WeightSet {
    /// In order of name.
    pub ports: Vec<Port>,
    pub values: Weights,
}

impl WeightSet {
    pub fn port(&self, name: &str) -> Result<&Port> {
        let position =
            self.ports.binary_search_by(|port| port.name.as_str().cmp(name)).map_err(|near| {
                let start =
                    near.saturating_sub(LISTED / 2).min(self.ports.len().saturating_sub(LISTED));
                let names =
                    join(self.ports[start..].iter().take(LISTED).map(|port| &port.name), ", ");
                let names = if names.is_empty() { "none" } else { &names };
                let nearest = suggestion(name, self.ports.iter().map(|port| &port.name));
                let more = if self.ports.len() > LISTED { " and more" } else { "" };
                invalid!("the model has no weight `{name}`{nearest}; it has {names}{more}")
            })?;
        Ok(&self.ports[position])
    }

    /// Refuses to run graphs that take one of these weights, if `values` lacks it.
    pub fn ensure_given(&self, values: &Weights, graphs: &Optimized) -> Result<()> {
        let inputs = graphs.prepare.inputs().iter().chain(graphs.main.inputs());
        let taken: HashSet<_> = inputs.map(|input| &*input.name).collect();
        let names = self.ports.iter().map(|port| port.name.as_str());
        let missing: Vec<_> =
            names.filter(|&name| taken.contains(name) && !values.contains_key(name)).collect();
        let listed = join(missing.iter().take(LISTED).map(|name| format!("`{name}`")), ", ");
        let more = match missing.len().saturating_sub(LISTED) {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        ensure!(
            missing.is_empty(),
            "the model cannot run without values for its weights {listed}{more}. Stage text has \
             none, nor has a file that was exported on the `meta` device; give them with \
             `--weights FILE.safetensors`, or in Rust with `Model::set_weights` or \
             `Executable::with_weights`"
        );
        Ok(())
    }

    /// `weights`, if each has the name and type of one of these.
    pub fn checked(
        &self,
        weights: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Result<Weights> {
        let check = |(name, tensor): (String, Tensor)| {
            let ty = &self.port(&name)?.ty;
            ensure!(tensor.ty() == ty, "the weight `{name}` must be {ty}, but is {}", tensor.ty());
            Ok((name, tensor))
        };
        weights.into_iter().map(|(name, tensor)| check((name.into(), tensor))).collect()
    }
}
