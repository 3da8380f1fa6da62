//! TorchScript's functions of lists and dictionaries.

use poptile_graph::{Error, Location, Result, invalid};

use super::known::{are_equal, clamped, ensure_known, slice, sort};
use super::{Interpreter, integer};
use crate::record::{Value, needed_sooner};
use crate::script::heap::Cell;

impl Interpreter<'_, '_> {
    /// The items of a list or a tuple.
    pub(super) fn items(&mut self, value: &Value) -> Result<Option<Vec<Value>>> {
        let items = match value {
            Value::List(items) => items.clone(),
            Value::Dict(fields) => fields.iter().map(|(_, item)| item.clone()).collect(),
            Value::Reference(index) if let Cell::List(items) = self.heap.read(*index)? => {
                items.clone()
            }
            _ => return Ok(None),
        };
        self.spend(items.len()).map(|()| Some(items))
    }

    /// `container[index]`
    pub(super) fn item(&mut self, container: &Value, index: &Value) -> Result<Value> {
        let missing = || invalid!("the code reads an item that is not there");
        match (container, index) {
            (_, Value::Unknown) => Ok(Value::Unknown),
            (_, Value::Computed(_)) => Err(needed_sooner()),
            (Value::String(text), _) => {
                let letters: Vec<_> = ensure_known(text)?.chars().collect();
                Ok(Value::String(
                    letters[index.position(letters.len()).ok_or_else(missing)?].into(),
                ))
            }
            (&Value::Reference(cell), _) => match self.heap.read(cell)? {
                Cell::List(items) => {
                    Ok(items[index.position(items.len()).ok_or_else(missing)?].clone())
                }
                // A `ModuleList` or a `ModuleDict`.
                Cell::Object { members, .. } => {
                    let length =
                        members.keys().filter(|name| name.parse::<usize>().is_ok()).count();
                    let name = index
                        .position(length)
                        .map_or_else(|| index.key(), |at| Ok(at.to_string()))?;
                    members.get(&name).cloned().ok_or_else(missing)
                }
                _ => self.entry(cell, index)?.map(|(_, item)| item).ok_or_else(missing),
            },
            _ => container.item(index),
        }
    }

    /// `dictionary[key] = item`
    pub(super) fn set_item(&mut self, dictionary: &Value, key: Value, item: Value) -> Result<()> {
        let Value::Reference(cell) = *dictionary else {
            return Err(invalid!("a dictionary is expected"));
        };
        let found = self.entry(cell, &key)?;
        match (self.heap.write(cell)?, found) {
            (Cell::Dict(entries), Some((position, _))) => entries[position].1 = item,
            (Cell::Dict(entries), None) => entries.push((key, item)),
            _ => return Err(invalid!("a dictionary is expected")),
        }
        Ok(())
    }

    /// The position and the item that a dictionary has for `key`.
    fn entry(&mut self, cell: usize, key: &Value) -> Result<Option<(usize, Value)>> {
        let Cell::Dict(entries) = self.heap.read(cell)?.clone() else {
            return Err(invalid!("a dictionary is expected"));
        };
        let (keys, mut items): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        Ok(self.find(&keys, key)?.map(|position| (position, items.swap_remove(position))))
    }

    fn find(&mut self, items: &[Value], wanted: &Value) -> Result<Option<usize>> {
        self.spend(items.len())?;
        // It is refused at once if it cannot be compared.
        self.are_equal(wanted, wanted)?;
        for (position, item) in items.iter().enumerate() {
            if self.are_equal(item, wanted)? {
                return Ok(Some(position));
            }
        }
        Ok(None)
    }

    /// Python's `==`, for values that are known at compile time.
    fn are_equal(&mut self, a: &Value, b: &Value) -> Result<bool> {
        let (a, b) = (self.by_value(a)?, self.by_value(b)?);
        are_equal(&a, &b)
    }

    /// The result of `name`, if it is a function of the list, tuple or dictionary that comes first.
    pub(super) fn on_container(
        &mut self,
        name: &str,
        arguments: &[Value],
        at: &Location,
    ) -> Result<Option<Value>> {
        let (cell, rest) = match (name, arguments) {
            ("dict", []) => return self.add(Cell::Dict(Vec::new())).map(Some),
            (_, [Value::Reference(cell), rest @ ..]) => (*cell, rest),
            ("eq" | "ne", [a @ (Value::List(_) | Value::Dict(_) | Value::None), b]) => {
                return Ok(Some((self.are_equal(a, b)? == (name == "eq")).into()));
            }
            ("len", [tuple @ (Value::List(_) | Value::Dict(_))]) => {
                return Ok(self.items(tuple)?.map(|items| items.len().into()));
            }
            ("mul", [count @ Value::Number(_), list @ Value::Reference(_)]) => {
                return self.on_container(name, &[list.clone(), count.clone()], at);
            }
            _ => return Ok(None),
        };
        match (name, self.heap.read(cell)?, rest) {
            (_, Cell::Object { .. }, _) => Ok(None),
            ("eq" | "ne", _, [other]) => {
                Ok(Some((self.are_equal(&arguments[0], other)? == (name == "eq")).into()))
            }
            ("len", cell, []) => Ok(Some(cell.size().into())),
            ("__getitem__", _, [index]) => self.item(&arguments[0], index).map(Some),
            ("copy" | "list", cell, []) => self.add(cell.clone()).map(Some),
            (_, Cell::Dict(_), _) => self.on_dictionary(name, cell, rest),
            _ => match self.change_list(name, cell, rest)? {
                Some(result) => Ok(Some(result)),
                None => self.on_list(name, &arguments[0], rest, at),
            },
        }
    }

    fn on_list(
        &mut self,
        name: &str,
        list: &Value,
        rest: &[Value],
        at: &Location,
    ) -> Result<Option<Value>> {
        const NAMES: &str =
            "add mul slice sorted dict __contains__ index count sum any all min max";
        if !NAMES.split(' ').any(|own| own == name) {
            return Ok(None);
        }
        let mut items = self.items(list)?.unwrap_or_default();
        match (name, rest) {
            ("add", [other]) => items.extend(self.items(other)?.ok_or_else(not_a_list)?),
            ("mul", [count]) => {
                let count = usize::try_from(integer(count)?).unwrap_or(0);
                self.spend(count.saturating_mul(items.len()))?;
                items = items.iter().cycle().take(count * items.len()).cloned().collect();
            }
            ("slice", bounds) => items = slice(&items, bounds)?,
            ("sorted", []) => sort(&mut items)?,
            ("dict", []) => {
                let dictionary = self.add(Cell::Dict(Vec::new()))?;
                for pair in items {
                    let mut pair = pair.unpack(2)?;
                    self.set_item(&dictionary, pair.remove(0), pair.remove(0))?;
                }
                return Ok(Some(dictionary));
            }
            ("__contains__", [item]) => return Ok(Some(self.find(&items, item)?.is_some().into())),
            ("index", [item]) => {
                return Ok(Some(self.find(&items, item)?.ok_or_else(not_there)?.into()));
            }
            ("count", [item]) => {
                let matches = items.iter().map(|own| self.are_equal(own, item).map(usize::from));
                return Ok(Some(matches.sum::<Result<usize>>()?.into()));
            }
            ("sum", []) if items.is_empty() && self.item_type(list)? == "float" => {
                return Ok(Some(Value::Number(0.0.into())));
            }
            ("sum" | "any" | "all" | "min" | "max", []) => {
                return self.reduce(name, items, at).map(Some);
            }
            _ => return Ok(None),
        }
        self.add(Cell::List(items)).map(Some)
    }

    fn reduce(&mut self, name: &str, items: Vec<Value>, at: &Location) -> Result<Value> {
        let (op, mut total) = match name {
            "sum" => ("aten.add", Value::from(0_usize)),
            "any" => ("aten.__or__", false.into()),
            "all" => ("aten.__and__", true.into()),
            "min" => ("torch.sym_min", items.first().cloned().ok_or_else(not_there)?),
            _ => ("torch.sym_max", items.first().cloned().ok_or_else(not_there)?),
        };
        for mut item in items {
            if let "any" | "all" = name {
                item = self.call_op("aten.Bool", vec![(None, item)], at)?;
            }
            total = self.call_op(op, vec![(None, total), (None, item)], at)?;
        }
        Ok(total)
    }

    /// The functions that change a list in place.
    fn change_list(&mut self, name: &str, cell: usize, rest: &[Value]) -> Result<Option<Value>> {
        const NAMES: &str =
            "append extend add_ insert _set_item pop Delete remove clear reverse sort";
        if !NAMES.split(' ').any(|own| own == name) {
            return Ok(None);
        }
        let list = Value::Reference(cell);
        let (more, found) = match (name, rest) {
            ("extend" | "add_", [other]) => (self.items(other)?.ok_or_else(not_a_list)?, None),
            ("remove", [item]) => {
                let items = self.items(&list)?.unwrap_or_default();
                (Vec::new(), self.find(&items, item)?)
            }
            _ => (Vec::new(), None),
        };
        if !matches!(name, "append" | "_set_item" | "extend" | "add_") {
            self.spend(self.heap.read(cell)?.size())?;
        }
        let Cell::List(items) = self.heap.write(cell)? else { return Err(not_a_list()) };
        let length = items.len();
        let position = |index: &Value| {
            integer(index).and_then(|_| index.position(length).ok_or_else(not_there))
        };
        match (name, rest) {
            ("append", [item]) => items.push(item.clone()),
            ("extend" | "add_", [_]) => items.extend(more),
            ("insert", [index, item]) => {
                items.insert(clamped(integer(index)?, length, 0) as usize, item.clone())
            }
            ("_set_item", [index, item]) => items[position(index)?] = item.clone(),
            ("pop", []) => return items.pop().ok_or_else(not_there).map(Some),
            ("pop" | "Delete", [index]) => return Ok(Some(items.remove(position(index)?))),
            ("remove", [_]) => drop(items.remove(found.ok_or_else(not_there)?)),
            ("clear", []) => items.clear(),
            ("reverse", []) => items.reverse(),
            ("sort", [] | [_]) => {
                sort(items)?;
                if rest.first().map_or(Ok(0), integer)? != 0 {
                    items.reverse();
                }
            }
            _ => return Ok(None),
        }
        Ok(Some(list))
    }

    fn on_dictionary(&mut self, name: &str, cell: usize, rest: &[Value]) -> Result<Option<Value>> {
        let (dictionary, or_none) =
            (Value::Reference(cell), || rest.get(1).cloned().unwrap_or(Value::None));
        let entries = |this: &mut Self, cell| match this.heap.read(cell)?.clone() {
            Cell::Dict(entries) => this.spend(entries.len()).map(|()| entries),
            _ => Err(invalid!("a dictionary is expected")),
        };
        Ok(Some(match (name, rest) {
            ("keys" | "values" | "items", []) => {
                let items = entries(self, cell)?.into_iter().map(|(key, item)| match name {
                    "keys" => key,
                    "values" => item,
                    _ => Value::List(vec![key, item]),
                });
                self.add(Cell::List(items.collect()))?
            }
            ("dict", []) => {
                entries(self, cell).and_then(|entries| self.add(Cell::Dict(entries)))?
            }
            ("__contains__", [key]) => self.entry(cell, key)?.is_some().into(),
            ("get", [key, ..]) => self.entry(cell, key)?.map_or_else(or_none, |(_, item)| item),
            ("_set_item", [key, item]) => {
                self.set_item(&dictionary, key.clone(), item.clone()).map(|()| Value::None)?
            }
            ("setdefault", [key, item]) => match self.entry(cell, key)? {
                Some((_, old)) => old,
                None => {
                    self.set_item(&dictionary, key.clone(), item.clone()).map(|()| item.clone())?
                }
            },
            ("update", [Value::Reference(other)]) => {
                let mut others = entries(self, *other)?.into_iter();
                others
                    .try_for_each(|(key, item)| self.set_item(&dictionary, key, item))
                    .map(|()| Value::None)?
            }
            ("pop" | "Delete", [key, ..]) => match (self.entry(cell, key)?, self.heap.write(cell)?)
            {
                (Some((position, _)), Cell::Dict(entries)) => entries.remove(position).1,
                _ => rest.get(1).cloned().ok_or_else(not_there)?,
            },
            ("clear", []) => self
                .heap
                .write(cell)
                .map(|old| *old = Cell::Dict(Vec::new()))
                .map(|()| Value::None)?,
            _ => return Ok(None),
        }))
    }
}

fn not_a_list() -> Error {
    invalid!("a list is expected")
}

fn not_there() -> Error {
    invalid!("the code asks for an item that is not there")
}
