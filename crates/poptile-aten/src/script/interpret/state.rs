//! What `forward` leaves in the module's attributes for its next call.
//!
//! A tensor that is replaced by another of its type is a weight that the call updates. Any other
//! change is accepted only if the next call would do the same all the same, as with a cache.

use std::collections::{BTreeSet, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use poptile_graph::text::join;
use poptile_graph::{Location, Result, ValueId, unsupported};
use poptile_ir::{Graph, Op};

use super::{Inputs, Interpreter};
use crate::canonicalize;
use crate::record::Value;
use crate::script::TOP;
use crate::script::heap::Cell;
use crate::weights::Held;

#[derive(Default)]
struct Changes {
    /// The name of each weight that is replaced, its tensor, and the new one.
    updates: Vec<(String, ValueId, ValueId)>,
    /// The names of what else has changed.
    others: BTreeSet<String>,
}

impl Interpreter<'_, '_> {
    /// Ends the trial that a call is, and gives what the call returns.
    pub(super) fn keep_state(&mut self, mut returned: Value, inputs: &Inputs) -> Result<Value> {
        let mut changes = Changes::default();
        for (index, after) in self.heap.end_trial() {
            match (self.script.heap.get(index), after) {
                (Some(Cell::Object { members: old, .. }), Cell::Object { members, .. }) => {
                    for (name, new) in members {
                        let old = old.get(&name).unwrap_or(&Value::Uninitialized);
                        self.compare(old, &new, &format!("`{name}`"), &mut changes)?;
                    }
                }
                (Some(Cell::List(old)), Cell::List(new)) => {
                    self.compare(
                        &Value::List(old.clone()),
                        &Value::List(new),
                        "a list",
                        &mut changes,
                    )?;
                }
                _ => drop(changes.others.insert("a list or a dictionary".to_owned())),
            }
        }
        let Changes { mut updates, mut others } = changes;
        // Sharing would show in the next call, if that writes to one of them.
        let is_shared = !self.are_apart(&updates) && self.recorder.writes_to_a_weight();
        // So would other strides, if it asks for them.
        let is_plain = |x| {
            self.recorder
                .layout(x)
                .is_some_and(|it| it.is_contiguous() && it.is_ordered() && it.offset == 0)
        };
        let is_restrided = self.has_read_strides
            && !updates.iter().all(|&(_, old, new)| is_plain(old) && is_plain(new));
        if is_shared || is_restrided {
            others.extend(updates.drain(..).map(|(name, ..)| name));
        }
        if !others.is_empty() && !self.second_call_is_alike(inputs)? {
            return Err(unsupported!(
                "`forward` changes {} in the module, so its next call would do something else; keep \
                 such state in a buffer of one shape",
                join(others, ", ")
            ));
        }
        // The old tensors are left as they were, so all that may view them is copied first.
        let nowhere = &Location::default();
        let mut values =
            Value::List(updates.iter().map(|&(_, _, new)| Value::Tensor(new)).collect());
        if !updates.is_empty() {
            self.map_tensors("aten.clone", &mut returned, nowhere)?;
            self.map_tensors("aten.clone", &mut values, nowhere)?;
        }
        for ((_, old, _), new) in updates.iter().zip(values.unpack(updates.len())?) {
            self.recorder.forget_strides(*old);
            self.recorder.apply("aten.copy_", [Value::Tensor(*old), new], nowhere)?;
        }
        Ok(returned)
    }

    /// Notes how what is called `name` has changed.
    fn compare(
        &mut self,
        old: &Value,
        new: &Value,
        name: &str,
        changes: &mut Changes,
    ) -> Result<()> {
        if self.is_same(old, new) || matches!(old, Value::Undecided(_)) {
            return Ok(());
        }
        // A tuple is immutable, so nothing else can change through the new one.
        if let (Some(old), Value::List(new)) = (self.items(old)?, new)
            && old.len() == new.len()
        {
            let mut pairs = old.iter().zip(new);
            return pairs.try_for_each(|(old, new)| {
                self.deeper(|this| this.compare(old, new, name, changes))
            });
        }
        match (self.own_weight(old)?, new) {
            (Some(old), &Value::Tensor(new)) if self.recorder.identity(new) == old => {}
            (Some(old), &Value::Tensor(new)) if self.recorder.ty(old) == self.recorder.ty(new) => {
                changes.updates.push((name.to_owned(), old, new));
            }
            _ => drop(changes.others.insert(name.to_owned())),
        }
        Ok(())
    }

    /// The weight that `value` is, if no other attribute has it.
    fn own_weight(&mut self, value: &Value) -> Result<Option<ValueId>> {
        let tensors = &self.script.tensors;
        let Value::Stored(index) = value else { return Ok(None) };
        let Held::Weight(name) = &tensors[*index] else { return Ok(None) };
        if tensors.iter().filter(|held| matches!(held, Held::Weight(own) if own == name)).count()
            > 1
        {
            return Ok(None);
        }
        self.load(value.clone())?.tensor().map(Some)
    }

    /// Whether the new tensors share memory neither with each other nor with a weight that stays.
    fn are_apart(&self, updates: &[(String, ValueId, ValueId)]) -> bool {
        let mut seen = HashSet::new();
        let mut owners = updates.iter().flat_map(|&(_, _, new)| self.recorder.owners(new, 0));
        let stays = |owner| self.recorder.is_weight(owner) && updates.iter().all(|x| x.1 != owner);
        owners.all(|owner| seen.insert(owner) && !stays(owner))
    }

    /// Whether the results and the state after a call are the same function of its inputs when
    /// another call came before it. By induction, that then holds for all later calls.
    fn second_call_is_alike(&self, inputs: &Inputs) -> Result<bool> {
        let first = self.fingerprint(inputs, &["last"])?;
        Ok(first.is_some()
            && first == self.fingerprint(inputs, &["earlier", "last"]).ok().flatten())
    }

    /// A hash of what the last of these calls gives and leaves. There is none if it draws.
    fn fingerprint(&self, inputs: &Inputs, calls: &[&str]) -> Result<Option<u64>> {
        let (mut recorder, mut hasher) = (self.recorder.blank(), DefaultHasher::new());
        let mut this = Interpreter::new(self.script, &mut recorder);
        let mut outputs = vec![Value::None];
        for call in calls {
            let inputs = inputs.iter().map(|&(name, ref like)| {
                let ty = self.recorder.ty(like.tensor()?).clone();
                Ok((name, this.recorder.input(&format!("{call} {name}"), ty)?))
            });
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            outputs[0] = this.forward(&inputs)?;
        }
        this.describe(&Value::Reference(TOP), &mut hasher, &mut outputs)?;
        let graph = canonicalize(&recorder.finish(Ok(Value::List(outputs)))?)?;
        Ok(hash_graph(&graph, &mut hasher).map(|()| hasher.finish()))
    }

    /// Hashes all that `value` holds but its tensors, which become outputs.
    fn describe(
        &mut self,
        value: &Value,
        hasher: &mut DefaultHasher,
        outputs: &mut Vec<Value>,
    ) -> Result<()> {
        let items = match value {
            Value::Tensor(_) | Value::Computed(_) => {
                outputs.push(value.clone());
                Vec::new()
            }
            Value::Reference(index) => match self.heap.read(*index)?.clone() {
                Cell::Dict(entries) => entries.into_iter().flat_map(<[_; 2]>::from).collect(),
                mut other => other.values_mut().map(|item| item.clone()).collect(),
            },
            Value::List(_) | Value::Dict(_) => self.items(value)?.unwrap_or_default(),
            other => {
                format!("{other:?}").hash(hasher);
                Vec::new()
            }
        };
        (items.len(), outputs.len()).hash(hasher);
        items.iter().try_for_each(|item| self.deeper(|this| this.describe(item, hasher, outputs)))
    }
}

/// Hashes how the outputs and updates follow from the inputs, whatever the order of the nodes.
fn hash_graph(graph: &Graph, hasher: &mut DefaultHasher) -> Option<()> {
    let mut hashes = vec![0; graph.value_count()];
    for input in graph.inputs() {
        let mut own = DefaultHasher::new();
        input.name.hash(&mut own);
        hashes[input.value.index()] = own.finish();
    }
    for node in graph.nodes() {
        let mut own = DefaultHasher::new();
        node.op.hash(&mut own);
        node.operands.iter().for_each(|operand| hashes[operand.index()].hash(&mut own));
        node.regions.iter().try_for_each(|region| hash_graph(region, &mut own))?;
        let own = own.finish();
        match node.op {
            Op::RandomKey => return None,
            Op::VarUpdate => own.hash(hasher),
            _ => {}
        }
        for (position, result) in (0..).zip(&node.results[..]) {
            hashes[result.index()] = own.wrapping_add(position);
        }
    }
    graph.outputs().iter().for_each(|output| hashes[output.value.index()].hash(hasher));
    Some(())
}
