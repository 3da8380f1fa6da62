//! Runs TorchScript code on types. Calls are inlined, and whatever follows from attributes, shapes
//! and constants is decided. What is left is recorded.

mod builtins;
mod calls;
mod containers;
mod control;
mod known;
mod loops;
mod merge;
mod numbers;
mod state;
mod strings;
mod tensors;
mod types;

use std::collections::HashMap;
use std::sync::Arc;

use poptile_graph::{DType, Error, Location, Result, Scalar, ensure, invalid, unsupported};

use super::debug::SourceMap;
use super::heap::{Cell, Heap};
use super::syntax::Expression;
use super::{Script, Structure, TOP};
use crate::record::{Recorder, Value};
use crate::unknown_gradient::Cause;
use crate::weights::Held;

/// How deep calls, statements and expressions may nest together, so that no file overflows the stack.
const MAX_DEPTH: usize = 400;

/// How many values may be handled in all, so that no file takes for ever.
const MAX_STEPS: usize = 20_000_000;

/// What an op counts as where it is in a loop. An unrolled loop thus has at most 100,000 ops.
const STEPS_OF_AN_OP: usize = 200;

/// The data inputs, with their names.
type Inputs<'n> = [(&'n str, Value)];

type Arguments<'k> = Vec<(Option<&'k str>, Value)>;

impl Script {
    /// Records `forward`, and gives what it returns.
    pub fn record(&self, recorder: &mut Recorder, inputs: &Inputs) -> Result<Value> {
        let mut interpreter = Interpreter::new(self, recorder);
        interpreter.heap.begin_trial();
        let returned = interpreter.forward(inputs)?;
        interpreter.keep_state(returned, inputs)
    }
}

struct Interpreter<'a, 'w> {
    script: &'a Script,
    recorder: &'a mut Recorder<'w>,
    heap: Heap,
    depth: usize,
    steps: usize,
    /// How many loops are running.
    loops: usize,
    is_grad_enabled: bool,
    /// Whether the code has asked for any tensor's strides.
    has_read_strides: bool,
    /// The type of the items of each list that began empty.
    item_types: HashMap<usize, String>,
}

/// One running function.
#[derive(Clone)]
struct Frame<'a> {
    variables: HashMap<&'a str, Value>,
    /// The path of the module that it belongs to.
    scope: Arc<str>,
    sources: &'a SourceMap,
    /// The line of the innermost caller outside PyTorch, or nothing.
    caller: Arc<str>,
}

impl Frame<'_> {
    fn value_of(&self, name: &str) -> Value {
        self.variables.get(name).cloned().unwrap_or(Value::None)
    }

    /// The line of the code at `offset`. If that is PyTorch's own, the user's caller is preferred.
    fn line(&self, offset: usize) -> Arc<str> {
        let origin = self.sources.at(offset);
        if origin.is_library && !self.caller.is_empty() { self.caller.clone() } else { origin.line }
    }
}

impl<'a, 'w> Interpreter<'a, 'w> {
    fn new(script: &'a Script, recorder: &'a mut Recorder<'w>) -> Self {
        let (heap, [depth, steps, loops]) = (script.heap.clone(), [0; 3]);
        Interpreter {
            script,
            recorder,
            heap,
            depth,
            steps,
            loops,
            is_grad_enabled: true,
            has_read_strides: false,
            item_types: HashMap::new(),
        }
    }

    /// One call of the top module, with its hooks. Those of other modules are in their callers' code.
    fn forward(&mut self, inputs: &Inputs) -> Result<Value> {
        let (script, top) = (self.script, Value::Reference(TOP));
        let (class, sources) = script.class(script.top_class()?)?;
        let (scope, caller) = Default::default();
        let frame = &Frame { variables: HashMap::new(), scope, sources, caller };
        let mut arguments = Vec::new();
        for (argument, parameter) in
            script.arguments.iter().zip(script.forward()?.parameters.iter().skip(1))
        {
            let given = match argument {
                Structure::Default(name) => {
                    inputs.iter().find(|x| Some(x.0) == name.as_deref()).map(|x| x.1.clone())
                }
                other => Some(self.fill(other, inputs)?),
            };
            arguments.push(match (given, &parameter.default) {
                (Some(value), _) => self.annotate(&parameter.ty, value, &Location::default())?,
                (None, default) => {
                    self.evaluate(default.as_ref().unwrap_or(&Expression::None), frame)?
                }
            });
        }
        for hook in class.names_in("__forward_pre_hooks__") {
            match self.call_method(&top, hook, vec![Value::List(arguments.clone())], frame, 0)? {
                Value::None => {}
                Value::List(all) => arguments = all,
                one => arguments = vec![one],
            }
        }
        let mut result = self.call_method(&top, "forward", arguments.clone(), frame, 0)?;
        for hook in class.names_in("__forward_hooks__") {
            let given = vec![Value::List(arguments.clone()), result.clone()];
            match self.call_method(&top, hook, given, frame, 0)? {
                Value::None => {}
                other => result = other,
            }
        }
        self.by_value(&result)
    }

    fn fill(&mut self, structure: &Structure, inputs: &Inputs) -> Result<Value> {
        let cell = match structure {
            Structure::Input(index) => return Ok(inputs[*index].1.clone()),
            Structure::Held(held) => return self.recorder.held(held),
            Structure::Default(_) => return Ok(Value::None),
            Structure::Sequence(items) => {
                Cell::List(items.iter().map(|item| self.fill(item, inputs)).collect::<Result<_>>()?)
            }
            Structure::Dict(items) => {
                let items = items.iter().map(|(k, item)| Ok((k.clone(), self.fill(item, inputs)?)));
                Cell::Dict(items.collect::<Result<_>>()?)
            }
        };
        self.add(cell)
    }

    /// Counts work against the limit.
    fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > MAX_STEPS {
            return Err(Error::limit(
                "the model's code runs too long at compile time; a loop is unrolled unless a \
                 tensor's value ends it",
            ));
        }
        Ok(())
    }

    /// Does one step, a level further down the stack.
    fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(Error::limit("the model's code nests too deep"));
        }
        self.spend(1)?;
        self.depth += 1;
        let result = work(self);
        self.depth -= 1;
        result
    }

    /// A new list, dictionary or object.
    fn add(&mut self, cell: Cell) -> Result<Value> {
        self.spend(4 + cell.size())?;
        Ok(self.heap.add(cell))
    }

    fn location(&self, frame: &Frame, offset: usize) -> Location {
        let location = Location::new(&frame.scope, &frame.line(offset));
        let is_lost = self.recorder.is_training && frame.sources.at(offset).has_lost_grad_mode;
        if is_lost { Cause::GradMode.mark(location) } else { location }
    }

    fn evaluate(&mut self, expression: &Expression, frame: &Frame<'a>) -> Result<Value> {
        self.pass_on(expression, frame).and_then(|value| self.load(value))
    }

    /// The same for a value that is only stored or returned, and so may be undecided.
    fn pass_on(&mut self, expression: &Expression, frame: &Frame<'a>) -> Result<Value> {
        let value = self.deeper(|this| this.evaluate_within_limits(expression, frame))?;
        self.spend(value.count()?)?;
        if let Value::Undecided(_) = value { Ok(value) } else { self.load(value) }
    }

    fn evaluate_within_limits(
        &mut self,
        expression: &Expression,
        frame: &Frame<'a>,
    ) -> Result<Value> {
        let mut each = |items: &[Expression]| -> Result<Vec<_>> {
            items.iter().map(|item| self.pass_on(item, frame)).collect()
        };
        Ok(match expression {
            Expression::None => Value::None,
            Expression::Number(number) => Value::Number(*number),
            Expression::String(text) => Value::String(text.clone()),
            Expression::Name(name) => match (frame.variables.get(name.as_str()), name.as_str()) {
                (Some(value), _) => value.clone(),
                (None, "inf") => Value::Number(f64::INFINITY.into()),
                (None, "nan") => Value::Number(f64::NAN.into()),
                (None, _) => Value::Global(name.clone()),
            },
            Expression::Tuple(items) => Value::List(each(items)?),
            Expression::List(items) => each(items).and_then(|items| self.add(Cell::List(items)))?,
            Expression::Dict(entries) => {
                let dictionary = self.add(Cell::Dict(Vec::new()))?;
                for (key, item) in entries {
                    let (key, item) = (self.evaluate(key, frame)?, self.evaluate(item, frame)?);
                    self.set_item(&dictionary, key, item)?;
                }
                dictionary
            }
            Expression::Attribute(owner, name) => {
                let owner = self.evaluate(owner, frame)?;
                self.attribute(&owner, name)?
            }
            Expression::Subscript(container, index) => {
                let (container, index) =
                    (self.evaluate(container, frame)?, self.evaluate(index, frame)?);
                self.item(&container, &index)?
            }
            Expression::Call { callee, arguments, offset } => {
                self.call(callee, arguments, *offset, frame)?
            }
        })
    }

    /// `value` as code that reads it gets it.
    fn load(&mut self, value: Value) -> Result<Value> {
        match value {
            Value::Stored(index) => self.recorder.held(&self.script.tensors[index]),
            Value::Undecided(why) => Err(Error::unsupported(why)),
            other => Ok(other),
        }
    }

    /// `value` with copies of the lists and dictionaries that it refers to, as the recorder takes it.
    fn by_value(&mut self, value: &Value) -> Result<Value> {
        let copy = self.deeper(|this| {
            let entries = match value {
                Value::Dict(fields) => fields.clone(),
                Value::Reference(index) if let Cell::Dict(entries) = this.heap.read(*index)? => {
                    entries
                        .iter()
                        .map(|(key, item)| Ok((key.key()?, item.clone())))
                        .collect::<Result<_>>()?
                }
                _ => match this.items(value)? {
                    Some(items) => {
                        return items
                            .iter()
                            .map(|x| this.by_value(x))
                            .collect::<Result<_>>()
                            .map(Value::List);
                    }
                    None => return this.load(value.clone()),
                },
            };
            let entries = entries.into_iter().map(|(key, item)| Ok((key, this.by_value(&item)?)));
            entries.collect::<Result<_>>().map(Value::Dict)
        })?;
        self.spend(copy.count()?).map(|()| copy)
    }

    fn attribute(&mut self, owner: &Value, name: &str) -> Result<Value> {
        let missing = || invalid!("the attribute `{name}` cannot be read");
        match owner {
            Value::Global(path) if path == "CONSTANTS" => self.constant(name),
            Value::Global(path) => {
                let class = self.script.class(path).ok();
                let member = class.and_then(|(class, _)| class.member(|own, _| own == name));
                Ok(member.unwrap_or_else(|| Value::Global(format!("{path}.{name}"))))
            }
            Value::Reference(index)
                if let Cell::Object { members, .. } = self.heap.read(*index)? =>
            {
                members.get(name).cloned().ok_or_else(missing)
            }
            Value::Dict(_) | Value::Unknown => owner.item(&Value::String(name.to_owned())),
            // A pickle has named tuples without their names.
            _ => {
                let items = self.items(owner)?.ok_or_else(missing)?;
                self.spend(self.script.definitions.len())?;
                let position = self.script.position_of_field(name, items.len());
                Ok(items[position.ok_or_else(missing)?].clone())
            }
        }
    }

    fn set_attribute(&mut self, owner: &Value, name: &str, value: Value) -> Result<()> {
        let Value::Reference(index) = *owner else {
            ensure!(owner.is_unknown(), "the attribute `{name}` cannot be set");
            return Ok(());
        };
        match self.heap.write(index)? {
            Cell::Object { members, .. } => drop(members.insert(name.to_owned(), value)),
            _ => return Err(invalid!("the attribute `{name}` cannot be set")),
        }
        Ok(())
    }

    fn constant(&self, name: &str) -> Result<Value> {
        let index = name.strip_prefix('c').and_then(|index| index.parse::<usize>().ok());
        let constant = index.and_then(|index| self.script.constants.get(index));
        let constant = constant.ok_or_else(|| invalid!("the archive has no constant {name}"))?;
        if let Value::Stored(index) = constant
            && let Held::Constant(tensor) = &self.script.tensors[*index]
            && tensor.shape().is_empty()
        {
            // This is how the tracer saves a Python number.
            if let DType::F64 | DType::I64 | DType::Bool = tensor.dtype() {
                let number = Scalar::from_bytes(tensor.dtype(), tensor.as_bytes());
                return Ok(Value::Boxed { number, is_stored: true });
            } else if tensor.dtype() == DType::C128 {
                return Err(unsupported!(
                    "a complex Python number is not supported; use torch.tensor(1j)"
                ));
            }
        }
        Ok(constant.clone())
    }
}

/// An integer that must be known at compile time.
fn integer(value: &Value) -> Result<i64> {
    ensure!(!matches!(value, Value::Number(Scalar::Float(_))), "an integer is expected");
    match value {
        Value::Number(number) => Ok(number.to_i64()),
        Value::Computed(_) => Err(crate::record::needed_sooner()),
        _ => Err(invalid!("an integer is expected")),
    }
}

/// A condition that depends on a refused op ends the recording, and the refusals are then reported.
fn truth(condition: &Value) -> Result<bool> {
    match condition {
        Value::Number(number) => Ok(crate::record::numbers::is_true(*number)),
        _ => Err(invalid!("a condition is not a truth value")),
    }
}
