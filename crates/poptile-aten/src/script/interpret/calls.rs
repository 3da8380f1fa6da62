//! Calls of the archive's own functions, methods and classes, and the forms that take a type.

use std::collections::BTreeMap;
use std::sync::Arc;

use poptile_graph::{DType, Error, Location, Result, ensure, invalid};

use super::{Frame, Interpreter};
use crate::record::Value;
use crate::script::debug::SourceMap;
use crate::script::heap::Cell;
use crate::script::syntax::{Expression, Function};

impl<'a> Interpreter<'a, '_> {
    pub(super) fn call(
        &mut self,
        callee: &Expression,
        arguments: &[(Option<String>, Expression)],
        offset: usize,
        frame: &Frame<'a>,
    ) -> Result<Value> {
        let at = |this: &Self| this.location(frame, offset);
        let (callee, method) = match (callee, arguments) {
            (Expression::Name(form), [_]) if form == "uninitialized" => {
                return Ok(Value::Uninitialized);
            }
            (Expression::Name(form), [(_, ty), (_, value)])
                if form == "annotate" || form == "unchecked_cast" =>
            {
                let value = self.evaluate(value, frame)?;
                return self.annotate(ty, value, &at(self));
            }
            (Expression::Name(form), [(_, value), (_, ty)]) if form == "isinstance" => {
                let value = self.evaluate(value, frame)?;
                return if value.is_unknown() {
                    Ok(value)
                } else {
                    self.is_instance(&value, ty).map(Value::from)
                };
            }
            (Expression::Attribute(owner, name), _) => {
                (self.evaluate(owner, frame)?, Some(name.as_str()))
            }
            (other, _) => (self.evaluate(other, frame)?, None),
        };
        let mut values = Vec::new();
        for (name, argument) in arguments {
            values.push((name.as_deref(), self.evaluate(argument, frame)?));
        }
        let path = match (callee, method) {
            (object @ Value::Reference(_), Some(name)) => {
                return self.call_method(&object, name, positional(values)?, frame, offset);
            }
            (tensor @ Value::Tensor(_), Some("tolist")) => return self.list_of(&tensor, &at(self)),
            (Value::Global(class), Some("__new__")) => {
                return self.add(Cell::Object { class, path: None, members: BTreeMap::new() });
            }
            (Value::Global(path), Some(name)) => format!("{path}.{name}"),
            (Value::Global(path), None) => path,
            (Value::Unknown, _) => return Ok(Value::Unknown),
            _ => return Err(invalid!("the code calls something that is not a function")),
        };
        if let Some((function, sources)) = self.script.function(&path) {
            let callee = self.frame(frame.scope.clone(), sources, frame, offset);
            return self.run(function, positional(values)?, callee);
        }
        if let Ok((class, _)) = self.script.class(&path) {
            ensure!(class.base == "NamedTuple", "the code calls the class {path}");
            let fields = class.fields.iter().map(|(name, _)| name.clone());
            return Ok(Value::Dict(fields.zip(positional(values)?).collect()));
        }
        let at = at(self);
        self.call_builtin(&path, values, &at).map_err(|error| error.or_at(&at))
    }

    pub(super) fn call_method(
        &mut self,
        object: &Value,
        name: &str,
        mut arguments: Vec<Value>,
        caller: &Frame<'a>,
        offset: usize,
    ) -> Result<Value> {
        let cell =
            if let Value::Reference(index) = object { Some(self.heap.read(*index)?) } else { None };
        let Some(Cell::Object { class: class_name, path, .. }) = cell else {
            return Err(invalid!("the code calls `{name}` on something that is no object"));
        };
        let (class, sources) = self.script.class(class_name)?;
        let method = class.methods.get(name);
        let method = method.ok_or_else(|| invalid!("{class_name} has no method `{name}`"))?;
        let scope = path.as_deref().map_or_else(|| caller.scope.clone(), Arc::from);
        arguments.insert(0, object.clone());
        self.run(method, arguments, self.frame(scope, sources, caller, offset))
    }

    /// That of a function which `caller` calls at `offset`.
    fn frame(
        &self,
        scope: Arc<str>,
        sources: &'a SourceMap,
        caller: &Frame,
        offset: usize,
    ) -> Frame<'a> {
        let origin = caller.sources.at(offset);
        let line = if origin.is_library { caller.caller.clone() } else { origin.line };
        Frame { variables: [].into(), scope, sources, caller: line }
    }

    /// A flag that only the tiles know may leave a function with values that have no one type, or be
    /// needed at compile time. The function then runs for each value of the flag, in a branch.
    /// PyTorch's attention has such a flag, for whether its mask is causal.
    fn run(
        &mut self,
        function: &'a Function,
        arguments: Vec<Value>,
        callee: Frame<'a>,
    ) -> Result<Value> {
        const RESULT: &str = "result";
        let flag = arguments.iter().enumerate().find_map(|(position, argument)| match *argument {
            Value::Computed(flag) if self.recorder.ty(flag).dtype == DType::Bool => {
                Some((position, flag))
            }
            _ => None,
        });
        let Some((position, flag)) = flag else {
            return self.run_body(function, arguments, callee);
        };
        let (outer, earlier) = (&mut callee.clone(), self.recorder.refusal_count());
        let tried = self.trial(&[], false, outer, |this, _| {
            this.run_body(function, arguments.clone(), callee.clone())
        });
        if self.recorder.refusal_count() == earlier && !matches!(tried, Err(Error::Unsupported(_)))
        {
            let (trial, result) = tried?;
            return self.keep(trial, outer).map(|()| result);
        }
        self.recorder.forget_refusals(earlier);
        let at = &Location::new(&callee.scope, &callee.caller);
        self.branch(flag, &[RESULT], outer, at, |this, outer, holds| {
            let mut arguments = arguments.clone();
            arguments[position] = holds.into();
            let result = this.deeper(|this| this.run(function, arguments, callee.clone()))?;
            outer.variables.insert(RESULT, result);
            Ok(())
        })?;
        Ok(outer.value_of(RESULT))
    }

    fn run_body(
        &mut self,
        function: &'a Function,
        arguments: Vec<Value>,
        mut frame: Frame<'a>,
    ) -> Result<Value> {
        let (wanted, given) = (function.parameters.len(), arguments.len());
        ensure!(wanted == given, "a function of {wanted} arguments is called with {given}");
        let body = function.body.as_ref().map_err(Error::unsupported)?;
        let names = function.parameters.iter().map(|parameter| parameter.name.as_str());
        frame.variables.extend(names.zip(arguments));
        self.execute(body, &mut frame)
    }
}

fn positional(arguments: Vec<(Option<&str>, Value)>) -> Result<Vec<Value>> {
    ensure!(arguments.iter().all(|(name, _)| name.is_none()), "a function is called with keywords");
    Ok(arguments.into_iter().map(|(_, value)| value).collect())
}
