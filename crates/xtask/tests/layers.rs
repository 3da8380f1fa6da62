//! The crates depend on each other in one order, and sibling modules never import each other.

use std::collections::BTreeMap;
use std::fs::read_to_string;

use petgraph::algo::tarjan_scc;
use petgraph::graph::DiGraph;
use walkdir::WalkDir;

const CRATES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// A crate depends only on those before it. So the IR and its passes cannot know of the chip, and
/// the simulator cannot know of the planner or the lowering.
const ORDER: &str = "poptile-graph poptile-kernels poptile-ir poptile-passes poptile-aten \
    poptile-onnx poptile-trace poptile-ipu poptile-sim poptile-plan poptile-lower poptile-report \
    poptile poptile-cli poptile-py poptile-fuzz xtask";

fn crates() -> impl Iterator<Item = String> {
    let folders = std::fs::read_dir(CRATES).unwrap();
    folders.map(|folder| folder.unwrap().file_name().into_string().unwrap())
}

#[test]
fn a_crate_depends_only_on_earlier_ones() {
    let rank = |name: &str| ORDER.split(' ').position(|other| other == name);
    for name in crates() {
        assert!(rank(&name).is_some(), "{name} has no place in the order");
        let manifest: toml::Table =
            read_to_string(format!("{CRATES}/{name}/Cargo.toml")).unwrap().parse().unwrap();
        for dependency in manifest["dependencies"].as_table().unwrap().keys() {
            assert!(rank(dependency) < rank(&name), "{name} depends on {dependency}");
        }
    }
}

#[test]
fn sibling_modules_form_no_cycle() {
    let mut found = Vec::new();
    for name in crates() {
        let (modules, mut edges) = (Modules::read(&name), BTreeMap::new());
        for (from, code) in &modules.0 {
            for path in paths(code) {
                let Some(to) = modules.resolve(from, &path) else { continue };
                // The edge joins the two children of the nearest common ancestor.
                let Some(level) = from.iter().zip(&to).position(|(a, b)| a != b) else { continue };
                let reason = format!("{} uses {}", from.join("::"), path.join("::"));
                edges.insert((from[..=level].join("::"), to[..=level].join("::")), reason);
            }
        }
        let (mut graph, mut ids) = (DiGraph::new(), BTreeMap::new());
        for (from, to) in edges.keys() {
            let [from, to] = [from, to].map(|x| *ids.entry(x).or_insert_with(|| graph.add_node(x)));
            graph.add_edge(from, to, ());
        }
        for cycle in tarjan_scc(&graph).into_iter().filter(|cycle| cycle.len() > 1) {
            let cycle: Vec<_> = cycle.into_iter().map(|id| graph[id]).collect();
            found.push(format!("{name}: {cycle:?}"));
            let inner = edges.iter().filter(|((a, b), _)| cycle.contains(&a) && cycle.contains(&b));
            found.extend(inner.map(|((_, to), reason)| format!("    {reason}, of {to}")));
        }
    }
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

type Path = Vec<String>;

/// The code of each module of a crate, without comments and tests.
struct Modules(BTreeMap<Path, String>);

impl Modules {
    fn read(name: &str) -> Modules {
        let (root, mut modules) = (format!("{CRATES}/{name}/src"), BTreeMap::new());
        let files = WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
        for file in files.filter(|file| {
            file.extension().is_some_and(|it| it == "rs") && !file.ends_with("tests.rs")
        }) {
            let stem = file.strip_prefix(&root).unwrap().with_extension("");
            let mut path: Path = stem.iter().map(|it| it.to_str().unwrap().to_owned()).collect();
            path.pop_if(|last| ["mod", "lib", "main"].contains(&&**last));
            let text = read_to_string(&file).unwrap();
            let lines = text.lines().take_while(|&line| line != "mod tests {");
            let code: Vec<_> = lines.filter(|line| !line.trim().starts_with("//")).collect();
            modules.entry(path).or_insert_with(String::new).push_str(&code.join("\n"));
        }
        Modules(modules)
    }

    /// The module that defines what `path` names in the module `from`, if it is of this crate.
    fn resolve(&self, from: &Path, path: &[String]) -> Option<Path> {
        let Some((first, rest)) = path.split_first() else { return Some(from.clone()) };
        let child = [from, &path[..1]].concat();
        match &**first {
            "crate" => self.resolve(&Vec::new(), rest),
            "self" => self.resolve(from, rest),
            "super" => self.resolve(&from.split_last()?.1.to_vec(), rest),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest),
            _ => {
                let code = &self.0[from];
                let mut imports = code.split("use ").skip(1).flat_map(leaves);
                match imports.find(|import| import.len() > 1 && import.last() == Some(first)) {
                    Some(import) if self.is_local(from, &import) => self.resolve(from, &import),
                    Some(_) => None,
                    None => Some(self.glob_source(from, first).unwrap_or(from).clone()),
                }
            }
        }
    }

    fn is_local(&self, from: &Path, path: &[String]) -> bool {
        ["crate", "self", "super"].contains(&&*path[0])
            || self.0.contains_key(&[from, &path[..1]].concat())
    }

    /// The child that declares `name`, if `parent` exports all that its children do.
    fn glob_source(&self, parent: &Path, name: &str) -> Option<&Path> {
        let has_glob = self.0[parent].lines().any(|x| x.contains("pub use") && x.contains("::*"));
        // The last form is that of a family of composites.
        let forms = [format!("enum {name} "), format!("fn {name}("), format!(" {name}:\n")];
        let mut children = self.0.iter().filter(|(path, _)| has_glob && path.starts_with(parent));
        children.find(|(_, code)| forms.iter().any(|form| code.contains(form))).map(|x| x.0)
    }
}

/// The paths in `code` that start with `crate` or `super`.
fn paths(code: &str) -> impl Iterator<Item = Path> {
    let starts = code.match_indices("crate::").chain(code.match_indices("super::"));
    starts.filter(|&(at, _)| !code[..at].ends_with(':')).flat_map(|(at, _)| leaves(&code[at..]))
}

/// The paths of the tree that `code` starts with: `a::{b, c}` gives `a::b` and `a::c`.
fn leaves(code: &str) -> Vec<Path> {
    let (mut prefixes, mut path, mut found) = (Vec::new(), String::new(), Vec::new());
    for c in code.chars() {
        if c.is_alphanumeric() || "_:".contains(c) {
            path.push(c);
        } else if c == '{' && path.ends_with("::") {
            prefixes.push(path.clone());
        } else {
            if !path.ends_with("::") || c == '*' {
                found.push(path.split("::").map(str::to_owned).collect());
            }
            if c == '}' {
                prefixes.pop();
            }
            let Some(prefix) = prefixes.last() else { break };
            path.clone_from(prefix);
        }
    }
    found
}
