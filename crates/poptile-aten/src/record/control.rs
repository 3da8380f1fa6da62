//! Branches and loops on the tiles, made of blocks that mean what they do in eager PyTorch.
//!
//! A region is pure, and its results lie in new memory. So a block's writes to tensors from outside
//! become further results, which are copied back. And a result that may be a tensor from outside is
//! marked with `poptile.may_alias`, so that no write which would show the difference is accepted.

use poptile_graph::{Location, Result, TensorType, ValueId, invalid, unsupported};

use super::blocks::Block;
use super::{Recorder, Value};
use crate::AtenGraph;

/// A tensor or a number whose value depends on the way that the program takes.
pub(crate) struct Join {
    /// It stands for the value within a loop's body, and after the loop or the branch.
    pub joined: Value,
    /// The value after each side of a branch; or that before a loop, and that after its body.
    pub sources: [Value; 2],
    placeholder: ValueId,
}

impl Recorder<'_> {
    /// The join of two tensors or two numbers, if they have one type.
    pub fn join(&mut self, sources: [&Value; 2]) -> Result<Option<Join>> {
        let Some((ty, is_number)) = self.common_type(sources) else { return Ok(None) };
        let placeholder = self.placeholder(&ty)?;
        let joined = if is_number { Value::Computed } else { Value::Tensor }(placeholder);
        Ok(Some(Join { joined, sources: sources.map(Value::clone), placeholder }))
    }

    /// The type of both values, and whether they are numbers.
    pub fn common_type(&self, values: [&Value; 2]) -> Option<(TensorType, bool)> {
        let type_of = |value: &Value| match value {
            Value::Tensor(tensor) if self.is_counted(*tensor) => None,
            Value::Tensor(tensor) => Some((self.ty(*tensor).clone(), false)),
            number => Some((TensorType::new(self.number_dtype(number)?, []), true)),
        };
        match values {
            [Value::Uninitialized, only] | [only, Value::Uninitialized] => type_of(only),
            [a, b] => type_of(a).filter(|ty| Some(ty) == type_of(b).as_ref()),
        }
    }

    /// Runs the first block if `condition` is true, and else the second.
    pub fn branch(
        &mut self,
        condition: ValueId,
        blocks: [Block; 2],
        joins: &[Join],
        at: &Location,
    ) -> Result<()> {
        let outputs = [self.sources(joins, 0, at)?, self.sources(joins, 1, at)?];
        let mut written = [self.written_by(&blocks[0])?, self.written_by(&blocks[1])?].concat();
        written.sort();
        written.dedup();
        let (mut arguments, mut regions) = (vec![Value::Tensor(condition)], Vec::new());
        for (block, outputs) in blocks.iter().zip(&outputs) {
            let side = self.outline(&block.nodes, &[], &written, outputs)?;
            self.ensure_apart(&written, &side.captured[written.len()..], at)?;
            arguments.push(tensors(&side.captured));
            regions.push(side.graph);
        }
        let results = self.add_with_regions("poptile.cond", arguments, regions, at)?;
        let sides = [(&blocks[0], &outputs[0][..]), (&blocks[1], &outputs[1][..])];
        self.conclude(joins, &results, &written, &sides, &[], at)
    }

    /// Runs `body` while a condition holds. `conditions` has it before the loop, and after a round.
    pub fn while_loop(
        &mut self,
        conditions: [&Value; 2],
        body: Block,
        joins: &[Join],
        at: &Location,
    ) -> Result<()> {
        let [first, next] = [self.flag(conditions[0], at)?, self.flag(conditions[1], at)?];
        let (initial, outputs) = (self.sources(joins, 0, at)?, self.sources(joins, 1, at)?);
        let parameters: Vec<_> = joins.iter().map(|join| join.placeholder).collect();
        let written = self.written_by(&body)?;
        if written.iter().any(|tensor| parameters.contains(tensor)) {
            let error = unsupported!(
                "a loop writes in place to the tensor in a variable, and then gives the variable \
                 another; use the op without `_`, or clone the tensor first"
            );
            return Err(error.at(at));
        }
        let region =
            self.outline(&body.nodes, &parameters, &written, &[&[next], &outputs[..]].concat())?;
        let others = [&initial, &outputs, &region.captured[written.len()..]].concat();
        self.ensure_apart(&written, &others, at)?;
        let arguments =
            vec![Value::Tensor(first), tensors(&[initial.clone(), region.captured].concat())];
        let results =
            self.add_with_regions("poptile.while_loop", arguments, vec![region.graph], at)?;
        self.conclude(joins, &results, &written, &[(&body, &outputs)], &initial, at)
    }

    /// Runs `body` once for each item of the `sequences`, which it knows as `items`. It gives what
    /// the body has `stacked`. The body may not write to any tensor from outside.
    pub fn scan(
        &mut self,
        body: Block,
        joins: &[Join],
        [sequences, items, stacked]: [&[ValueId]; 3],
        at: &Location,
    ) -> Result<Vec<ValueId>> {
        let (initial, next) = (self.sources(joins, 0, at)?, self.sources(joins, 1, at)?);
        self.ensure_fixed(&[sequences, stacked].concat(), "a sequence of a scan")?;
        let parameters = joins.iter().map(|join| join.placeholder).chain(items.iter().copied());
        let parameters: Vec<_> = parameters.collect();
        let region = self.outline(&body.nodes, &parameters, &[], &[&next, stacked].concat())?;
        let arguments = [&initial, sequences, &region.captured].map(tensors).into();
        let mut results =
            self.add_with_regions("poptile.scan", arguments, vec![region.graph], at)?;
        let stacked = results.split_off(joins.len());
        self.conclude(joins, &results, &[], &[], &[], at).map(|()| stacked)
    }

    /// A number, or a tensor of one element, as the condition of a loop.
    fn flag(&mut self, condition: &Value, at: &Location) -> Result<ValueId> {
        match condition {
            Value::Tensor(tensor) => {
                self.ensure_fixed(&[*tensor], "a condition").map(|()| self.current(*tensor))
            }
            number => self.number_as(number, poptile_graph::DType::Bool, at),
        }
    }

    /// One source of each join, as a tensor.
    fn sources(&mut self, joins: &[Join], side: usize, at: &Location) -> Result<Vec<ValueId>> {
        let source = |join: &Join| {
            let ty = self.graph.ty(join.placeholder).clone();
            match &join.sources[side] {
                Value::Tensor(tensor) => Ok(self.current(*tensor)),
                Value::Uninitialized => self.zeros(&ty),
                number => self.number_as(number, ty.dtype, at),
            }
        };
        joins.iter().map(source).collect()
    }

    /// A region's copy of a tensor that it writes to shares memory with nothing else.
    fn ensure_apart(&self, written: &[ValueId], others: &[ValueId], at: &Location) -> Result<()> {
        for (position, &tensor) in written.iter().enumerate() {
            let owners = self.owners(tensor, 0);
            let mut rest = written[..position].iter().chain(others);
            if rest.any(|&other| !self.owners(other, 0).is_disjoint(&owners)) {
                let error = unsupported!(
                    "a loop's body or a branch writes in place to a tensor, and also has another \
                     that may share its memory; clone one of them first"
                );
                return Err(error.at(at));
            }
        }
        Ok(())
    }

    fn add_with_regions(
        &mut self,
        name: &str,
        arguments: Vec<Value>,
        regions: Vec<AtenGraph>,
        at: &Location,
    ) -> Result<Vec<ValueId>> {
        let arguments: Vec<_> = arguments.into_iter().map(|value| (None, value)).collect();
        match self.add_op(name, &arguments, regions, at)? {
            Value::List(results) => results.iter().map(Value::tensor).collect(),
            _ => Err(invalid!("{name} gives no list")),
        }
    }

    /// Makes the writes, and lets each join stand for its result. `sides` are the blocks with their
    /// outputs, and `initial` the values before a loop.
    fn conclude(
        &mut self,
        joins: &[Join],
        results: &[ValueId],
        written: &[ValueId],
        sides: &[(&Block, &[ValueId])],
        initial: &[ValueId],
        at: &Location,
    ) -> Result<()> {
        for (&tensor, &value) in written.iter().zip(&results[joins.len()..]) {
            self.emit("aten.copy_", &[tensor, value], Vec::new(), at)?;
        }
        // What each tensor of a side is known as outside it.
        let mut names = vec![std::collections::HashMap::new(); sides.len()];
        for names in &mut names {
            names.extend(joins.iter().map(|join| join.placeholder).zip(initial.iter().copied()));
        }
        for (position, (join, &result)) in joins.iter().zip(results).enumerate() {
            let mut aliases: Vec<_> = initial.get(position).copied().into_iter().collect();
            for ((block, outputs), names) in sides.iter().zip(&mut names) {
                for owner in self.owners(outputs[position], block.start) {
                    let is_outer = self.graph.producer_index(owner) < Some(block.start);
                    aliases.extend(names.get(&owner).copied().or(is_outer.then_some(owner)));
                    if !is_outer {
                        names.entry(owner).or_insert(result);
                    }
                }
            }
            let mut value = Value::Tensor(result);
            if matches!(join.joined, Value::Tensor(_)) && !aliases.is_empty() {
                value = self.apply("poptile.may_alias", [value, tensors(&aliases)], at)?;
            }
            self.replaced.insert(join.placeholder, value.tensor()?);
        }
        Ok(())
    }
}

fn tensors(tensors: &[ValueId]) -> Value {
    Value::List(tensors.iter().copied().map(Value::Tensor).collect())
}
