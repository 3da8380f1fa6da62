//! Functions that a graph calls on the host, where the user asks for that.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::wording::join;
use crate::{Error, Result, Tensor, TensorType, invalid};

type Function = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync;

/// Host functions by name. Graphs and tile programs hold the names alone.
#[derive(Clone, Default)]
pub struct HostFunctions(BTreeMap<String, Arc<Function>>);

impl HostFunctions {
    /// Adds a function, or replaces the one of that name.
    pub fn insert(
        &mut self,
        name: String,
        function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) {
        self.0.insert(name, Arc::new(function));
    }

    /// Calls a function, whose results must have the types that were compiled for.
    pub fn call(
        &self,
        name: &str,
        arguments: &[Tensor],
        types: &[&TensorType],
    ) -> Result<Vec<Tensor>> {
        let function =
            self.0.get(name).ok_or_else(|| invalid!("the host function `{name}` is missing"))?;
        let results = function(arguments)?;
        if results.iter().map(Tensor::ty).eq(types.iter().copied()) {
            return Ok(results);
        }
        let (given, wanted) = (join(results.iter().map(Tensor::ty), ", "), join(types, ", "));
        Err(Error::runtime(format!(
            "the host function `{name}` gave ({given}), but was compiled to give ({wanted})"
        )))
    }
}

impl fmt::Debug for HostFunctions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
