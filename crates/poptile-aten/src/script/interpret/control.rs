//! Statements. A branch is decided here unless a tensor's value decides it, and then it goes to the
//! tiles.

use std::collections::BTreeMap;

use poptile_graph::{Error, Location, Result, ValueId, invalid, unsupported};

use super::loops::Test;
use super::merge::Merge;
use super::{Frame, Interpreter, truth};
use crate::record::{Block, Value};
use crate::script::heap::{Cell, Changes};
use crate::script::syntax::{Expression, Statement, Suite};

/// What came of running code whose effects on variables and objects were then taken back.
pub(super) struct Trial<'a> {
    pub block: Block,
    pub variables: BTreeMap<&'a str, Value>,
    pub changes: Changes,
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
                    let names = Vec::from_iter(
                        sides[0].assigned.union(&sides[1].assigned).map(String::as_str),
                    );
                    self.branch(
                        flag,
                        &names,
                        frame,
                        &self.location(frame, offset),
                        |this, frame, holds| {
                            this.execute(&sides[usize::from(!holds)], frame).map(drop)
                        },
                    )?;
                }
                known => drop(self.execute(&sides[usize::from(!truth(&known)?)], frame)?),
            },
            Statement::For(name, count, body) => {
                let count = self.evaluate(count, frame)?;
                frame.variables.insert(name, 0_usize.into());
                self.repeat(Test::Count(name, count), body, frame, self.location(frame, offset))?;
            }
            Statement::While(condition, body) => {
                self.repeat(Test::Expression(condition), body, frame, self.location(frame, offset))?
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

    /// Does `work`, which assigns only these variables, and takes its effects back. If it `repeats`,
    /// it is the body of a loop.
    pub(super) fn trial<T>(
        &mut self,
        names: &[&'a str],
        repeats: bool,
        frame: &mut Frame<'a>,
        work: impl FnOnce(&mut Self, &mut Frame<'a>) -> Result<T>,
    ) -> Result<(Trial<'a>, T)> {
        self.spend(names.len())?;
        let before =
            names.iter().filter_map(|&name| Some((name, frame.variables.get(name)?.clone())));
        let (before, was_grad_enabled) = (Vec::from_iter(before), self.is_grad_enabled);
        self.recorder.begin_block(repeats);
        self.heap.begin_trial();
        let result = work(self, frame);
        let (block, changes) = (self.recorder.end_block(), self.heap.end_trial());
        let variables =
            names.iter().filter_map(|name| frame.variables.remove_entry(name)).collect();
        frame.variables.extend(before);
        let is_mode_kept =
            std::mem::replace(&mut self.is_grad_enabled, was_grad_enabled) == was_grad_enabled;
        self.spend(changes.values().map(Cell::size).sum())?;
        if result.is_ok() && !is_mode_kept {
            return Err(unsupported!(
                "a branch or a loop on a tensor sets the grad mode; use `with torch.no_grad()`"
            ));
        }
        Ok((Trial { block, variables, changes }, result?))
    }

    /// Lets a trial have its effects after all.
    pub(super) fn keep(&mut self, trial: Trial<'a>, frame: &mut Frame<'a>) -> Result<()> {
        self.recorder.keep_block(&trial.block);
        frame.variables.extend(trial.variables);
        self.heap.apply(trial.changes)
    }

    /// `side` runs the code for a flag that holds, or for one that does not. A side that is sure to
    /// raise an exception becomes a check, and the other then needs no branch.
    pub(super) fn branch(
        &mut self,
        flag: ValueId,
        names: &[&'a str],
        frame: &mut Frame<'a>,
        at: &Location,
        side: impl Fn(&mut Self, &mut Frame<'a>, bool) -> Result<()>,
    ) -> Result<()> {
        let cells = self.heap.len();
        let then = match self.trial(names, false, frame, |this, frame| side(this, frame, true)) {
            Err(error @ Error::Invalid(_)) => {
                self.forbid(flag, &error, at)?;
                return side(self, frame, false);
            }
            other => other?.0,
        };
        let otherwise =
            match self.trial(names, false, frame, |this, frame| side(this, frame, false)) {
                Err(error @ Error::Invalid(_)) => {
                    self.keep(then, frame)?;
                    return self.recorder.check(&Value::Computed(flag), &error.to_string(), at);
                }
                other => other?.0,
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

    /// The call fails with this error if `flag` holds.
    pub(super) fn forbid(&mut self, flag: ValueId, error: &Error, at: &Location) -> Result<()> {
        let holds = self.recorder.apply("aten.__not__", [Value::Computed(flag)], at)?;
        self.recorder.check(&holds, &error.to_string(), at)
    }
}
