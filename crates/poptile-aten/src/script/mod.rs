//! TorchScript archives, as `torch.jit.trace` and `tch` write them.
//!
//! `data.pkl` holds the tree of modules with their tensors, `code/` their classes as text,
//! `constants.pkl` the tensors that the code closes over, and `traced_inputs.pkl` the examples.

mod debug;
mod inputs;
mod interpret;
pub(crate) mod lexer;
mod parser;

use std::collections::HashMap;

use poptile_graph::{Error, InputKind, Result, ensure, invalid};

use self::debug::SourceMap;
use self::parser::{Class, Definition, Expression, Function, Statement};
use crate::archive::{Archive, Object, Pickled, Storages, StoredTensor};
use crate::record::Value;
use crate::weights::{Held, WeightTable};

pub(crate) use self::inputs::Structure;

/// How deep modules may nest.
const MAX_DEPTH: usize = 64;

/// The code and the module tree of an archive.
#[derive(Default)]
pub(crate) struct Script {
    /// By qualified name, each with the index of its file's source map.
    definitions: HashMap<String, (Definition, usize)>,
    source_maps: Vec<SourceMap>,
    /// The top module comes first.
    modules: Vec<Module>,
    constants: Vec<Member>,
    /// What to pass for each parameter of `forward`.
    pub arguments: Vec<Structure>,
    /// Whether `tch` traced it. Such code has no modules or source lines.
    pub is_from_rust: bool,
}

struct Module {
    class: String,
    /// Its first path from the top module.
    path: String,
    members: HashMap<String, Member>,
}

enum Member {
    /// What needs no node or input of the graph.
    Value(Value),
    Tensor(Held),
}

impl Script {
    /// Reads all but the arguments, and adds the archive's tensors to `weights`.
    pub fn read(archive: &Archive, weights: &mut WeightTable) -> Result<Script> {
        let mut script = Script::default();
        script.read_code(archive)?;
        let mut tree = Tree { storages: Storages::new(archive), weights, seen: HashMap::new() };
        script.read_module(archive.pickle("data.pkl")?.root(), "", 0, &mut tree)?;

        let constants = archive.pickle("constants.pkl")?;
        let constants = constants.root().items().unwrap_or_default();
        for (index, constant) in constants.into_iter().enumerate() {
            // The code holds only strings of ASCII itself.
            if let Some(text) = constant.string() {
                script.constants.push(Member::Value(Value::String(text.to_owned())));
                continue;
            }
            let stored = StoredTensor::from_pickle(constant, "constants")?
                .ok_or_else(|| Error::unsupported("the code has a constant that is no tensor"))?;
            let name = format!("constants.c{index}");
            let held = tree.weights.add_closed_over(&name, stored, &mut tree.storages)?;
            script.constants.push(Member::Tensor(held));
        }
        script.forward()?;
        Ok(script)
    }

    /// Marks the code as traced by `tch`. That cannot return a tuple, so the outputs are the list
    /// that its last op, an `atleast_1d`, takes.
    pub fn adapt_to_rust(&mut self) -> Result<()> {
        self.is_from_rust = true;
        let forward = match self.definitions.get_mut(&self.modules[0].class) {
            Some((Definition::Class(class), _)) => class.methods.get_mut("forward"),
            _ => None,
        };
        let Some(Function { body, .. }) = forward else {
            return Err(invalid!("there is no trace"));
        };
        // The statements after that op only unpack its result.
        while let Some(statement) = body.pop() {
            if let Statement::Assign(_, value) | Statement::Unpack(_, value) = statement
                && let Expression::Call { callee, mut arguments, .. } = value
                && matches!(&*callee, Expression::Attribute(_, name) if name == "atleast_1d")
                && let Some((None, outputs)) = arguments.pop()
            {
                body.push(Statement::Return(outputs));
                return Ok(());
            }
        }
        Err(Error::internal("the trace does not end in its list of outputs"))
    }

    /// How many arguments `forward` takes beside `self`.
    pub fn arity(&self) -> Result<usize> {
        Ok(self.forward()?.parameters.len().saturating_sub(1))
    }

    fn read_code(&mut self, archive: &Archive) -> Result<()> {
        for entry in archive.names() {
            let Some(path) = entry.strip_prefix("code/").and_then(|n| n.strip_suffix(".py")) else {
                continue;
            };
            let (namespace, file) = (path.replace('/', "."), self.source_maps.len());
            for (name, definition) in parser::parse(&archive.text(entry)?)? {
                self.definitions.insert(format!("{namespace}.{name}"), (definition, file));
            }
            let debug = archive.pickle(&format!("{entry}.debug_pkl")).ok();
            self.source_maps.push(debug.as_ref().and_then(SourceMap::read).unwrap_or_default());
        }
        Ok(())
    }

    fn read_module(
        &mut self,
        object: Pickled,
        path: &str,
        depth: usize,
        tree: &mut Tree,
    ) -> Result<usize> {
        if let Some(&index) = tree.seen.get(&object.id()) {
            return Ok(index);
        }
        if depth > MAX_DEPTH {
            return Err(Error::limit(format!("modules nest more than {MAX_DEPTH} deep")));
        }
        let (class, _) = object.call().ok_or_else(|| invalid!("data.pkl holds no module"))?;
        let parameters = self.class(class)?.0.parameters.clone();
        ensure!(
            !self.class(class)?.0.methods.contains_key("__setstate__"),
            "the class {class} restores its own state, as quantized modules do; that cannot be read"
        );
        let index = self.modules.len();
        tree.seen.insert(object.id(), index);
        self.modules.push(Module { class: class.into(), path: path.into(), members: [].into() });

        for (key, value) in object.state().and_then(Pickled::entries).unwrap_or_default() {
            let Some(name) = key.string() else { continue };
            let path = if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
            let stored = StoredTensor::from_pickle(value, "data").map_err(|e| e.context(&path))?;
            let member = match (stored, value.object()) {
                (Some(stored), _) => {
                    let is_parameter = parameters.iter().any(|parameter| parameter == name);
                    let kind = if is_parameter { InputKind::Parameter } else { InputKind::Buffer };
                    let held = tree.weights.add(&path, kind, stored, &mut tree.storages)?;
                    if StoredTensor::is_frozen(value) {
                        tree.weights.freeze(&held);
                    }
                    Member::Tensor(held)
                }
                (_, Object::None) => Member::Value(Value::None),
                (_, Object::Number(number)) => Member::Value(Value::Number(*number)),
                (_, Object::String(text)) => Member::Value(Value::String(text.clone())),
                _ if value.call().is_some_and(|(class, _)| self.class(class).is_ok()) => {
                    Member::Value(Value::Module(self.read_module(value, &path, depth + 1, tree)?))
                }
                // Code that reads any other attribute is refused when it does.
                _ => continue,
            };
            self.modules[index].members.insert(name.to_owned(), member);
        }
        Ok(index)
    }

    fn class(&self, name: &str) -> Result<(&Class, &SourceMap)> {
        match self.definitions.get(name) {
            Some((Definition::Class(class), file)) => Ok((class, &self.source_maps[*file])),
            _ => Err(invalid!("the archive has no code for the class {name}")),
        }
    }

    fn forward(&self) -> Result<&Function> {
        let class = &self.modules[0].class;
        let forward = self.class(class)?.0.methods.get("forward");
        forward.ok_or_else(|| invalid!("the module {class} has no method `forward`"))
    }
}

/// The state of a walk over the module tree.
struct Tree<'a> {
    storages: Storages<'a>,
    weights: &'a mut WeightTable,
    /// The module that each object of the pickle became.
    seen: HashMap<usize, usize>,
}
