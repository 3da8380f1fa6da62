//! Statements. A branch or a loop is decided here unless a tensor's value decides it, and then it
//! goes to the tiles.

use std::collections::BTreeMap;

use poptile_graph::{Location, Result, ValueId, ensure, invalid, unsupported};

use super::merge::Merge;
use super::{Frame, Interpreter};
use crate::record::numbers::is_true;
use crate::record::{Block, Value};
use crate::script::heap::{Cell, Changes};
use crate::script::syntax::{Expression, Statement, Suite};

/// What came of running code whose effects on variables and objects were then taken back.
struct Trial<'a> {
    block: Block,
    variables: BTreeMap<&'a str, Value>,
    changes: Changes,
}

/// What decides whether a loop has another round.
#[derive(Clone, Copy)]
enum Test<'a, 'v> {
    Expression(&'a Expression),
    /// A variable counts the rounds, up to this number.
    Count(&'a str, &'v Value),
}

impl<'a> Interpreter<'a, '_> {
    /// Runs statements, and gives what they return.
    pub(super) fn execute(&mut self, suite: &'a Suite, frame: &mut Frame<'a>) -> Result<Value> {
        for &(offset, ref statement) in &suite.statements {
            let result = match statement {
                Statement::Return(value) => self.pass_on(value, frame).map(Some),
                _ => self.deeper(|this| this.statement(statement, offset, frame)).map(|()| None),
            };
            if let Some(value) = result.map_err(|e| e.or_at(&self.location(frame, offset)))? {
                return Ok(value);
            }
        }
        Ok(Value::None)
    }

    fn statement(
        &mut self,
        statement: &'a Statement,
        offset: usize,
        frame: &mut Frame<'a>,
    ) -> Result<()> {
        match statement {
            Statement::Assign(target, value) => match (self.pass_on(value, frame)?, target) {
                (value, Expression::Name(name)) => drop(frame.variables.insert(name, value)),
                (value, Expression::Attribute(owner, name)) => {
                    let owner = self.evaluate(owner, frame)?;
                    self.set_attribute(&owner, name, value)?;
                }
                _ => return Err(invalid!("the code assigns to something that is no variable")),
            },
            Statement::Unpack(names, value) => {
                let value = self.evaluate(value, frame)?;
                let values = self.items(&value)?.map_or(value, Value::List).unpack(names.len())?;
                frame.variables.extend(names.iter().map(String::as_str).zip(values));
            }
            Statement::Evaluate(value) | Statement::Return(value) => {
                drop(self.evaluate(value, frame)?)
            }
            Statement::If(condition, sides) => match self.evaluate(condition, frame)? {
                Value::Computed(flag) => {
                    self.branch(flag, sides, frame, &self.location(frame, offset))?
                }
                known => drop(self.execute(&sides[usize::from(!truth(&known)?)], frame)?),
            },
            Statement::For(name, count, body) => {
                let count = self.evaluate(count, frame)?;
                frame.variables.insert(name, 0_usize.into());
                self.repeat(Test::Count(name, &count), body, frame, offset)?;
            }
            Statement::While(condition, body) => {
                self.repeat(Test::Expression(condition), body, frame, offset)?
            }
            Statement::With(manager, name, body) => {
                let manager = self.evaluate(manager, frame)?;
                if let Value::Reference(index) = manager
                    && let Cell::Object { class, members, .. } = self.heap.read(index)?
                    && class.ends_with("autocast_mode.autocast")
                {
                    // PyTorch's compiler knows the class by name, and its methods do nothing.
                    if members.get("_enabled").is_none_or(|flag| truth(flag).unwrap_or(true)) {
                        return Err(unsupported!(
                            "a scripted autocast block does not record its casts; trace or export the model"
                        ));
                    }
                }
                let entered = self.call_method(&manager, "__enter__", Vec::new(), frame, offset)?;
                frame.variables.extend(name.as_deref().map(|name| (name, entered)));
                self.execute(body, frame)?;
                self.call_method(&manager, "__exit__", vec![Value::None; 3], frame, offset)?;
            }
        }
        Ok(())
    }

    /// Does `work`, which assigns only these variables, and takes its effects back. It gives the
    /// message of an exception instead, if the work raises one.
    fn trial<T>(
        &mut self,
        names: &[&'a str],
        frame: &mut Frame<'a>,
        work: impl FnOnce(&mut Self, &mut Frame<'a>) -> Result<T>,
    ) -> Result<Result<(Trial<'a>, T), String>> {
        self.spend(names.len())?;
        let (before, was_grad_enabled) = (frame.values_of(names), self.is_grad_enabled);
        self.recorder.begin_block();
        self.heap.begin_trial();
        let result = work(self, frame);
        let (block, changes) = (self.recorder.end_block(), self.heap.end_trial());
        let variables =
            names.iter().filter_map(|name| frame.variables.remove_entry(name)).collect();
        frame.variables.extend(before);
        let is_mode_kept =
            std::mem::replace(&mut self.is_grad_enabled, was_grad_enabled) == was_grad_enabled;
        self.spend(changes.values().map(Cell::size).sum())?;
        match result {
            Ok(result) => {
                ensure!(is_mode_kept, "a branch or a loop on a tensor sets the grad mode");
                Ok(Ok((Trial { block, variables, changes }, result)))
            }
            Err(error) => self.raised.take().map(Err).ok_or(error),
        }
    }

    /// A side that raises an exception becomes a check, and the other then needs no branch.
    fn branch(
        &mut self,
        flag: ValueId,
        sides: &'a [Suite; 2],
        frame: &mut Frame<'a>,
        at: &Location,
    ) -> Result<()> {
        let names = Vec::from_iter(sides[0].assigned.union(&sides[1].assigned).map(String::as_str));
        let cells = self.heap.len();
        let then = match self.trial(&names, frame, |this, frame| this.execute(&sides[0], frame))? {
            Ok((then, _)) => then,
            Err(message) => {
                self.forbid(flag, &message, at)?;
                return self.execute(&sides[1], frame).map(drop);
            }
        };
        let otherwise =
            match self.trial(&names, frame, |this, frame| this.execute(&sides[1], frame))? {
                Ok((otherwise, _)) => otherwise,
                Err(message) => {
                    self.recorder.keep_block(&then.block);
                    frame.variables.extend(then.variables);
                    self.heap.apply(then.changes)?;
                    return self.recorder.check(&Value::Computed(flag), &message, at);
                }
            };
        let mut merge = Merge::of_branch(cells, at);
        merge.begin([&then.changes, &otherwise.changes]);
        for (name, first) in &then.variables {
            if let Some(second) = otherwise.variables.get(name) {
                frame.variables.insert(name, self.merge([first, second], &mut merge)?);
            }
        }
        self.merge_changes([&then.changes, &otherwise.changes], &mut merge)?;
        self.recorder.branch(flag, [then.block, otherwise.block], &merge.joins, at)
    }

    fn forbid(&mut self, flag: ValueId, message: &str, at: &Location) -> Result<()> {
        let holds = self.recorder.apply("aten.__not__", [Value::Computed(flag)], at)?;
        self.recorder.check(&holds, message, at)
    }

    /// Unrolls a loop for as long as its test is known, and leaves the rest to the tiles.
    fn repeat(
        &mut self,
        test: Test<'a, '_>,
        body: &'a Suite,
        frame: &mut Frame<'a>,
        offset: usize,
    ) -> Result<()> {
        let at = &self.location(frame, offset);
        let counter = if let Test::Count(name, _) = test { Some(name) } else { None };
        let names = Vec::from_iter(body.assigned.iter().map(String::as_str).chain(counter));
        let locals =
            Vec::from_iter(names.iter().filter(|name| !frame.variables.contains_key(*name)));
        self.loops += 1;
        let mut run = || {
            let mut condition = self.test(test, frame, at)?;
            loop {
                match condition {
                    Value::Computed(flag) => {
                        return self.loop_on_tiles(flag, test, body, &names, frame, at);
                    }
                    _ if truth(&condition)? => condition = self.round(test, body, frame, at)?,
                    _ => return Ok(()),
                }
                self.spend(locals.len())?;
                locals.iter().for_each(|name| drop(frame.variables.remove(*name)));
            }
        };
        let result = run();
        self.loops -= 1;
        result
    }

    /// Runs the body, and gives the next condition.
    fn round(
        &mut self,
        test: Test<'a, '_>,
        body: &'a Suite,
        frame: &mut Frame<'a>,
        at: &Location,
    ) -> Result<Value> {
        self.execute(body, frame)?;
        if let Test::Count(name, _) = test {
            let next =
                self.recorder.apply("aten.add", [frame.value_of(name), 1_usize.into()], at)?;
            frame.variables.insert(name, next);
        }
        self.test(test, frame, at)
    }

    fn test(&mut self, test: Test, frame: &Frame<'a>, at: &Location) -> Result<Value> {
        match test {
            Test::Expression(condition) => self.evaluate(condition, frame),
            Test::Count(name, count) => self.call_op(
                "aten.lt",
                vec![(None, frame.value_of(name)), (None, count.clone())],
                at,
            ),
        }
    }

    /// Whatever a round changes must be carried. That may show more changes in the next round, so the
    /// body is tried until it shows no more.
    fn loop_on_tiles(
        &mut self,
        flag: ValueId,
        test: Test<'a, '_>,
        body: &'a Suite,
        names: &[&'a str],
        frame: &mut Frame<'a>,
        at: &Location,
    ) -> Result<()> {
        let (mut merge, unchanged) = (Merge::of_loop(at), Changes::new());
        loop {
            let (round, next) =
                match self.trial(names, frame, |this, frame| this.round(test, body, frame, at))? {
                    Ok(round) => round,
                    // Only the first trial can raise for certain, since later ones know less.
                    Err(message) => return self.forbid(flag, &message, at),
                };
            merge.begin([&unchanged, &round.changes]);
            for (name, after) in &round.variables {
                if let Some(before) = frame.variables.get_mut(name) {
                    *before = self.merge([before, after], &mut merge)?;
                }
            }
            self.merge_changes([&unchanged, &round.changes], &mut merge)?;
            if !merge.has_grown {
                ensure!(!next.is_unknown(), "a loop's condition is unknown");
                return self.recorder.while_loop(
                    [&Value::Computed(flag), &next],
                    round.block,
                    &merge.joins,
                    at,
                );
            }
        }
    }
}

impl<'a> Frame<'a> {
    fn value_of(&self, name: &str) -> Value {
        self.variables.get(name).cloned().unwrap_or(Value::None)
    }

    /// Those of `names` that have a value.
    fn values_of(&self, names: &[&'a str]) -> Vec<(&'a str, Value)> {
        names.iter().filter_map(|&name| Some((name, self.variables.get(name)?.clone()))).collect()
    }
}

/// A condition that depends on a refused op ends the recording, and the refusals are then reported.
fn truth(condition: &Value) -> Result<bool> {
    match condition {
        Value::Number(number) => Ok(is_true(*number)),
        _ => Err(invalid!("a condition is not a truth value")),
    }
}
