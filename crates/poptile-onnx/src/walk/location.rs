//! Where a node came from, as far as its exporter says.

use poptile_graph::Location;

use crate::proto::NodeProto;

/// The location of `node`, which is part of a subgraph or function that `outer` runs.
pub(super) fn locate(node: &NodeProto, outer: &Location) -> Location {
    let entry = |key: &str| {
        node.metadata_props.iter().find(|entry| entry.key == key).map(|entry| &*entry.value)
    };
    let module = entry("pkg.torch.onnx.name_scopes").and_then(innermost_module);
    let scope = module.map_or_else(|| node.name.trim_matches('/').replace('/', "."), str::to_owned);
    let source = entry("pkg.torch.onnx.stack_trace").and_then(user_line);
    let scope = if scope.is_empty() { outer.scope() } else { &scope };
    Location::new(scope, source.as_deref().or(outer.source()).unwrap_or_default())
}

/// PyTorch writes `['', 'layer1', 'layer1.conv', 'conv2d']`: the modules, and then the op.
fn innermost_module(scopes: &str) -> Option<&str> {
    scopes.rsplit('\'').nth(3).filter(|module| !module.is_empty())
}

/// `file.py:line` of the innermost frame outside PyTorch, in a Python traceback.
fn user_line(trace: &str) -> Option<String> {
    trace.lines().rev().find_map(|line| {
        let (path, rest) = line.trim_start().strip_prefix("File \"")?.split_once("\", line ")?;
        let path = path.replace('\\', "/");
        let (file, number) = (path.rsplit('/').next()?, rest.split(',').next()?);
        (!path.contains("-packages/torch/")).then(|| format!("{file}:{number}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_module_is_the_scope_before_the_op() {
        assert_eq!(innermost_module("['', 'a', 'a.conv', 'conv2d']"), Some("a.conv"));
        assert_eq!(innermost_module("['', 'add']"), None);
    }

    #[test]
    fn the_line_is_the_users() {
        let trace = "File \"/home/net.py\", line 7, in forward\n    return self.fc(x)\n  \
                     File \"/env/site-packages/torch/nn/modules/linear.py\", line 134, in forward";
        assert_eq!(user_line(trace).unwrap(), "net.py:7");
    }
}
