//! Where a node came from.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The place in the user's model that a node, vertex or error stems from. Cloning is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Location {
    #[serde(skip_serializing_if = "Option::is_none")]
    scope: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    op: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    attributes: Option<Arc<[(String, String)]>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_gradient: bool,
}

impl Location {
    /// A location from a module path and a `file:line`. Either may be empty.
    #[doc(hidden)]
    pub fn new(scope: &str, source: &str) -> Self {
        let text = |text: &str| (!text.is_empty()).then(|| text.into());
        Location { scope: text(scope), source: text(source), ..Location::default() }
    }

    /// The module path, such as `layer1.0.conv1`. It is empty for the top module.
    pub fn scope(&self) -> &str {
        self.scope.as_deref().unwrap_or("")
    }

    /// The file and line, as `model.py:12`, if the front end gave them.
    pub fn source(&self) -> Option<&str> {
        self.source.as_deref()
    }

    /// The op of the user's graph that this is, or is a part of, once that is known.
    pub fn op(&self) -> Option<&str> {
        self.op.as_deref()
    }

    /// The keys and values that the user attached to the ops here, in order of key.
    pub fn attributes(&self) -> &[(String, String)] {
        self.attributes.as_deref().unwrap_or_default()
    }

    /// The value of one of them.
    #[doc(hidden)]
    pub fn attribute(&self, key: &str) -> Option<&str> {
        self.attributes().iter().find(|(name, _)| name == key).map(|(_, value)| &**value)
    }

    /// This location with these attributes. Of two with one key, the later counts.
    #[doc(hidden)]
    pub fn with_attributes(self, attributes: impl IntoIterator<Item = (String, String)>) -> Self {
        let sorted: BTreeMap<_, _> = attributes.into_iter().collect();
        Location { attributes: (!sorted.is_empty()).then(|| sorted.into_iter().collect()), ..self }
    }

    /// This location, marked as part of `op` unless it is part of another op already.
    #[doc(hidden)]
    pub fn within(&self, op: &str) -> Location {
        Location { op: self.op.clone().or_else(|| Some(op.into())), ..self.clone() }
    }

    /// This location, for the gradient of its op: `ConvGrad` for `Conv`.
    #[doc(hidden)]
    pub fn of_gradient(&self) -> Location {
        let op = self.op().map(|op| format!("{op}Grad").into());
        Location { op, is_gradient: true, ..self.clone() }
    }

    /// This location, for its op when the backward pass computes that again.
    #[doc(hidden)]
    pub fn recomputed(&self) -> Location {
        let op = self.op().filter(|_| !self.is_gradient).map(|op| format!("{op}Recomputed").into());
        Location { op: op.or_else(|| self.op.clone()), is_gradient: true, ..self.clone() }
    }

    /// The op that a name from [`Self::of_gradient`] or [`Self::recomputed`] stems from.
    #[doc(hidden)]
    pub fn forward_op(name: &str) -> &str {
        name.strip_suffix("Grad").or_else(|| name.strip_suffix("Recomputed")).unwrap_or(name)
    }

    /// Whether it is in the backward pass.
    #[doc(hidden)]
    pub fn is_gradient(&self) -> bool {
        self.is_gradient
    }
}

/// Reads as `Conv in layer1.conv (model.py:12)`, without the parts that are not known.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.op().map(str::to_owned),
            self.scope.as_ref().map(|scope| format!("in {scope}")),
            self.source().map(|source| format!("({source})")),
        ];
        f.write_str(&crate::wording::join(parts.into_iter().flatten(), " "))
    }
}
