//! Runs TorchScript code on types, so that calls are inlined and sizes become numbers.

use std::collections::HashMap;

use poptile_graph::{DType, Error, Location, Result, Scalar, ensure, invalid, unsupported};

use super::debug::SourceMap;
use super::parser::{Definition, Expression, Function, Statement};
use super::{Member, Script, Structure};
use crate::record::{Recorder, Value};
use crate::unknown_gradient::Cause;
use crate::weights::Held;

/// How deep calls and expressions may nest together, so that no file overflows the stack.
const MAX_DEPTH: usize = 400;

/// How many values may be handled in all, so that no file takes for ever.
const MAX_STEPS: usize = 20_000_000;

impl Script {
    /// Records `forward`, and gives what it returns.
    pub fn record(&self, recorder: &mut Recorder, inputs: &[Value]) -> Result<Value> {
        let mut interpreter = Interpreter { script: self, recorder, depth: 0, steps: 0 };
        let arguments = self.arguments.iter().map(|argument| interpreter.fill(argument, inputs));
        let arguments = arguments.collect::<Result<_>>()?;
        interpreter.call_method(0, "forward", arguments)
    }
}

struct Interpreter<'a, 'w> {
    script: &'a Script,
    recorder: &'a mut Recorder<'w>,
    depth: usize,
    steps: usize,
}

/// One running function.
struct Frame<'a> {
    variables: HashMap<&'a str, Value>,
    scope: &'a str,
    sources: &'a SourceMap,
}

impl<'a> Interpreter<'a, '_> {
    fn fill(&mut self, structure: &Structure, inputs: &[Value]) -> Result<Value> {
        Ok(match structure {
            Structure::Input(index) => inputs[*index].clone(),
            Structure::Held(held) => self.recorder.held(held)?,
            Structure::Sequence(items) => {
                let items = items.iter().map(|item| self.fill(item, inputs));
                Value::List(items.collect::<Result<_>>()?)
            }
            Structure::Dict(items) => {
                let items = items.iter().map(|(k, item)| Ok((k.clone(), self.fill(item, inputs)?)));
                Value::Dict(items.collect::<Result<_>>()?)
            }
        })
    }

    fn call_method(
        &mut self,
        index: usize,
        name: &str,
        mut arguments: Vec<Value>,
    ) -> Result<Value> {
        let module = &self.script.modules[index];
        let (class, sources) = self.script.class(&module.class)?;
        let method = class.methods.get(name);
        let method = method.ok_or_else(|| invalid!("{} has no method `{name}`", module.class))?;
        arguments.insert(0, Value::Module(index));
        self.run(method, arguments, &module.path, sources)
    }

    fn run(
        &mut self,
        function: &'a Function,
        arguments: Vec<Value>,
        scope: &'a str,
        sources: &'a SourceMap,
    ) -> Result<Value> {
        let (wanted, given) = (function.parameters.len(), arguments.len());
        ensure!(wanted == given, "a function of {wanted} arguments is called with {given}");
        let names = function.parameters.iter().map(|parameter| parameter.name.as_str());
        let mut frame = Frame { variables: names.zip(arguments).collect(), scope, sources };
        for statement in &function.body {
            match statement {
                Statement::Assign(name, expression) => {
                    let value = self.evaluate(expression, &frame)?;
                    frame.variables.insert(name, value);
                }
                Statement::Unpack(names, expression) => {
                    let values = self.evaluate(expression, &frame)?.unpack(names.len())?;
                    frame.variables.extend(names.iter().map(String::as_str).zip(values));
                }
                Statement::Evaluate(expression) => drop(self.evaluate(expression, &frame)?),
                Statement::Return(expression) => return self.evaluate(expression, &frame),
            }
        }
        Ok(Value::None)
    }

    fn evaluate(&mut self, expression: &Expression, frame: &Frame<'a>) -> Result<Value> {
        if self.depth == MAX_DEPTH || self.steps > MAX_STEPS {
            return Err(Error::limit("the model's code nests too deep or runs too long"));
        }
        self.depth += 1;
        let value = self.evaluate_within_limits(expression, frame)?;
        self.depth -= 1;
        self.steps += value.count()?;
        Ok(value)
    }

    fn evaluate_within_limits(
        &mut self,
        expression: &Expression,
        frame: &Frame<'a>,
    ) -> Result<Value> {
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
            Expression::Sequence(items) => {
                let items = items.iter().map(|item| self.evaluate(item, frame));
                Value::List(items.collect::<Result<_>>()?)
            }
            Expression::Dict(items) => {
                let items = items.iter().map(|(key, item)| {
                    Ok((self.evaluate(key, frame)?.key()?, self.evaluate(item, frame)?))
                });
                Value::Dict(items.collect::<Result<_>>()?)
            }
            Expression::Attribute(owner, name) => {
                let owner = self.evaluate(owner, frame)?;
                self.attribute(owner, name)?
            }
            Expression::Subscript(container, index) => {
                self.evaluate(container, frame)?.item(&self.evaluate(index, frame)?)?
            }
            Expression::Call { callee, arguments, offset } => {
                self.call(callee, arguments, *offset, frame)?
            }
        })
    }

    fn attribute(&mut self, owner: Value, name: &str) -> Result<Value> {
        match owner {
            Value::Global(path) if path == "CONSTANTS" => self.constant(name),
            Value::Global(path) => Ok(Value::Global(format!("{path}.{name}"))),
            Value::Module(index) => match self.script.modules[index].members.get(name) {
                Some(member) => self.member(member),
                None => Err(invalid!("the module's attribute `{name}` cannot be read")),
            },
            tuple => tuple.item(&Value::String(name.to_owned())),
        }
    }

    fn member(&mut self, member: &Member) -> Result<Value> {
        match member {
            Member::Value(value) => Ok(value.clone()),
            Member::Tensor(held) => self.recorder.held(held),
        }
    }

    fn constant(&mut self, name: &str) -> Result<Value> {
        let index = name.strip_prefix('c').and_then(|index| index.parse::<usize>().ok());
        match index.and_then(|index| self.script.constants.get(index)) {
            // This is how the tracer saves a Python number.
            Some(Member::Tensor(Held::Constant(tensor)))
                if tensor.shape().is_empty()
                    && matches!(tensor.dtype(), DType::F64 | DType::I64 | DType::Bool) =>
            {
                let number = Scalar::from_bytes(tensor.dtype(), tensor.as_bytes());
                Ok(Value::Boxed { number, is_stored: true })
            }
            Some(Member::Tensor(Held::Constant(tensor)))
                if tensor.shape().is_empty() && tensor.dtype() == DType::C128 =>
            {
                Err(unsupported!("a complex Python number is not supported; use torch.tensor(1j)"))
            }
            Some(member) => self.member(member),
            None => Err(invalid!("the archive has no constant {name}")),
        }
    }

    fn call(
        &mut self,
        callee: &Expression,
        arguments: &[(Option<String>, Expression)],
        offset: usize,
        frame: &Frame<'a>,
    ) -> Result<Value> {
        let (callee, method) = match callee {
            Expression::Attribute(owner, name) => (self.evaluate(owner, frame)?, Some(name)),
            other => (self.evaluate(other, frame)?, None),
        };
        let mut values = Vec::new();
        for (name, argument) in arguments {
            values.push((name.as_deref(), self.evaluate(argument, frame)?));
        }
        let path = match (callee, method) {
            (Value::Module(index), Some(name)) => {
                return self.call_method(index, name, positional(values)?);
            }
            (Value::Global(path), Some(name)) => format!("{path}.{name}"),
            (Value::Global(path), None) => path,
            (Value::Unknown, _) => return Ok(Value::Unknown),
            _ => return Err(invalid!("the code calls something that is not a function")),
        };
        match self.script.definitions.get(&path) {
            Some((Definition::Function(function), file)) => {
                let sources = &self.script.source_maps[*file];
                self.run(function, positional(values)?, frame.scope, sources)
            }
            Some((Definition::Class(class), _)) => match &class.tuple_fields {
                Some(fields) => {
                    Ok(Value::Dict(fields.iter().cloned().zip(positional(values)?).collect()))
                }
                None => Err(unsupported!("the code makes an object of the class {path}")),
            },
            None => {
                let origin = frame.sources.at(offset);
                let mut location = Location::new(frame.scope, &origin.line);
                if origin.has_lost_grad_mode && self.recorder.is_training {
                    location = Cause::GradMode.mark(location);
                }
                self.call_builtin(&path, values, &location)
            }
        }
    }

    fn call_builtin(
        &mut self,
        path: &str,
        arguments: Vec<(Option<&str>, Value)>,
        location: &Location,
    ) -> Result<Value> {
        let name = match (path, &arguments[..]) {
            ("getattr", [(_, owner), (_, Value::String(name))]) => {
                return self.attribute(owner.clone(), name);
            }
            ("torch.device", [(_, device)]) => return Ok(device.clone()),
            // `tch` makes a tensor of Rust data from zeros, which it overwrites unseen. Unlike
            // `Tensor::zeros`, it names no device.
            ("torch.zeros", _) if self.script.is_from_rust && !arguments.iter().any(is_device) => {
                return self.recorder.refuse(unsupported!(
                    "the closure makes a tensor from Rust data, as Tensor::from_slice does, and \
                     the tracer cannot see that data; make the tensor outside the closure"
                ));
            }
            ("int", _) => "aten.Int".to_owned(),
            ("float", _) => "aten.Float".to_owned(),
            ("bool", _) => "aten.Bool".to_owned(),
            _ => match path.strip_prefix("torch.") {
                Some(name) => format!("aten.{name}"),
                None => path.strip_prefix("ops.").unwrap_or(path).to_owned(),
            },
        };
        self.recorder.call(&name, arguments, location)
    }
}

fn is_device(argument: &(Option<&str>, Value)) -> bool {
    matches!(argument, (Some("device"), Value::String(_)))
}

fn positional(arguments: Vec<(Option<&str>, Value)>) -> Result<Vec<Value>> {
    ensure!(arguments.iter().all(|(name, _)| name.is_none()), "a function is called with keywords");
    Ok(arguments.into_iter().map(|(_, value)| value).collect())
}
