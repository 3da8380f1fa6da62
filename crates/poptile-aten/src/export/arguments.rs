//! Which input a guard means by a path such as `L['x'][0]`.
//!
//! The graph's names for its inputs do not tell, since `X` and `x` become `x` and `x_1`. So a path
//! is followed through the containers that `forward` was called with.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::schema::{Argument, GraphModule, InputSpec, TreeSpec};

/// The inputs by each path that may lead to them.
pub(super) struct Paths {
    inputs: HashMap<Vec<Value>, Option<usize>>,
    /// What those paths start with.
    names: HashSet<Value>,
}

impl Paths {
    pub fn of(module: &GraphModule) -> Paths {
        let mut paths = HashMap::new();
        for (path, input) in all_paths(module).unwrap_or_default() {
            let known = paths.entry(path).or_insert(input);
            *known = known.filter(|_| *known == input);
        }
        Paths { names: paths.keys().map(|path| path[0].clone()).collect(), inputs: paths }
    }

    /// The position of the input. There is none if the path could mean several.
    pub fn input(&self, path: &[Value]) -> Option<usize> {
        let (name, within) = path.split_first()?;
        // An unknown name is that of `**keywords`.
        let name = self.names.get(name).cloned().unwrap_or(Value::Null);
        *self.inputs.get(&[&[name], within].concat())?
    }
}

/// Each path to a flattened argument, with its position among the inputs if it is a tensor.
fn all_paths(module: &GraphModule) -> Option<Vec<(Vec<Value>, Option<usize>)>> {
    let signature = module.module_call_graph.first()?.signature.as_ref()?;
    let (_version, call): (u32, TreeSpec) = serde_json::from_str(&signature.in_spec).ok()?;
    let mut tensors = 0..;
    let inputs = module.signature.input_specs.iter().filter_map(|spec| match spec {
        InputSpec::UserInput { arg: Argument::Tensor(_) } => Some(tensors.next()),
        InputSpec::UserInput { .. } | InputSpec::ConstantInput(_) => Some(None),
        _ => None,
    });
    let (inputs, leaves): (Vec<_>, _) = (inputs.collect(), call.leaves());
    if inputs.len() != leaves.len() {
        return None;
    }
    let mut paths = Vec::new();
    for (at, (leaf, input)) in leaves.iter().zip(inputs).enumerate() {
        // A call is `(args, kwargs)`.
        let [_, argument, within @ ..] = &leaf[..] else { return None };
        let mut add = |start: &[Value]| paths.push(([start, within].concat(), input));
        if let Some(position) = argument.as_u64() {
            let name = signature.forward_arg_names.as_ref()?.get(position as usize)?;
            add(&[json!(name)]);
            // The items of `*rest` are named `rest_0` and so on.
            if let Some((rest, index)) = name.rsplit_once('_')
                && let Ok(index) = index.parse::<u64>()
                && !signature.forward_arg_names.iter().flatten().any(|other| other == rest)
            {
                add(&[json!(rest), json!(index)]);
            }
        } else {
            add(std::slice::from_ref(argument));
            // The file does not have the name of `**keywords`.
            add(&[Value::Null, argument.clone()]);
        }
        // A strict export numbers the flattened arguments.
        paths.push((vec![json!("flat_args"), json!(at)], input));
    }
    Some(paths)
}

impl TreeSpec {
    /// The keys and positions that lead to each leaf. Those in other containers than PyTorch's own
    /// are `false`, which no path has.
    fn leaves(&self) -> Vec<Vec<Value>> {
        let Some(container) = self.container.as_deref() else { return vec![Vec::new()] };
        let keys = self.context.as_str().and_then(|keys| serde_json::from_str(keys).ok());
        let keys: Vec<Value> = keys.unwrap_or_default();
        let children = self.children_spec.iter().enumerate().flat_map(|(at, child)| {
            let key = match container {
                "builtins.tuple" | "builtins.list" | "collections.namedtuple" => Some(json!(at)),
                "builtins.dict" | "collections.OrderedDict" => keys.get(at).cloned(),
                _ => None,
            };
            let key = [key.unwrap_or(json!(false))];
            child.leaves().into_iter().map(move |rest| [&key, &rest[..]].concat())
        });
        children.collect()
    }
}
