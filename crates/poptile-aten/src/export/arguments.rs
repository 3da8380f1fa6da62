//! The containers that `forward` was called with, and where each input lies in them.
//!
//! A guard names an input by a path such as `L['x'][0].mask`. The graph's names for its inputs do
//! not tell which that is, since `X` and `x` become `x` and `x_1`.

use serde_json::{Value, json};

use super::schema::{Argument, GraphModule, InputSpec, TreeSpec};

/// The flattened arguments of `forward`.
pub(super) struct Call<'a> {
    /// Each with its path from `(args, kwargs)`.
    leaves: Vec<(Vec<Key>, Leaf)>,
    /// Those of `args`, and then those of `kwargs`.
    names: &'a [String],
}

/// An argument, by its position among those of its kind.
#[derive(Clone, Copy)]
pub(super) enum Leaf {
    Tensor(usize),
    Integer(usize),
    Constant,
}

/// The step from a container to one of its children.
#[derive(Clone)]
pub(super) struct Key {
    pub position: usize,
    /// The child's key or field, if it has one.
    pub name: Option<Value>,
    /// Whether `container[position]` is the child.
    is_sequence: bool,
}

impl<'a> Call<'a> {
    pub fn of(module: &'a GraphModule) -> Option<Call<'a>> {
        let signature = module.module_call_graph.first()?.signature.as_ref()?;
        let (_version, spec): (u32, TreeSpec) = serde_json::from_str(&signature.in_spec).ok()?;
        let (mut tensors, mut integers) = (0.., 0..);
        let leaves = module.signature.input_specs.iter().filter_map(|spec| match spec {
            InputSpec::UserInput { arg: Argument::Tensor(_) } => tensors.next().map(Leaf::Tensor),
            InputSpec::UserInput { arg: Argument::Union(_) } => integers.next().map(Leaf::Integer),
            InputSpec::UserInput { .. } | InputSpec::ConstantInput(_) => Some(Leaf::Constant),
            _ => None,
        });
        let (leaves, paths): (Vec<_>, _) = (leaves.collect(), spec.paths(module));
        let names = signature.forward_arg_names.as_deref().unwrap_or_default();
        (leaves.len() == paths.len())
            .then(|| Call { leaves: paths.into_iter().zip(leaves).collect(), names })
    }

    pub fn paths_of_tensors(&self) -> impl Iterator<Item = &[Key]> {
        let tensors = self.leaves.iter().filter(|(_, leaf)| matches!(leaf, Leaf::Tensor(_)));
        tensors.map(|(path, _)| &path[..])
    }

    /// The argument that a guard means.
    pub fn leaf(&self, path: &[Value]) -> Option<Leaf> {
        let (Value::String(name), within) = path.split_first()? else { return None };
        let is_argument = |key: &Key, name: &str| match &key.name {
            Some(keyword) => keyword == name,
            None => self.names.get(key.position).is_some_and(|own| own == name),
        };
        let find = |name: &str, within: &[Value]| {
            let mut leaves = self.leaves.iter();
            let found = leaves.find(|(path, _)| match &path[..] {
                [_, argument, rest @ ..] if is_argument(argument, name) => {
                    rest.len() == within.len() && rest.iter().zip(within).all(|(a, b)| a.is(b))
                }
                _ => false,
            });
            found.map(|(_, leaf)| *leaf)
        };
        find(name, within).or_else(|| match within.split_first()? {
            // A strict export numbers the flattened arguments.
            (Value::Number(at), []) if name == "flat_args" => {
                Some(self.leaves.get(usize::try_from(at.as_u64()?).ok()?)?.1)
            }
            // The items of `*rest` are named `rest_0` and so on.
            (Value::Number(at), rest) => find(&format!("{name}_{at}"), rest),
            // The file does not have the name of `**keywords`.
            (keyword, rest) => find(keyword.as_str()?, rest),
        })
    }
}

impl Key {
    /// Whether it is this index, key or field.
    fn is(&self, step: &Value) -> bool {
        self.name.as_ref() == Some(step) || (self.is_sequence && *step == json!(self.position))
    }
}

impl TreeSpec {
    /// The path to each leaf.
    fn paths(&self, module: &GraphModule) -> Vec<Vec<Key>> {
        let Some(container) = self.container.as_deref() else { return vec![Vec::new()] };
        let names = self.names(module).unwrap_or_default();
        let is_sequence = names.is_empty() || container == "collections.namedtuple";
        let children = self.children_spec.iter().enumerate().flat_map(|(position, child)| {
            let key = [Key { position, name: names.get(position).cloned(), is_sequence }];
            child.paths(module).into_iter().map(move |rest| [&key, &rest[..]].concat())
        });
        children.collect()
    }

    /// The keys of a mapping, or the fields of a named tuple or a dataclass.
    fn names(&self, module: &GraphModule) -> Option<Vec<Value>> {
        let Some(context) = self.context.as_str() else {
            return self.context.get("dict_context")?.as_array().cloned();
        };
        if let Some(tuple) = module.treespec_namedtuple_fields.get(context) {
            return Some(tuple.field_names.iter().map(|name| json!(name)).collect());
        }
        let keys: Vec<Value> = serde_json::from_str(context).ok()?;
        let is_mapping = self.container.as_deref()?.to_lowercase().ends_with("dict");
        match &keys[..] {
            // A dataclass lists the fields that have values, and then those that are `None`.
            [Value::Array(fields), Value::Array(_)] if !is_mapping => Some(fields.clone()),
            _ => Some(keys),
        }
    }
}
