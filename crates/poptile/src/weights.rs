//! A model's weights, by name.

use poptile_graph::text::join;
use poptile_graph::{Result, Tensor, Weights, ensure, invalid, suggestion};
use poptile_ipu::Port;

/// The weights that a model declares, and the values that it has for them.
#[derive(Clone, Debug)]
pub(crate) struct WeightSet {
    /// In order of name.
    pub ports: Vec<Port>,
    pub values: Weights,
}

impl WeightSet {
    pub fn port(&self, name: &str) -> Result<&Port> {
        const LISTED: usize = 5;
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
