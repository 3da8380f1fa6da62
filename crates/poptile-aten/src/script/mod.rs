//! TorchScript archives, as `torch.jit.trace`, `torch.jit.script` and `tch` write them.
//!
//! `data.pkl` holds the tree of modules with their tensors, `code/` their classes as text,
//! `constants.pkl` the tensors that the code closes over, and `traced_inputs.pkl` the examples.

mod debug;
mod heap;
mod inputs;
mod interpret;
pub(crate) mod lexer;
mod objects;
mod parser;
mod syntax;

use std::collections::HashMap;

use poptile_graph::{Error, Result, invalid, unsupported};

use self::debug::SourceMap;
use self::heap::{Cell, Heap};
use self::syntax::{Class, Definition, Expression, Function, Statement};
use crate::archive::Archive;
use crate::record::Value;
use crate::weights::{Held, WeightTable};

pub(crate) use self::inputs::Structure;

/// The top module's place in the heap.
const TOP: usize = 0;

/// The code and the objects of an archive.
#[derive(Default)]
pub(crate) struct Script {
    /// By qualified name, each with the index of its file's source map.
    definitions: HashMap<String, (Definition, usize)>,
    source_maps: Vec<SourceMap>,
    /// The modules, and the containers and objects that they hold.
    heap: Heap,
    /// What each [`Value::Stored`] is.
    tensors: Vec<Held>,
    constants: Vec<Value>,
    /// What to pass for each parameter of `forward`.
    pub arguments: Vec<Structure>,
    /// Whether `tch` traced it. Such code has no modules or source lines.
    pub is_from_rust: bool,
}

impl Script {
    /// Reads all but the arguments, and adds the archive's tensors to `weights`.
    pub fn read(archive: &Archive, weights: &mut WeightTable) -> Result<Script> {
        let mut script = Script::default();
        script.read_code(archive)?;
        script.read_objects(archive, weights)?;
        script.forward()?;
        Ok(script)
    }

    /// Marks the code as traced by `tch`. That cannot return a tuple, so the outputs are the list
    /// that its last op, an `atleast_1d`, takes.
    pub fn adapt_to_rust(&mut self) -> Result<()> {
        self.is_from_rust = true;
        let class = self.top_class()?.to_owned();
        let forward = match self.definitions.get_mut(&class) {
            Some((Definition::Class(class), _)) => class.methods.get_mut("forward"),
            _ => None,
        };
        let Some(Function { body: Ok(body), .. }) = forward else {
            return Err(invalid!("there is no trace"));
        };
        // The statements after that op only unpack its result.
        while let Some((offset, statement)) = body.statements.pop() {
            if let Statement::Assign(_, value) | Statement::Unpack(_, value) = statement
                && let Expression::Call { callee, mut arguments, .. } = value
                && matches!(&*callee, Expression::Attribute(_, name) if name == "atleast_1d")
                && let Some((None, outputs)) = arguments.pop()
            {
                body.statements.push((offset, Statement::Return(outputs)));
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
            let text = archive.text(entry)?;
            if text.contains("ops.quantized.") || text.contains("torch.quantize_per_tensor(") {
                return Err(unsupported!(
                    "the model was quantized with torch.ao.quantization, whose packed weights and \
                     ops only PyTorch can run; save the model in floats, or export that to ONNX \
                     and quantize it with ONNX Runtime"
                ));
            }
            for (name, definition) in parser::parse(&text).map_err(|error| error.context(entry))? {
                self.definitions.insert(format!("{namespace}.{name}"), (definition, file));
            }
            let debug = archive.pickle(&format!("{entry}.debug_pkl")).ok();
            self.source_maps.push(debug.as_ref().and_then(SourceMap::read).unwrap_or_default());
        }
        Ok(())
    }

    fn class(&self, name: &str) -> Result<(&Class, &SourceMap)> {
        match self.definitions.get(name) {
            Some((Definition::Class(class), file)) => Ok((class, &self.source_maps[*file])),
            _ => Err(invalid!("the archive has no code for the class {name}")),
        }
    }

    /// A function, or a method by the name of its class.
    fn function(&self, path: &str) -> Option<(&Function, &SourceMap)> {
        if let Some((Definition::Function(function), file)) = self.definitions.get(path) {
            return Some((function, &self.source_maps[*file]));
        }
        let (class, name) = path.rsplit_once('.')?;
        let (class, sources) = self.class(class).ok()?;
        Some((class.methods.get(name)?, sources))
    }

    /// Where a named tuple of this length has a field, if all such tuples agree on that.
    fn position_of_field(&self, name: &str, length: usize) -> Option<usize> {
        let mut positions =
            self.definitions.values().filter_map(|(definition, _)| match definition {
                Definition::Class(class)
                    if class.base == "NamedTuple" && class.fields.len() == length =>
                {
                    class.fields.iter().position(|(field, _)| field == name)
                }
                _ => None,
            });
        positions.next().filter(|&first| positions.all(|other| other == first))
    }

    fn top_class(&self) -> Result<&str> {
        match self.heap.get(TOP) {
            Some(Cell::Object { class, .. }) => Ok(class),
            _ => Err(invalid!("data.pkl holds no module")),
        }
    }

    fn forward(&self) -> Result<&Function> {
        let class = self.top_class()?;
        self.class(class)?.0.methods.get("forward").ok_or_else(|| {
            invalid!(
                "the module {class} has no one method `forward`; script a module whose `forward` \
                 calls the method that you want"
            )
        })
    }
}
