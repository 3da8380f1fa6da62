//! Reading the pickled modules and constants of an archive into the heap.

use std::collections::{BTreeMap, HashMap};

use poptile_graph::{Error, InputKind, Result, unsupported};

use super::Script;
use super::heap::Cell;
use super::syntax::{Class, Expression};
use crate::archive::{Archive, HOW_TO_EXPORT, Object, Pickled, Storages, StoredTensor};
use crate::record::Value;
use crate::weights::WeightTable;

/// How deep modules and containers may nest.
const MAX_DEPTH: usize = 64;

impl Script {
    pub(super) fn read_objects(
        &mut self,
        archive: &Archive,
        weights: &mut WeightTable,
    ) -> Result<()> {
        let (storages, seen) = (Storages::new(archive), HashMap::new());
        let mut reader = Reader { script: self, storages, weights, seen, folder: "data" };
        reader.value(archive.pickle("data.pkl")?.root(), "", InputKind::Buffer, 0)?;

        (reader.seen, reader.folder) = (HashMap::new(), "constants");
        let constants = archive.pickle("constants.pkl")?;
        for (index, constant) in
            constants.root().items().unwrap_or_default().into_iter().enumerate()
        {
            let value =
                reader.value(constant, &format!("constants.c{index}"), InputKind::Buffer, 0)?;
            reader.script.constants.push(value);
        }
        Ok(())
    }
}

impl Class {
    /// The first member of an enum for whose name and value `is_wanted` holds, as a named tuple.
    pub(super) fn member(&self, is_wanted: impl Fn(&str, &str) -> bool) -> Option<Value> {
        self.constants.iter().filter(|_| self.base == "Enum").find_map(|(name, value)| {
            let value = match value {
                Expression::Number(number) => Value::Number(*number),
                Expression::String(text) => Value::String(text.clone()),
                _ => return None,
            };
            let is_wanted = is_wanted(name, &value.key().ok()?);
            let fields = [("name", Value::String(name.clone())), ("value", value)];
            is_wanted.then(|| Value::Dict(fields.map(|(key, x)| (key.to_owned(), x)).into()))
        })
    }
}

struct Reader<'a> {
    script: &'a mut Script,
    storages: Storages<'a>,
    weights: &'a mut WeightTable,
    /// The cell that each object of the pickle became.
    seen: HashMap<usize, usize>,
    /// Where the pickle has its storages.
    folder: &'static str,
}

impl Reader<'_> {
    /// `kind` is that of a tensor at this path.
    fn value(
        &mut self,
        object: Pickled,
        path: &str,
        kind: InputKind,
        depth: usize,
    ) -> Result<Value> {
        if let Some(&index) = self.seen.get(&object.id()) {
            return Ok(Value::Reference(index));
        }
        if depth > MAX_DEPTH {
            return Err(Error::limit(format!("modules nest more than {MAX_DEPTH} deep")));
        }
        if let Some(stored) =
            StoredTensor::from_pickle(object, self.folder).map_err(|e| e.context(path))?
        {
            let held = match self.folder {
                "data" => self.weights.add(path, kind, stored, &mut self.storages)?,
                _ => self.weights.add_closed_over(path, stored, &mut self.storages)?,
            };
            if kind == InputKind::Parameter && StoredTensor::is_frozen(object) {
                self.weights.freeze(&held);
            }
            self.script.tensors.push(held);
            return Ok(Value::Stored(self.script.tensors.len() - 1));
        }
        let unreadable =
            || Value::Undecided(format!("the attribute `{path}` is of a type that cannot be read"));
        let (callee, argument) = object.call().unzip();
        let class = callee.and_then(|name| self.script.class(name).ok()).map(|(class, _)| class);
        Ok(match (object.object(), class) {
            (Object::None, _) => Value::None,
            (Object::Number(number), _) => Value::Number(*number),
            (Object::String(text), _) => Value::String(text.clone()),
            // All tensors are taken to be on one device.
            _ if callee == Some("torch.device") => Value::String("cpu".to_owned()),
            (_, Some(class)) if class.base == "Enum" => {
                let value = argument.map(|value| match value.object() {
                    Object::Number(number) => number.to_string(),
                    _ => value.string().unwrap_or_default().to_owned(),
                });
                class.member(|_, own| Some(own) == value.as_deref()).unwrap_or_else(unreadable)
            }
            (Object::Sequence(_) | Object::Dict(_), _) | (_, Some(_)) => {
                let index = self.script.heap.len();
                self.seen.insert(object.id(), index);
                self.script.heap.add(Cell::List(Vec::new()));
                *self.script.heap.write(index)? = self.cell(object, path, depth + 1)?;
                Value::Reference(index)
            }
            _ => unreadable(),
        })
    }

    fn cell(&mut self, object: Pickled, path: &str, depth: usize) -> Result<Cell> {
        let within =
            |key: &str| if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
        let mut child = |key: &str, item| self.value(item, &within(key), InputKind::Buffer, depth);
        if let Some(items) = object.items() {
            let items =
                items.into_iter().enumerate().map(|(at, item)| child(&at.to_string(), item));
            return items.collect::<Result<_>>().map(Cell::List);
        }
        if let Some(entries) = object.entries() {
            let entries = entries.into_iter().map(|(key, item)| {
                let key = child("key", key)?;
                Ok((key.clone(), child(&key.key().unwrap_or_default(), item)?))
            });
            return entries.collect::<Result<_>>().map(Cell::Dict);
        }
        let name = object.call().unzip().0.unwrap_or_default();
        let (class, _) = self.script.class(name)?;
        if class.methods.contains_key("__setstate__") {
            return Err(unsupported!(
                "the class {name} restores its own state with __setstate__, which is not run; \
                 {HOW_TO_EXPORT}"
            ));
        }
        let is_module = class.base == "Module";
        let parameters =
            Vec::from_iter(class.names_in("__parameters__").into_iter().map(String::from));
        let mut members = BTreeMap::new();
        for (key, value) in object.state().and_then(Pickled::entries).unwrap_or_default() {
            let Some(key) = key.string() else { continue };
            let is_parameter = parameters.iter().any(|parameter| parameter == key);
            let kind = if is_parameter { InputKind::Parameter } else { InputKind::Buffer };
            members.insert(key.to_owned(), self.value(value, &within(key), kind, depth)?);
        }
        Ok(Cell::Object {
            class: name.to_owned(),
            path: is_module.then(|| path.to_owned()),
            members,
        })
    }
}
