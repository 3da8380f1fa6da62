//! Recording a model while it runs, as the Python front does.

use std::collections::HashMap;
use std::sync::LazyLock;

use poptile_graph::{
    DType, Error, InputKind, Location, Result, Scalar, Tensor, TensorType, ValueId, ensure, invalid,
};

use super::blocks::Outlined;
use super::{Recorder, Value};
use crate::AtenGraph;
use crate::weights::WeightTable;

/// How deep loops and branches may nest.
const MAX_DEPTH: usize = 32;

/// A recording declares its weights as inputs, and never sees their values.
static NO_WEIGHTS: LazyLock<WeightTable> = LazyLock::new(WeightTable::default);

/// An aten graph under construction. Ops that cannot be compiled are all listed when it finishes.
pub struct Recording {
    recorder: Recorder<'static>,
    /// The inputs of each region that has begun and not ended.
    open_regions: Vec<Vec<ValueId>>,
    /// Results to which the caller gave another type than the op's rule. That matters only if they
    /// are used: a norm's statistics, for one, vary by device.
    disputed: HashMap<Recorded, (String, Location)>,
}

/// A tensor of a [`Recording`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recorded {
    /// Nothing if it depends on an op that was refused.
    value: Option<ValueId>,
}

/// An argument of a recorded call.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant is the Python value of that name")]
pub enum Operand {
    None,
    Number(Scalar),
    String(String),
    DType(DType),
    Tensor(Recorded),
    List(Vec<Operand>),
    /// A size that depends on data, by its formula in a [`Typed`].
    Size(String),
    /// A number on the tiles: a function, such as `aten.item` or `_operator.add`, and its arguments.
    Computed(String, Vec<Operand>),
}

/// A result of a recorded call, as its rule has it.
#[derive(Clone, Debug)]
pub struct Typed {
    /// The tensor.
    pub handle: Recorded,
    /// Its type, with the capacity of each axis whose size depends on data.
    pub ty: TensorType,
    /// The formula of each such size. Equal formulas are equal sizes.
    pub formulas: Vec<Option<String>>,
}

/// A loop's body, one side of a branch, or a custom gradient.
#[derive(Clone, Debug)]
pub struct Region {
    /// Nothing if an op in it was refused.
    graph: Option<AtenGraph>,
    /// What it reads from outside. Those are its last inputs.
    captured: Vec<Recorded>,
    results: usize,
}

impl Default for Recording {
    fn default() -> Recording {
        let (open_regions, disputed) = Default::default();
        Recording { recorder: Recorder::new(&NO_WEIGHTS, &[]), open_regions, disputed }
    }
}

impl From<ValueId> for Recorded {
    fn from(value: ValueId) -> Recorded {
        Recorded { value: Some(value) }
    }
}

impl Recording {
    /// Adds an input or a weight to the top graph. `is_strided` says that PyTorch holds it with
    /// other strides than row-major ones.
    pub fn input(
        &mut self,
        name: &str,
        kind: InputKind,
        ty: TensorType,
        is_strided: bool,
    ) -> Result<Recorded> {
        self.recorder.strided.extend(is_strided.then(|| name.to_owned()));
        self.recorder.graph.add_input(name, kind, ty).map(Recorded::from)
    }

    /// Adds a constant. It belongs to the top graph, so that any later region can read it.
    pub fn constant(&mut self, tensor: Tensor) -> Result<Recorded> {
        self.recorder.pinned.insert(self.recorder.node_count());
        self.recorder.constant(tensor).map(Recorded::from)
    }

    /// Whether there is a rule for some form of an op, such as `aten.add_`.
    pub fn has_rule(name: &str) -> bool {
        crate::ops::find(name).is_ok()
    }

    /// Records a call of an op, such as `aten.add`. `results` are the types that PyTorch gives it.
    ///
    /// If `location` has an op, the call is part of that op's decomposition, and errors name both.
    pub fn call(
        &mut self,
        name: &str,
        arguments: &[(Option<String>, Operand)],
        results: &[TensorType],
        location: &Location,
    ) -> Result<Vec<Recorded>> {
        let arguments = self.arguments(arguments, location)?;
        let part = location.op().map(|_| format!("{name}, in its decomposition"));
        let earlier = self.recorder.refusals.len();
        let mut recorded = self.add(name, arguments, &[], Some(results.len()), location);
        let recorder = &mut self.recorder;
        if let Some(part) = part {
            for refusal in &mut recorder.refusals[earlier..] {
                refusal.message = format!("{part}: {}", refusal.message);
            }
            recorded = recorded.map_err(|error| error.context(part));
        }
        let recorded = recorded?;
        for (handle, theirs) in recorded.iter().zip(results) {
            if let Some(ours) =
                handle.value.map(|value| recorder.ty(value)).filter(|ours| *ours != theirs)
            {
                let why = format!("Poptile makes a result {ours}, but PyTorch makes it {theirs}");
                self.disputed.insert(*handle, (why, location.within(name)));
            }
        }
        Ok(recorded)
    }

    /// Records a call whose types PyTorch cannot find without values, and gives the rule's types.
    /// The caller cannot go on without them, so the ops refused so far are an error at once.
    pub fn call_untyped(
        &mut self,
        name: &str,
        arguments: &[(Option<String>, Operand)],
        location: &Location,
    ) -> Result<Vec<Typed>> {
        let arguments = self.arguments(arguments, location)?;
        let recorded = self.add(name, arguments, &[], None, location)?;
        let typed = |handle: Recorded| {
            let sizes = self.recorder.sizes_of(handle.value?).into_iter();
            let formulas = sizes.map(|size| size.is_counted().then(|| size.to_string())).collect();
            Some(Typed { handle, ty: self.recorder.ty(handle.value?).clone(), formulas })
        };
        let typed = recorded.into_iter().map(typed).collect::<Option<_>>();
        typed.ok_or_else(|| Error::Unsupported(self.recorder.refusals.clone()))
    }

    /// Sends calls to a new region with inputs of these types, until it ends.
    pub fn begin_region(&mut self, inputs: &[TensorType]) -> Result<Vec<Recorded>> {
        if self.open_regions.len() == MAX_DEPTH {
            return Err(Error::limit(format!(
                "loops and branches nest more than {MAX_DEPTH} deep"
            )));
        }
        inputs.iter().try_for_each(TensorType::check_limits)?;
        self.recorder.begin_block(true);
        let inputs = inputs.iter().map(|ty| self.recorder.placeholder(ty));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        self.open_regions.push(inputs.clone());
        Ok(inputs.into_iter().map(Recorded::from).collect())
    }

    /// Ends the innermost region.
    pub fn end_region(&mut self, outputs: &[Recorded]) -> Result<Region> {
        let returned = self.list(outputs)?.unpack(outputs.len())?;
        let inputs = self.open_regions.pop().ok_or_else(|| invalid!("no region has begun"))?;
        let (block, results) = (self.recorder.end_block(), outputs.len());
        let placeholders = inputs.iter().filter_map(|&x| self.recorder.graph.producer_index(x));
        self.recorder.taken.extend(placeholders);
        let outputs = returned.iter().map(|output| output.tensor().ok());
        let Some(outputs) = outputs.collect::<Option<Vec<_>>>() else {
            return Ok(Region { graph: None, captured: Vec::new(), results });
        };
        self.recorder
            .ensure_fixed(&outputs, "a result of a loop's body, a branch or a backward")?;
        let Outlined { graph, captured } =
            self.recorder.outline(&block.nodes, &inputs, &[], &outputs)?;
        Ok(Region {
            graph: Some(graph),
            captured: captured.into_iter().map(Recorded::from).collect(),
            results,
        })
    }

    /// Runs `body` `count` times, each time on the outputs of the time before.
    pub fn for_loop(
        &mut self,
        count: usize,
        body: &Region,
        inputs: &[Recorded],
        location: &Location,
    ) -> Result<Vec<Recorded>> {
        let (given, returned) = (inputs.len(), body.results);
        ensure!(
            given == returned,
            "the body of a loop takes {given} tensors, but returns {returned}"
        );
        let operands = self.list(&[inputs, &body.captured].concat())?;
        let count = Value::Number(Scalar::Int(count.try_into().unwrap_or(i64::MAX)));
        self.add(
            "poptile.for_loop",
            vec![(None, operands), (None, count)],
            &[body],
            Some(returned),
            location,
        )
    }

    /// Runs `body` while the condition is true. It returns the next condition, and then its next
    /// inputs.
    pub fn while_loop(
        &mut self,
        condition: Recorded,
        body: &Region,
        inputs: &[Recorded],
        location: &Location,
    ) -> Result<Vec<Recorded>> {
        let (given, returned) = (inputs.len(), body.results);
        ensure!(
            given + 1 == returned,
            "the body of a loop must return a condition and {given} tensors, but returns {returned} \
             in all"
        );
        let operands = self.list(&[inputs, &body.captured].concat())?;
        let arguments = vec![(None, self.tensor(condition)?), (None, operands)];
        self.add("poptile.while_loop", arguments, &[body], Some(given), location)
    }

    /// Runs the first side on its inputs if `condition` is true, or else the second on its own.
    pub fn cond(
        &mut self,
        condition: Recorded,
        sides: [(&Region, &[Recorded]); 2],
        location: &Location,
    ) -> Result<Vec<Recorded>> {
        let mut arguments = vec![(None, self.tensor(condition)?)];
        for (region, inputs) in sides {
            arguments.push((None, self.list(&[inputs, &region.captured].concat())?));
        }
        self.add(
            "poptile.cond",
            arguments,
            &sides.map(|(region, _)| region),
            Some(sides[0].0.results),
            location,
        )
    }

    /// `values` again, with a gradient that `backward` passes to `inputs`. It takes the gradient of
    /// each value, and returns that of each input.
    pub fn custom_gradient(
        &mut self,
        values: &[Recorded],
        inputs: &[Recorded],
        backward: &Region,
        location: &Location,
    ) -> Result<Vec<Recorded>> {
        let lists = [values, inputs, &backward.captured];
        let arguments =
            lists.iter().map(|list| Ok((None, self.list(list)?))).collect::<Result<_>>()?;
        self.add("poptile.custom_gradient", arguments, &[backward], Some(values.len()), location)
    }

    /// Calls the host's function of this name.
    pub fn host_call(
        &mut self,
        function: &str,
        inputs: &[Recorded],
        results: &[TensorType],
        location: &Location,
    ) -> Result<Vec<Recorded>> {
        let types = Value::List(results.iter().cloned().map(Value::Type).collect());
        let arguments = [self.list(inputs)?, Value::String(function.to_owned()), types];
        self.add(
            crate::ops::HOST_CALL,
            arguments.map(|value| (None, value)).into(),
            &[],
            Some(results.len()),
            location,
        )
    }

    /// The `aten` stage.
    pub fn finish(mut self, outputs: &[Recorded]) -> Result<AtenGraph> {
        ensure!(self.open_regions.is_empty(), "a region has not ended");
        let returned = self.list(outputs);
        self.recorder.finish(returned)
    }

    fn add(
        &mut self,
        name: &str,
        arguments: Vec<(Option<&str>, Value)>,
        regions: &[&Region],
        results: Option<usize>,
        location: &Location,
    ) -> Result<Vec<Recorded>> {
        let result = match regions.iter().map(|region| region.graph.clone()).collect() {
            Some(regions) => self.recorder.call_with_regions(name, arguments, regions, location)?,
            None => Value::Unknown,
        };
        let results = results.unwrap_or(if let Value::List(all) = &result { all.len() } else { 1 });
        let values = match result {
            Value::None if results <= 1 => Vec::new(),
            Value::Tensor(_) if results <= 1 => vec![result; results],
            other => other.unpack(results).map_err(|error| error.at(&location.within(name)))?,
        };
        let is_tensor = |value: &Value| matches!(value, Value::Tensor(_) | Value::Unknown);
        ensure!(values.iter().all(is_tensor), "{name} does not give a tensor");
        Ok(values.iter().map(|value| Recorded { value: value.tensor().ok() }).collect())
    }

    fn arguments<'a>(
        &mut self,
        arguments: &'a [(Option<String>, Operand)],
        at: &Location,
    ) -> Result<Vec<(Option<&'a str>, Value)>> {
        arguments
            .iter()
            .map(|(name, operand)| Ok((name.as_deref(), self.value(operand, at)?)))
            .collect()
    }

    fn value(&mut self, operand: &Operand, at: &Location) -> Result<Value> {
        Ok(match operand {
            Operand::None => Value::None,
            Operand::Number(number) => Value::Number(*number),
            Operand::String(text) => Value::String(text.clone()),
            Operand::DType(dtype) => Value::DType(*dtype),
            Operand::Tensor(tensor) => self.tensor(*tensor)?,
            Operand::List(items) => {
                Value::List(items.iter().map(|item| self.value(item, at)).collect::<Result<_>>()?)
            }
            Operand::Size(formula) => self.recorder.number_of(&formula.parse()?, at)?,
            Operand::Computed(function, arguments) => {
                let arguments = arguments.iter().map(|argument| self.value(argument, at));
                let arguments = arguments.collect::<Result<Vec<_>>>()?;
                self.recorder.apply(function, arguments, at)?
            }
        })
    }

    fn list(&mut self, tensors: &[Recorded]) -> Result<Value> {
        tensors.iter().map(|&tensor| self.tensor(tensor)).collect::<Result<_>>().map(Value::List)
    }

    fn tensor(&mut self, tensor: Recorded) -> Result<Value> {
        if let Some((why, location)) = self.disputed.get(&tensor) {
            let error = Error::unsupported(why).at(location);
            return self.recorder.refuse(error);
        }
        let Some(value) = tensor.value else { return Ok(Value::Unknown) };
        ensure!(
            !self
                .recorder
                .graph
                .producer_index(value)
                .is_some_and(|x| self.recorder.taken.contains(&x)),
            "a tensor that was made in a loop's body or a branch is used outside it; return it instead"
        );
        Ok(Value::Tensor(value))
    }
}
