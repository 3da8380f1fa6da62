//! What a variable holds where two ways through the code meet: after a branch on the tiles, and at
//! the top of a loop there.

use std::collections::{BTreeSet, HashMap};

use poptile_graph::{Location, Result};

use super::Interpreter;
use crate::record::{Join, Value};
use crate::script::heap::{Cell, Changes};

const ONE_TYPE: &str = "give it the same shape and dtype, whichever way is taken";

/// The tensors and numbers that differ between the two ways.
pub(super) struct Merge {
    pub joins: Vec<Join>,
    /// For a loop: whether the last round has changed something that was not yet carried.
    pub has_grown: bool,
    is_loop: bool,
    /// How many cells other variables may refer to.
    shared: usize,
    /// The cells that one way has changed.
    changed: BTreeSet<usize>,
    /// What each pair of cells has become.
    merged: HashMap<[Option<usize>; 2], Value>,
    at: Location,
}

impl Merge {
    /// `cells` is the size of the heap before the branch.
    pub fn of_branch(cells: usize, at: &Location) -> Merge {
        let (joins, changed, merged) = Default::default();
        Merge {
            joins,
            has_grown: false,
            is_loop: false,
            shared: cells,
            changed,
            merged,
            at: at.clone(),
        }
    }

    pub fn of_loop(at: &Location) -> Merge {
        Merge { is_loop: true, ..Merge::of_branch(usize::MAX, at) }
    }

    /// Starts on the two sides of a branch, or on one more trial of a loop's body.
    pub fn begin(&mut self, changes: [&Changes; 2]) {
        self.changed = changes.iter().flat_map(|changes| changes.keys()).copied().collect();
        self.merged.clear();
        self.has_grown = false;
        self.joins.iter_mut().for_each(|join| join.sources[1] = join.joined.clone());
    }

    /// The reason for a value that has no one type.
    fn undecided(&mut self, what: &str, advice: &str) -> String {
        self.has_grown = true;
        let kind = if self.is_loop { "loop" } else { "branch" };
        let line = self.at.source().map(|line| format!(" at {line}")).unwrap_or_default();
        format!("a {kind} on a tensor's value{line} decides {what}; {advice}")
    }
}

impl Interpreter<'_, '_> {
    /// For a loop, the two are the value before a round and that after it.
    pub(super) fn merge(&mut self, values: [&Value; 2], merge: &mut Merge) -> Result<Value> {
        self.deeper(|this| this.merge_within_limits(values, merge))
    }

    fn merge_within_limits(&mut self, [a, b]: [&Value; 2], merge: &mut Merge) -> Result<Value> {
        use Value::{
            Computed, Dict, List, Reference, Stored, Tensor, Undecided, Uninitialized, Unknown,
        };
        // What will not be read may be taken to have the other's form.
        let (form, other) = if let Uninitialized = a { (b, a) } else { (a, b) };
        let is_open = matches!(other, Uninitialized);
        merge.has_grown |= matches!(a, Uninitialized) && !matches!(b, Uninitialized);
        Ok(match (form, other) {
            (Tensor(x), _) if self.is_same(a, b) => Tensor(self.recorder.identity(*x)),
            _ if self.is_same(a, b) => a.clone(),
            (Undecided(_) | Unknown, _) => form.clone(),
            (_, Undecided(_) | Unknown) => {
                merge.has_grown = true;
                other.clone()
            }
            (Stored(_), _) | (_, Stored(_)) => {
                let [first, second] = [self.load(a.clone())?, self.load(b.clone())?];
                self.merge([&first, &second], merge)?
            }
            (Reference(_), Reference(_) | Uninitialized) => self.merge_references([a, b], merge)?,
            (List(_) | Dict(_), _) => match (self.merge_items([a, b], merge)?, form) {
                (Some(items), Dict(fields)) => {
                    Dict(fields.iter().map(|x| x.0.clone()).zip(items).collect())
                }
                (Some(items), _) => List(items),
                (None, _) => Undecided(merge.undecided("the type of a value", ONE_TYPE)),
            },
            (Tensor(_) | Computed(_), _) => self.join([a, b], merge)?,
            _ if is_open => form.clone(),
            _ => self.join([a, b], merge)?,
        })
    }

    fn join(&mut self, [a, b]: [&Value; 2], merge: &mut Merge) -> Result<Value> {
        if self.recorder.common_type([a, b]).is_some() && merge.is_loop {
            self.spend(merge.joins.len())?;
            if let Some(join) = merge.joins.iter_mut().find(|join| self.is_same(&join.joined, a)) {
                join.sources[1] = b.clone();
                return Ok(a.clone());
            }
        }
        let Some(join) = self.recorder.join([a, b])? else {
            return Ok(Value::Undecided(match (a, b) {
                (Value::Tensor(a), Value::Tensor(b))
                    if self.recorder.is_counted(*a) || self.recorder.is_counted(*b) =>
                {
                    merge.undecided("a tensor whose shape depends on data", ONE_TYPE)
                }
                (Value::Tensor(a), Value::Tensor(b)) => {
                    let [a, b] = [a, b].map(|tensor| self.recorder.ty(*tensor));
                    merge.undecided(&format!("whether a tensor is {a} or {b}"), ONE_TYPE)
                }
                (Value::None, _) | (_, Value::None) => merge.undecided(
                    "whether a value is None",
                    "use a tensor of zeros and a flag instead",
                ),
                _ => merge.undecided(
                    "a value that is no tensor or number of one type",
                    "use a number instead",
                ),
            }));
        };
        merge.has_grown = true;
        merge.joins.push(join);
        Ok(merge.joins[merge.joins.len() - 1].joined.clone())
    }

    /// The merged items of two sequences, if they are as long as each other.
    fn merge_items(
        &mut self,
        values: [&Value; 2],
        merge: &mut Merge,
    ) -> Result<Option<Vec<Value>>> {
        let (first, second) = (self.items(values[0])?, self.items(values[1])?);
        let length = first.as_ref().or(second.as_ref()).map_or(0, Vec::len);
        let open = |at: usize| {
            matches!(values[at], Value::Uninitialized).then(|| vec![Value::Uninitialized; length])
        };
        let pair = first.or_else(|| open(0)).zip(second.or_else(|| open(1)));
        let Some((first, second)) = pair.filter(|(a, b)| a.len() == b.len()) else {
            return Ok(None);
        };
        first
            .iter()
            .zip(&second)
            .map(|(a, b)| self.merge([a, b], merge))
            .collect::<Result<_>>()
            .map(Some)
    }

    /// Two lists or objects become a third. If other variables may refer to either, none of the three
    /// may change any more, since the code would not know which of them it changes.
    fn merge_references(&mut self, values: [&Value; 2], merge: &mut Merge) -> Result<Value> {
        let indices =
            values.map(|value| if let Value::Reference(at) = value { Some(*at) } else { None });
        if let Some(merged) = merge.merged.get(&indices).filter(|_| !merge.is_loop) {
            return Ok(merged.clone());
        }
        if indices.iter().flatten().any(|index| merge.changed.contains(index)) {
            return Ok(Value::Undecided(merge.undecided(
                "which list or object a variable has, and changes one of them",
                "make a new one instead",
            )));
        }
        let cells = indices.map(|index| self.heap.get(index?).cloned());
        let cell = self.merge_cells(cells.each_ref().map(Option::as_ref), merge)?;
        let (index, merged) = (self.heap.len(), self.add(cell)?);
        // A cell in two pairs would be copied twice.
        let is_paired = |at: &usize| merge.merged.keys().any(|pair| pair.contains(&Some(*at)));
        if indices.iter().flatten().any(|at| *at < merge.shared || is_paired(at)) {
            let copies = merge
                .merged
                .values()
                .filter_map(|x| if let Value::Reference(at) = x { Some(*at) } else { None });
            indices
                .into_iter()
                .flatten()
                .chain(copies)
                .chain([index])
                .for_each(|at| self.heap.freeze(at));
        }
        self.spend(merge.merged.len())?;
        merge.merged.insert(indices, merged.clone());
        Ok(merged)
    }

    /// Gives each cell that one way has changed what both make of it.
    pub(super) fn merge_changes(
        &mut self,
        changes: [&Changes; 2],
        merge: &mut Merge,
    ) -> Result<()> {
        let mut merged = Changes::new();
        for index in merge.changed.clone() {
            let cells =
                changes.map(|changes| changes.get(&index).or(self.heap.get(index)).cloned());
            merged.insert(index, self.merge_cells(cells.each_ref().map(Option::as_ref), merge)?);
        }
        self.heap.apply(merged)
    }

    /// A cell that is missing will not be read.
    fn merge_cells(&mut self, cells: [Option<&Cell>; 2], merge: &mut Merge) -> Result<Cell> {
        let mut form = cells[0].or(cells[1]).cloned().unwrap_or(Cell::List(Vec::new()));
        let is_alike = match cells {
            [Some(Cell::Undecided(_)), _] => return Ok(form),
            [Some(Cell::List(a)), Some(Cell::List(b))] => a.len() == b.len(),
            [Some(Cell::Dict(a)), Some(Cell::Dict(b))] => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| self.is_same(&a.0, &b.0))
            }
            [
                Some(Cell::Object { class, members, .. }),
                Some(Cell::Object { class: other, members: others, .. }),
            ] => class == other && members.keys().eq(others.keys()),
            [first, second] => first.is_none() || second.is_none(),
        };
        if !is_alike {
            return Ok(Cell::Undecided(merge.undecided(
                "the length of a list, or the keys of a dictionary",
                "keep it in a tensor of one shape, and write to that",
            )));
        }
        let [first, second] = cells.map(|cell| match cell {
            Some(cell) => {
                Value::List(cell.clone().values_mut().map(|value| value.clone()).collect())
            }
            None => Value::Uninitialized,
        });
        let items = self.merge_items([&first, &second], merge)?.unwrap_or_default();
        form.values_mut().zip(items).for_each(|(place, item)| *place = item);
        Ok(form)
    }
}
