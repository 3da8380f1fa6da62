//! The lists, dictionaries and objects of TorchScript, which several variables may share.

use std::collections::{BTreeMap, HashSet};

use poptile_graph::{Result, invalid, unsupported};

use crate::record::Value;

/// What a [`Value::Reference`] refers to.
#[derive(Clone)]
pub(super) enum Cell {
    List(Vec<Value>),
    Dict(Vec<(Value, Value)>),
    Object {
        class: String,
        /// For a module, its first path from the top module.
        path: Option<String>,
        members: BTreeMap<String, Value>,
    },
    /// As [`Value::Undecided`].
    Undecided(String),
}

impl Cell {
    /// How many items, entries or attributes it has.
    pub fn size(&self) -> usize {
        match self {
            Cell::List(items) => items.len(),
            Cell::Dict(entries) => entries.len(),
            Cell::Object { members, .. } => members.len(),
            Cell::Undecided(_) => 0,
        }
    }

    /// Those values, without their keys.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let values: Vec<_> = match self {
            Cell::List(items) => items.iter_mut().collect(),
            Cell::Dict(entries) => entries.iter_mut().map(|(_, item)| item).collect(),
            Cell::Object { members, .. } => members.values_mut().collect(),
            Cell::Undecided(_) => Vec::new(),
        };
        values.into_iter()
    }
}

/// The cells that were changed in place, by position.
pub(super) type Changes = BTreeMap<usize, Cell>;

#[derive(Clone, Default)]
pub(super) struct Heap {
    cells: Vec<Cell>,
    /// Those that may be the same as another when the model runs, so that none may change.
    frozen: HashSet<usize>,
    /// For each trial, how many cells there were before it, and what those that it changed held.
    trials: Vec<(usize, Changes)>,
}

impl Heap {
    pub fn len(&self) -> usize {
        self.cells.len()
    }

    pub fn add(&mut self, cell: Cell) -> Value {
        self.cells.push(cell);
        Value::Reference(self.cells.len() - 1)
    }

    pub fn get(&self, index: usize) -> Option<&Cell> {
        self.cells.get(index)
    }

    pub fn read(&self, index: usize) -> Result<&Cell> {
        match self.cells.get(index).ok_or_else(|| invalid!("an object is missing"))? {
            Cell::Undecided(why) => Err(unsupported!("{why}")),
            cell => Ok(cell),
        }
    }

    pub fn write(&mut self, index: usize) -> Result<&mut Cell> {
        self.read(index)?;
        if self.frozen.contains(&index) {
            return Err(unsupported!(
                "changes a list or an object that a branch or a loop on a tensor has chosen; make \
                 a new one instead"
            ));
        }
        if let Some((_, before)) = self.trials.last_mut().filter(|(count, _)| index < *count) {
            before.entry(index).or_insert_with(|| self.cells[index].clone());
        }
        Ok(&mut self.cells[index])
    }

    pub fn freeze(&mut self, index: usize) {
        self.frozen.insert(index);
    }

    /// From now on, changes to the present cells can be taken back.
    pub fn begin_trial(&mut self) {
        self.trials.push((self.cells.len(), Changes::new()));
    }

    /// Takes back the changes of the last trial, and gives them. The cells that it added stay.
    pub fn end_trial(&mut self) -> Changes {
        let (_, mut changes) = self.trials.pop().expect("a trial has begun");
        changes.iter_mut().for_each(|(&index, cell)| std::mem::swap(cell, &mut self.cells[index]));
        changes
    }

    pub fn apply(&mut self, changes: Changes) -> Result<()> {
        changes.into_iter().try_for_each(|(index, cell)| self.write(index).map(|old| *old = cell))
    }
}
