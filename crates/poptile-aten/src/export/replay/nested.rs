//! Higher-order ops: the nodes that hold graphs.
//!
//! A block that sets a mode is inlined, and so is a branch on sizes. Other branches, and loops, run
//! on the tiles.

use std::collections::HashMap;

use poptile_graph::{Location, Result, TensorType, ValueId, ensure, invalid, unsupported};

use super::{Modes, Replay};
use crate::export::schema::{Argument, Graph, Node};
use crate::record::numbers::is_true;
use crate::record::{Join, Recorder, Value};
use crate::unknown_gradient::Cause;

impl Replay<'_> {
    /// The results of `torch.ops.higher_order.KIND`, as a list. With `is_doubtful`, the node may be
    /// a part of an `autograd.Function`.
    pub(super) fn nested(
        &self,
        kind: &str,
        node: &Node,
        is_doubtful: bool,
        recorder: &mut Recorder,
        at: &Location,
    ) -> Result<Value> {
        let (mut graphs, mut values) = (Vec::new(), Vec::new());
        // Those with names are hints for PyTorch's own compiler.
        for input in node.inputs.iter().filter(|input| input.name.is_empty()) {
            match &input.arg {
                Argument::Graph { graph } => graphs.push(&**graph),
                other => values.push(self.value(other)?),
            }
        }
        if values.iter().any(Value::is_unknown) {
            return Ok(Value::Unknown);
        }
        let mut this = Nested { modes: self.modes, recorder, at };
        let results = match (kind, &graphs[..], &values[..]) {
            ("wrap_with_set_grad_enabled", [body], [Value::Number(enabled), operands @ ..]) => {
                if !is_true(*enabled) && is_doubtful {
                    this.modes.cause = Some(Cause::Function);
                }
                match is_true(*enabled) || this.modes.cause.is_some() {
                    true => this.inline(body, &[operands]),
                    false => this.without_gradients(body, operands, &node.location()),
                }
            }
            (
                "wrap_with_autocast",
                [body],
                [Value::String(device), _, Value::Number(enabled), _, operands @ ..],
            ) => {
                this.modes.autocast[usize::from(device != "cpu")] = is_true(*enabled);
                this.inline(body, &[operands])
            }
            ("invoke_subgraph", [body], [Value::String(_) | Value::None, operands @ ..])
            | ("wrap" | "tag_activation_checkpoint", [body], operands) => {
                this.inline(body, &[operands])
            }
            ("cond", &[then, otherwise], [condition, Value::List(operands)]) => {
                this.cond(condition, [then, otherwise], operands)
            }
            ("while_loop", &[test, body], [Value::List(carried), Value::List(fixed)]) => {
                this.while_loop(test, body, carried, fixed)
            }
            ("scan", [body], [Value::List(carried), Value::List(all), Value::List(fixed)]) => {
                this.scan(body, carried, all, fixed, false)
            }
            ("map_impl", [body], [Value::List(sequences), Value::List(fixed)]) => {
                this.scan(body, &[], sequences, fixed, false)
            }
            ("associative_scan", [body], [Value::List(sequences), Value::List(fixed)]) => {
                this.associative_scan(body, sequences, fixed)
            }
            _ => Err(unsupported!(
                "the op is not supported; of those that hold graphs, torch.cond, torch.while_loop, \
                 scan, associative_scan and map are"
            )),
        };
        let mut results = results?;
        let is_on_tiles = matches!(kind, "while_loop" | "scan" | "map_impl" | "associative_scan")
            || (kind == "cond" && !matches!(values[0], Value::Number(_)));
        if is_on_tiles && this.recorder.is_training {
            this.give_zero_gradients(&mut results, &values)?;
        }
        Ok(Value::List(results))
    }
}

struct Nested<'a, 'w> {
    modes: Modes,
    recorder: &'a mut Recorder<'w>,
    at: &'a Location,
}

impl Nested<'_, '_> {
    fn inline(&mut self, graph: &Graph, arguments: &[&[Value]]) -> Result<Vec<Value>> {
        Replay::inline(graph, arguments.concat(), self.modes, self.recorder)
    }

    /// The body reads its operands detached. `at` has no mark of a lost grad mode, since this block's
    /// is followed.
    fn without_gradients(
        &mut self,
        body: &Graph,
        operands: &[Value],
        at: &Location,
    ) -> Result<Vec<Value>> {
        let (mut operands, mut originals) = (operands.to_vec(), HashMap::new());
        for operand in &mut operands {
            if let Value::Tensor(original) = *operand {
                *operand = self.recorder.apply("aten.detach", [operand.clone()], at)?;
                originals.insert(operand.tensor()?, original);
            }
        }
        let mut results = self.inline(body, &[&operands])?;
        // An operand that the body has written to comes back as the result of the last write.
        for result in &mut results {
            if let Value::Tensor(tensor) = result {
                *tensor = *originals.get(&self.recorder.written(*tensor)).unwrap_or(tensor);
            }
        }
        Ok(results)
    }

    fn cond(
        &mut self,
        condition: &Value,
        sides: [&Graph; 2],
        operands: &[Value],
    ) -> Result<Vec<Value>> {
        let condition = match *condition {
            Value::Number(flag) => {
                return self.inline(sides[usize::from(!is_true(flag))], &[operands]);
            }
            Value::Computed(flag) => flag,
            _ => condition.tensor()?,
        };
        let [(then, first), (otherwise, second)] = sides.map(|side| {
            self.recorder.begin_block(false);
            (self.inline(side, &[operands]), self.recorder.end_block())
        });
        let (mut results, mut joins) = (then?, Vec::new());
        for (result, other) in results.iter_mut().zip(&otherwise?) {
            match (&*result, other) {
                (Value::None, Value::None) => {}
                (Value::Number(a), Value::Number(b)) if a == b => {}
                (_, Value::Unknown) | (Value::Unknown, _) => *result = Value::Unknown,
                _ => {
                    let join = self.join(result, other)?;
                    *result = join.joined.clone();
                    joins.push(join);
                }
            }
        }
        self.recorder.branch(condition, [first, second], &joins, self.at).map(|()| results)
    }

    fn while_loop(
        &mut self,
        test: &Graph,
        body: &Graph,
        initial: &[Value],
        fixed: &[Value],
    ) -> Result<Vec<Value>> {
        let holds = |this: &mut Self, values: &[Value]| {
            let flag = this.inline(test, &[values, fixed])?.pop();
            flag.ok_or_else(|| invalid!("the loop's test gives nothing"))
        };
        let first = holds(self, initial)?;
        let (mut joins, carried) = self.carry(initial)?;
        self.recorder.begin_block(true);
        let round = self.inline(body, &[&carried, fixed]);
        let round = round.and_then(|next| Ok((holds(self, &next)?, next)));
        let (block, (again, next)) = (self.recorder.end_block(), round?);
        if again.is_unknown() || next.iter().any(Value::is_unknown) {
            return Ok(vec![Value::Unknown; initial.len()]);
        }
        self.close(&mut joins, &next)?;
        self.recorder.while_loop([&first, &again], block, &joins, self.at).map(|()| carried)
    }

    /// With `stacks_carried`, the body returns only the carried values, and those are stacked too.
    fn scan(
        &mut self,
        body: &Graph,
        initial: &[Value],
        sequences: &[Value],
        fixed: &[Value],
        stacks_carried: bool,
    ) -> Result<Vec<Value>> {
        let (sequences, (mut joins, carried)) = (tensors(sequences)?, self.carry(initial)?);
        let item = |&sequence: &ValueId| {
            let ty = self.recorder.ty(sequence);
            ensure!(ty.rank() > 0, "a sequence is {ty}, which has no items");
            self.recorder.placeholder(&TensorType::new(ty.dtype, &ty.shape[1..]))
        };
        let items = sequences.iter().map(item).collect::<Result<Vec<_>>>()?;
        self.recorder.begin_block(true);
        let given: Vec<_> = items.iter().copied().map(Value::Tensor).collect();
        let outputs = self.inline(body, &[&carried, &given, fixed]);
        let (block, mut outputs) = (self.recorder.end_block(), outputs?);
        if stacks_carried {
            outputs.extend_from_within(..);
        }
        if outputs.iter().any(Value::is_unknown) {
            return Ok(vec![Value::Unknown; outputs.len()]);
        }
        let mut stacked = outputs.split_off(joins.len().min(outputs.len()));
        self.close(&mut joins, &outputs)?;
        // A body may give `None` in place of a result.
        let wanted: Vec<_> = stacked.iter().flat_map(Value::tensor).collect();
        let results = self.recorder.scan(block, &joins, [&sequences, &items, &wanted], self.at)?;
        let places = stacked.iter_mut().filter(|value| matches!(value, Value::Tensor(_)));
        places.zip(results).for_each(|(place, result)| *place = Value::Tensor(result));
        Ok([carried, stacked].concat())
    }

    /// A scan that starts from the first item, and goes along the others in order.
    fn associative_scan(
        &mut self,
        body: &Graph,
        sequences: &[Value],
        fixed: &[Value],
    ) -> Result<Vec<Value>> {
        let mut each = |op: &str, rest: &[Value]| {
            let apply =
                |x: &Value| self.recorder.apply(op, [x].into_iter().chain(rest).cloned(), self.at);
            sequences.iter().map(apply).collect::<Result<Vec<_>>>()
        };
        let [zero, one] = [0_usize, 1].map(Value::from);
        let heads = each("aten.slice", &[zero.clone(), zero.clone(), one.clone()])?;
        let (firsts, tails) = (
            each("aten.select", &[zero.clone(), zero.clone()])?,
            each("aten.slice", &[zero, one])?,
        );
        let rest = self.scan(body, &firsts, &tails, fixed, true)?.into_iter().skip(firsts.len());
        let whole = |(head, tail)| {
            self.recorder.apply("aten.cat", [Value::List(vec![head, tail])], self.at)
        };
        heads.into_iter().zip(rest).map(whole).collect()
    }

    /// To autograd, a loop or a branch is one op. So each operand gets a gradient, if only of zeros.
    fn give_zero_gradients(&mut self, results: &mut [Value], operands: &[Value]) -> Result<()> {
        for operand in operands {
            match operand {
                Value::List(items) => self.give_zero_gradients(results, items)?,
                Value::Tensor(source) if self.recorder.requires_grad(*source) => {
                    for result in results.iter_mut().filter(|result| result.tensor().is_ok()) {
                        let pair = [result.clone(), operand.clone()];
                        *result = self.recorder.apply("poptile.regardless", pair, self.at)?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A join for each of a loop's initial values, and what stands for each in its body.
    fn carry(&mut self, initial: &[Value]) -> Result<(Vec<Join>, Vec<Value>)> {
        let join = |value| self.join(value, value).map(|join| (join.joined.clone(), join));
        let (values, joins) = initial.iter().map(join).collect::<Result<(Vec<_>, Vec<_>)>>()?;
        Ok((joins, values))
    }

    /// Tells the joins what a round makes of them.
    fn close(&mut self, joins: &mut [Join], next: &[Value]) -> Result<()> {
        ensure!(joins.len() == next.len(), "the body must return each carried value");
        for (join, next) in joins.iter_mut().zip(next) {
            let is_kept = self.recorder.common_type([&join.joined, next]).is_some();
            ensure!(is_kept, "the body must return the types of the values that it carries");
            join.sources[1] = next.clone();
        }
        Ok(())
    }

    fn join(&mut self, first: &Value, second: &Value) -> Result<Join> {
        self.recorder.join([first, second])?.ok_or_else(|| {
            unsupported!(
                "the shape of a result depends on data; pad it to one shape, whatever way is taken"
            )
        })
    }
}

fn tensors(values: &[Value]) -> Result<Vec<ValueId>> {
    values.iter().map(Value::tensor).collect()
}
