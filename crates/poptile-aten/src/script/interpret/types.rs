//! What TorchScript's types bear on. Values do not have their types here, but most show them.

use poptile_graph::{DType, Error, Location, Result, unsupported};

use super::Interpreter;
use crate::record::Value;
use crate::script::heap::Cell;
use crate::script::syntax::Expression;

impl Interpreter<'_, '_> {
    /// A type only tells what a value is, unless a tensor is passed for a number.
    pub(super) fn annotate(
        &mut self,
        ty: &Expression,
        value: Value,
        at: &Location,
    ) -> Result<Value> {
        let (kind, arguments) = ty.without_optional().as_type();
        if let (Value::Reference(list), "List", [item]) = (&value, kind.as_str(), arguments) {
            self.item_types.insert(*list, item.as_type().0);
        }
        let op = match kind.as_str() {
            _ if !matches!(value, Value::Tensor(_) | Value::Boxed { .. }) => return Ok(value),
            "int" => "aten.Int",
            "float" => "aten.Float",
            "bool" => "aten.Bool",
            "number" => "aten.ScalarImplicit",
            _ => return Ok(value),
        };
        self.recorder.apply(op, [value], at)
    }

    pub(super) fn is_instance(&mut self, value: &Value, ty: &Expression) -> Result<bool> {
        let ((kind, arguments), value) = (ty.as_type(), &self.load(value.clone())?);
        let cell = if let Value::Reference(index) = value {
            Some(self.heap.read(*index)?.clone())
        } else {
            None
        };
        let dtype =
            self.recorder.number_dtype(value).filter(|_| !matches!(value, Value::Boxed { .. }));
        let all = |this: &mut Self, pairs: Vec<(&Value, &Expression)>| -> Result<Vec<bool>> {
            pairs
                .into_iter()
                .map(|(value, ty)| this.deeper(|this| this.is_instance(value, ty)))
                .collect()
        };
        let tests = match (kind.as_str(), arguments, value, &cell) {
            _ if let Expression::Tuple(types) = ty => {
                return Ok(all(self, types.iter().map(|ty| (value, ty)).collect())?.contains(&true));
            }
            ("Optional", _, Value::None, _) | ("NoneType", _, Value::None, _) | ("Any", ..) => {
                return Ok(true);
            }
            ("Optional" | "Union", types, ..) => {
                return Ok(all(self, types.iter().map(|ty| (value, ty)).collect())?.contains(&true));
            }
            // A device is held as its name.
            ("str" | "Device", _, Value::String(text), _) if text == "cpu" => {
                return Err(unsupported!(
                    "a device cannot be told from the string \"cpu\"; give the variable one type"
                ));
            }
            ("Tensor", _, Value::Tensor(_) | Value::Boxed { .. }, _)
            | ("str", _, Value::String(_), _) => return Ok(true),
            ("int" | "float" | "bool" | "number", ..) => {
                return Ok(dtype.is_some_and(|dtype| match kind.as_str() {
                    "int" => dtype.is_integer(),
                    "float" => dtype.is_float(),
                    "bool" => dtype == DType::Bool,
                    _ => true,
                }));
            }
            ("list", _, _, Some(Cell::List(_)))
            | ("tuple", _, Value::List(_) | Value::Dict(_), _) => return Ok(true),
            ("List", [ty], _, Some(Cell::List(items))) if items.is_empty() => {
                let (kind, arguments) = ty.as_type();
                let is_alike = self.item_type(value)? == kind;
                return if is_alike && !arguments.is_empty() {
                    Err(untyped())
                } else {
                    Ok(is_alike)
                };
            }
            ("Dict", _, _, Some(Cell::Dict(entries))) if entries.is_empty() => {
                return Err(untyped());
            }
            ("List", [ty], _, Some(Cell::List(items))) => items.iter().map(|x| (x, ty)).collect(),
            ("Tuple", types, Value::List(items), _) if types.len() == items.len() => {
                items.iter().zip(types).collect()
            }
            ("Dict", [key, item], _, Some(Cell::Dict(entries))) => {
                entries.iter().flat_map(|entry| [(&entry.0, key), (&entry.1, item)]).collect()
            }
            (_, _, _, Some(Cell::Object { class, .. })) => return Ok(*class == kind),
            (_, _, Value::Dict(fields), _) => {
                let own =
                    self.script.class(&kind).map(|(class, _)| class.fields.iter().map(|x| &x.0));
                return Ok(own.is_ok_and(|own| own.eq(fields.iter().map(|x| &x.0))));
            }
            _ => return Ok(false),
        };
        Ok(!all(self, tests)?.contains(&false))
    }

    /// The name of the type of an empty list's items.
    pub(super) fn item_type(&self, list: &Value) -> Result<&str> {
        let name =
            if let Value::Reference(index) = list { self.item_types.get(index) } else { None };
        name.map(String::as_str).ok_or_else(untyped)
    }
}

fn untyped() -> Error {
    unsupported!(
        "the result depends on the type of the items of an empty list or dictionary, which is not \
         known here; test its length first, or give a dtype"
    )
}
