//! Loops. One is unrolled for as long as its test is known, and the rest of it goes to the tiles.

use poptile_graph::{Error, Location, Result, ValueId, ensure};

use super::merge::Merge;
use super::{Frame, Interpreter, truth};
use crate::record::{Value, is_needed_sooner, needed_sooner};
use crate::script::heap::Changes;
use crate::script::syntax::{Expression, Suite};

/// How many rounds may become branches, each within the one before.
const MAX_BRANCHES: usize = 32;

/// What decides whether a loop has another round.
pub(super) enum Test<'a> {
    Expression(&'a Expression),
    /// A variable counts the rounds, up to this number.
    Count(&'a str, Value),
}

struct Loop<'a> {
    test: Test<'a>,
    body: &'a Suite,
    /// The variables that a round assigns.
    assigned: Vec<&'a str>,
    /// Those of them that end with the round.
    locals: Vec<&'a str>,
    at: Location,
}

impl<'a> Interpreter<'a, '_> {
    pub(super) fn repeat(
        &mut self,
        test: Test<'a>,
        body: &'a Suite,
        frame: &mut Frame<'a>,
        at: Location,
    ) -> Result<()> {
        let counter = if let Test::Count(name, _) = test { Some(name) } else { None };
        let assigned = Vec::from_iter(body.assigned.iter().map(String::as_str).chain(counter));
        let locals =
            assigned.iter().copied().filter(|name| !frame.variables.contains_key(name)).collect();
        let this = &Loop { test, body, assigned, locals, at };
        self.loops += 1;
        let first =
            self.test(this, frame).and_then(|condition| self.unroll(this, condition, frame));
        let result =
            first.and_then(|flag| flag.map_or(Ok(()), |flag| self.on_tiles(this, flag, frame)));
        self.loops -= 1;
        result
    }

    /// Runs rounds until the loop ends, or else gives the condition that only the tiles know.
    fn unroll(
        &mut self,
        this: &Loop<'a>,
        mut condition: Value,
        frame: &mut Frame<'a>,
    ) -> Result<Option<ValueId>> {
        loop {
            match condition {
                Value::Computed(flag) => return Ok(Some(flag)),
                _ if truth(&condition)? => condition = self.round(this, frame)?,
                _ => return Ok(None),
            }
        }
    }

    /// Runs the body, and gives the next condition.
    fn round(&mut self, this: &Loop<'a>, frame: &mut Frame<'a>) -> Result<Value> {
        self.execute(this.body, frame)?;
        if let Test::Count(name, _) = this.test {
            let next = self.recorder.apply(
                "aten.add",
                [frame.value_of(name), 1_usize.into()],
                &this.at,
            )?;
            frame.variables.insert(name, next);
        }
        self.spend(this.locals.len())?;
        this.locals.iter().for_each(|name| drop(frame.variables.remove(name)));
        self.test(this, frame)
    }

    fn test(&mut self, this: &Loop<'a>, frame: &Frame<'a>) -> Result<Value> {
        match &this.test {
            Test::Expression(condition) => self.evaluate(condition, frame),
            Test::Count(name, count) => self.call_op(
                "aten.lt",
                vec![(None, frame.value_of(name)), (None, count.clone())],
                &this.at,
            ),
        }
    }

    /// In a `While`, only the tiles know the numbers that change, such as the count of the rounds. If
    /// the body needs one at compile time, each round becomes a branch instead.
    fn on_tiles(&mut self, this: &Loop<'a>, flag: ValueId, frame: &mut Frame<'a>) -> Result<()> {
        let earlier = self.recorder.refusal_count();
        let tried =
            self.trial(&this.assigned, false, frame, |own, frame| own.as_while(this, flag, frame));
        let needs_number = self.recorder.refusals_since(earlier).iter().any(is_needed_sooner)
            || matches!(&tried, Err(Error::Unsupported(all)) if all.iter().any(is_needed_sooner));
        if !needs_number {
            return self.keep(tried?.0, frame);
        }
        self.recorder.forget_refusals(earlier);
        self.as_branches(this, flag, frame, MAX_BRANCHES)
    }

    /// Whatever a round changes must be carried. That may show more changes in the next round, so the
    /// body is tried until it shows no more.
    fn as_while(&mut self, this: &Loop<'a>, flag: ValueId, frame: &mut Frame<'a>) -> Result<()> {
        let (mut merge, unchanged) = (Merge::of_loop(&this.at), Changes::new());
        loop {
            let (round, next) = match self
                .trial(&this.assigned, true, frame, |own, frame| own.round(this, frame))
            {
                Err(error @ Error::Invalid(_)) if merge.joins.is_empty() => {
                    return self.forbid(flag, &error, &this.at);
                }
                other => other?,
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
                let conditions = [&Value::Computed(flag), &next];
                return self.recorder.while_loop(conditions, round.block, &merge.joins, &this.at);
            }
        }
    }

    fn as_branches(
        &mut self,
        this: &Loop<'a>,
        flag: ValueId,
        frame: &mut Frame<'a>,
        left: usize,
    ) -> Result<()> {
        if left == 0 {
            let why = format!(
                "the loop ends on a tensor's value, and may have over {MAX_BRANCHES} rounds"
            );
            return Err(needed_sooner().context(why).at(&this.at));
        }
        self.branch(flag, &this.assigned, frame, &this.at, |own, frame, holds| {
            let next = own.unroll(this, holds.into(), frame)?;
            next.map_or(Ok(()), |flag| {
                own.deeper(|own| own.as_branches(this, flag, frame, left - 1))
            })
        })
    }
}
