//! Calls of what the archive does not define: TorchScript's own functions, and ops.

use poptile_graph::{DType, Location, Result, invalid, unsupported};

use super::tensors::code_of;
use super::{Arguments, Interpreter, STEPS_OF_AN_OP};
use crate::record::Value;
use crate::record::numbers::is_true;
use crate::script::heap::Cell;

impl Interpreter<'_, '_> {
    pub(super) fn call_builtin(
        &mut self,
        path: &str,
        arguments: Arguments,
        at: &Location,
    ) -> Result<Value> {
        let name = match path {
            "int" => "aten.Int".to_owned(),
            "float" => "aten.Float".to_owned(),
            "bool" => "aten.Bool".to_owned(),
            _ => match path.strip_prefix("torch.") {
                Some(name) => format!("aten.{name}"),
                None => path.strip_prefix("ops.").unwrap_or(path).to_owned(),
            },
        };
        let short = name.strip_prefix("aten.").or(name.strip_prefix("prim.")).unwrap_or(&name);
        let values: Vec<_> = arguments.iter().map(|(_, value)| value.clone()).collect();
        if let Some(result) = self.on_container(short, &values, at)? {
            return Ok(result);
        }
        if let Some(result) = self.on_string(short, &values)? {
            return Ok(result);
        }
        if let Some(result) = self.on_tensor(short, &arguments, at)? {
            return Ok(result);
        }
        if let Some(result) = self.on_numbers(short, &values, at)? {
            return Ok(result);
        }
        match self.of_language(&name, &values)? {
            Some(result) => Ok(result),
            None => self.call_op(&name, arguments, at),
        }
    }

    /// The functions of the language itself.
    fn of_language(&mut self, name: &str, arguments: &[Value]) -> Result<Option<Value>> {
        Ok(Some(match (name, arguments) {
            ("prim.RaiseException", [message, ..]) => {
                let class = arguments.get(1).and_then(|class| class.key().ok()).unwrap_or_default();
                let class = class.strip_prefix("builtins.").map(|class| format!("{class}: "));
                let message = class.unwrap_or_default() + &self.text(message)?;
                return Err(invalid!("the model raises an exception for these inputs: {message}"));
            }
            (
                "print"
                | "aten.warn"
                | "prim.Print"
                | "profiler._record_function_enter_new"
                | "profiler._record_function_enter"
                | "profiler._record_function_exit",
                _,
            ) => Value::None,
            ("getattr", [owner, Value::String(name)]) => self.attribute(owner, name)?,
            ("prim.ModuleContainerIndex", [owner, key]) => self.item(owner, key)?,
            (_, [Value::Unknown, ..]) if name.starts_with("prim.") => Value::Unknown,
            ("aten.__is__" | "aten.__isnot__", [a, b]) => {
                let is_same = match (a, b) {
                    (Value::Unknown, _) | (_, Value::Unknown) => return Ok(Some(Value::Unknown)),
                    (Value::Tensor(a), Value::Tensor(b)) => self.recorder.are_one_object(*a, *b).ok_or_else(|| {
                        unsupported!(
                            "whether these tensors are one object depends on strides or on data; test \
                             their dtypes, shapes or values instead of using `is`"
                        )
                    })?,
                    _ => self.is_same(a, b),
                };
                (is_same == (name == "aten.__is__")).into()
            }
            ("prim.unchecked_unwrap_optional" | "aten._unwrap_optional", [value]) => value.clone(),
            ("aten.is_grad_enabled", []) => self.is_grad_enabled.into(),
            ("aten.set_grad_enabled", [Value::Number(flag)]) => {
                self.is_grad_enabled = is_true(*flag);
                Value::None
            }
            (
                "aten.is_autocast_enabled"
                | "aten.is_autocast_cpu_enabled"
                | "aten.is_inference_mode_enabled",
                _,
            ) => false.into(),
            ("aten.get_autocast_dtype", _) => code_of(DType::BF16),
            // It only decides whether a Transformer may skip its padded positions.
            ("aten._nested_tensor_from_mask_left_aligned", _) => false.into(),
            ("aten.is_scripting", []) => true.into(),
            _ => return Ok(None),
        }))
    }

    /// Hands a call to the recorder.
    pub(super) fn call_op(
        &mut self,
        name: &str,
        mut arguments: Arguments,
        at: &Location,
    ) -> Result<Value> {
        for (_, value) in &mut arguments {
            *value = self.by_value(value)?;
        }
        let (subject, nodes) =
            (arguments.first().map(|(_, x)| x.clone()), self.recorder.node_count());
        let is_detached = self.recorder.is_training && !self.is_grad_enabled;
        if is_detached {
            arguments
                .iter_mut()
                .try_for_each(|(_, value)| self.map_tensors("aten.detach", value, at))?;
        }
        let result = self.recorder.call(name, arguments, at)?;
        if self.loops > 0 {
            self.spend((self.recorder.node_count() - nodes) * STEPS_OF_AN_OP)?;
        }
        match (result, subject) {
            (Value::List(items), _) => self.add(Cell::List(items)),
            // A write gives the tensor itself, which keeps its gradient.
            (Value::Tensor(x), Some(subject)) if is_detached && self.recorder.written(x) != x => {
                Ok(subject)
            }
            (result, _) => Ok(result),
        }
    }

    /// Applies an op to each tensor that `value` holds.
    pub(super) fn map_tensors(&mut self, op: &str, value: &mut Value, at: &Location) -> Result<()> {
        match value {
            Value::List(items) => items.iter_mut().try_for_each(|x| self.map_tensors(op, x, at)),
            Value::Dict(items) => {
                items.iter_mut().try_for_each(|x| self.map_tensors(op, &mut x.1, at))
            }
            Value::Tensor(_) => {
                self.recorder.apply(op, [value.clone()], at).map(|new| *value = new)
            }
            _ => Ok(()),
        }
    }

    /// Whether the two are certainly one object, or equal numbers or strings.
    pub(super) fn is_same(&self, a: &Value, b: &Value) -> bool {
        match (a, b) {
            (Value::Tensor(a), Value::Tensor(b)) | (Value::Computed(a), Value::Computed(b)) => {
                self.recorder.identity(*a) == self.recorder.identity(*b)
            }
            (Value::Number(a), Value::Number(b))
            | (Value::Boxed { number: a, .. }, Value::Boxed { number: b, .. }) => a == b,
            (Value::String(a), Value::String(b)) | (Value::Global(a), Value::Global(b)) => a == b,
            (Value::Reference(a), Value::Reference(b)) | (Value::Stored(a), Value::Stored(b)) => {
                a == b
            }
            (Value::None, Value::None) | (Value::Uninitialized, Value::Uninitialized) => true,
            _ => false,
        }
    }
}
