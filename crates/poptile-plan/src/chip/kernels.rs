//! Planning a kernel: its split, the layouts that follow from it, and the joining of partial results.

use std::iter::successors;

use poptile_graph::{DType, Range, Result, Scalar, TensorType, ViewOp};
use poptile_ipu::{Layout, Split, Variable};
use poptile_ir::{BinaryOp, CoreOp, Feed, Pads, ReduceOp, Task};
use poptile_kernels::{Index, Kernel, Signature};

use super::align::Alignment;
use super::planner::ChipPlanner;
use super::value::{Storage, Value, VariableView};
use crate::plan::{KernelCall, Operand, Work, layout_under};
use crate::reductions::Reduction;
use crate::search::{Choice, Home, Problem, Readers, Source, Staying};
use crate::splits::split_of;

/// A kernel's input: a value, and the padding around it.
pub(crate) struct Input {
    pub value: Value,
    pub pads: Pads,
    pub fill: Option<Scalar>,
}

impl From<Value> for Input {
    fn from(value: Value) -> Input {
        Input { value, pads: Pads::default(), fill: None }
    }
}

impl Input {
    pub fn padded_type(&self) -> TensorType {
        TensorType::new(self.value.ty.dtype, self.pads.around(&self.value.ty.shape).0)
    }
}

impl ChipPlanner<'_> {
    /// Plans `task` on `operands`.
    pub fn compute(&mut self, task: &Task, operands: &[Value], readers: Readers) -> Result<Value> {
        let mut inputs = Vec::new();
        for (Feed { views, padding }, operand) in task.feeds.iter().zip(operands) {
            let value = self.settled(operand, views)?;
            let (pads, fill) = padding.clone().unzip();
            inputs.push(Input { value, pads: pads.unwrap_or_default(), fill });
        }
        let result = self.kernel(&task.kernel, &task.extents, task.combine, inputs, readers)?;
        self.viewed(&result, &task.result)
    }

    /// The kernel's output, with any partial results joined by `combine`.
    pub fn kernel(
        &mut self,
        kernel: &Kernel,
        extents: &[usize],
        combine: ReduceOp,
        inputs: Vec<Input>,
        readers: Readers,
    ) -> Result<Value> {
        if let Some(result) = self.with_taps_apart(kernel, extents, &inputs)? {
            return Ok(result);
        }
        Ok(match kernel {
            Kernel::Map(_) => {
                self.map(kernel, extents, inputs.into_iter().map(|i| i.value).collect())?
            }
            Kernel::Reduce(op, axes) => self.reduce(*op, axes, &inputs[0].value)?,
            Kernel::Window(_, window) => {
                let (split, order) =
                    self.near(extents, Some(&inputs[0].value), window.sizes.iter().product());
                self.run(kernel, split, &order, inputs)?
            }
            Kernel::Iota => {
                self.run(kernel, self.splitter.spread(extents, &[], vec![0], 1), &[0], inputs)?
            }
            Kernel::Scan(op) => self.scan(*op, &inputs[0].value)?,
            Kernel::Sort => self.sort(&inputs[0].value)?,
            Kernel::Contract(..) | Kernel::Gather(_) | Kernel::Scatter(..) => {
                self.searched(&self.problem(kernel, extents, &inputs, readers), combine, inputs)?
            }
        })
    }

    /// `op` of `a`, and of a value that broadcasts to its type.
    pub fn elementwise(&mut self, op: BinaryOp, a: &Value, b: &Value) -> Result<Value> {
        match CoreOp::Elementwise(op.into()).action(&[&a.ty, &b.ty], &a.ty, &self.location)? {
            poptile_ir::Action::Compute(task) => {
                self.compute(&task, &[a.clone(), b.clone()], Readers::default())
            }
            // They are empty.
            _ => Ok(a.clone()),
        }
    }

    /// A map runs where its most widely spread operand lies, unless more tiles would be faster.
    fn map(
        &mut self,
        kernel: &Kernel,
        extents: &[usize],
        mut operands: Vec<Value>,
    ) -> Result<Value> {
        let dtype = operands.first().map_or(DType::F32, |value| value.ty.dtype);
        let work = self.splitter.work(kernel, extents, dtype);
        let anchors = operands.iter().filter_map(|value| Alignment::of(&self.chip, value));
        let layout_of = |anchor: &Alignment| &self.chip[anchor.variable].layout;
        let anchor = anchors
            .filter(|anchor| self.splitter.should_stay(layout_of(anchor), extents, work, dtype))
            .min_by_key(|anchor| layout_of(anchor).block_elements());
        let (split, order, back) = match anchor {
            Some(anchor) => {
                let layout = layout_of(&anchor).clone();
                let split = split_of(&self.chip[anchor.variable].ty.shape, &layout);
                let aligned = operands.iter().map(|value| self.viewed(value, &anchor.forward()));
                operands = aligned.collect::<Result<_>>()?;
                (split, layout.order, anchor.backward(&[]).to_vec())
            }
            None => {
                let stored = |value: &&Value| match &value.storage {
                    Storage::Tiles(held) => held.view.without_repeats().shape() == extents,
                    _ => false,
                };
                let source = operands.iter().find(stored);
                let (split, order) = self.near(extents, source, work);
                let pieces = source.and_then(|source| self.pieces(source)).unwrap_or_default();
                let mut split = self.splitter.levelled(split, &pieces, work);
                // Small weights would otherwise all lie on the first tiles.
                if !extents.is_empty() && operands.iter().all(|value| self.is_new_weight(value)) {
                    split.first_tile = self.host_tensors.choose_tiles(split.tiles());
                }
                (split, order, Vec::new())
            }
        };
        let inputs = operands.iter().map(|value| Ok(self.without_repeats(value)?.into()));
        let inputs = inputs.collect::<Result<_>>()?;
        let result = self.run(kernel, split, &order, inputs)?;
        self.viewed(&result, &back)
    }

    /// `value` with size 1 on the axes that it is broadcast along, so that it is sent only once.
    fn without_repeats(&mut self, value: &Value) -> Result<Value> {
        let view = match self.host_tensors.pending_view(value) {
            Some(view) => view,
            None => self.on_tiles(value)?.view,
        };
        let ranges = Range::covering(&view.without_repeats().shape());
        self.viewed(value, &[ViewOp::Slice(ranges)])
    }

    /// Reduces `axes` to size 1, in as many rounds as it takes.
    pub fn reduce(&mut self, op: ReduceOp, axes: &[usize], value: &Value) -> Result<Value> {
        if axes.iter().all(|&axis| value.ty.shape[axis] == 1) {
            return Ok(value.clone());
        }
        let aligned =
            Alignment::of(&self.chip, value).and_then(|a| Some((a.variable_axes(axes)?, a)));
        let (variable_axes, input, source, back) = match aligned {
            Some((variable_axes, alignment)) => {
                let source = self.chip[alignment.variable].layout.clone();
                (
                    variable_axes,
                    self.whole(alignment.variable),
                    Some(source),
                    alignment.backward(axes).to_vec(),
                )
            }
            None => (axes.to_vec(), value.clone(), None, Vec::new()),
        };
        let order = self.memory_order(&input);
        let (ty, source) = (&input.ty, source.as_ref());
        let mut split = self.splitter.reduction(Reduction {
            op,
            axes: &variable_axes,
            ty,
            order: &order,
            source,
        });
        // Small results, with the code that uses them, would otherwise crowd the first tiles.
        if source.is_some_and(|source| split.tiles() * 8 <= source.tiles) {
            split.first_tile = self.host_tensors.choose_tiles(split.tiles());
        } else if source.is_some_and(|source| split.tiles() * 2 <= source.tiles) {
            self.crowding.take_turn(&mut split);
        }
        let parts = self.run(
            &Kernel::Reduce(op, variable_axes.clone()),
            split,
            &order,
            vec![input.into()],
        )?;
        let result = self.reduce(op, &variable_axes, &parts)?;
        self.viewed(&result, &back)
    }

    /// Whether `value` is to stay on the tiles, and can still be given any layout.
    pub fn is_new_weight(&self, value: &Value) -> bool {
        self.host_tensors.unplaced(value).is_some_and(|unplaced| unplaced.is_resident)
    }

    /// What the search needs to know of a kernel.
    pub fn problem(
        &self,
        kernel: &Kernel,
        extents: &[usize],
        inputs: &[Input],
        readers: Readers,
    ) -> Problem {
        let home = |input: &Input| match self.host_tensors.unplaced(&input.value) {
            Some(unplaced) if unplaced.is_resident => Home::NewWeight,
            Some(_) => Home::NewInput { is_padded: input.fill.is_some() },
            None => self.pieces(&input.value).map_or(Home::Unknown, Home::Tiles),
        };
        let source = |input: &Input| Source { ty: input.padded_type(), home: home(input) };
        let (kernel, inputs) = (kernel.clone(), inputs.iter().map(source).collect());
        Problem { kernel, extents: extents.to_vec(), inputs, is_crowded: self.is_crowded, readers }
    }

    /// Runs a kernel in the way that costs least, and joins its partial results.
    fn searched(
        &mut self,
        problem: &Problem,
        combine: ReduceOp,
        inputs: Vec<Input>,
    ) -> Result<Value> {
        let budget = self.splitter.budget(&self.location);
        let best = match self.around_weight(problem, budget, &inputs)? {
            Some(choice) => choice,
            None => self.cheapest(problem, budget, &inputs)?,
        };
        if best.bytes > budget {
            tracing::info!(target: "ir", "{} needs more than its share of tile memory", self.location);
        }
        if let Some(slices) = best.slices {
            return self.in_slices(problem, (best.split, slices), combine, inputs);
        }
        let parts = self.run(&problem.kernel, best.split, &[], inputs)?;
        self.reduce(combine, &[0], &parts)
    }

    /// The split that leaves a weight where it lies, if a copy of that weight alone would be over the
    /// budget. The budget is raised as little as it must be.
    fn around_weight(
        &self,
        problem: &Problem,
        budget: usize,
        inputs: &[Input],
    ) -> Result<Option<Choice>> {
        let resident = |input: &Input| match &input.value.storage {
            Storage::Tiles(held) => Some(&self.chip[held.variable]).filter(|it| it.is_resident()),
            _ => None,
        };
        let copy = inputs.iter().filter_map(resident).map(Variable::bytes_per_tile).max();
        let budgets = successors(Some(budget.max(1)), |budget| budget.checked_mul(2));
        for budget in budgets.take_while(|&budget| Some(budget) < copy) {
            if let Some(choice) = self.staying(problem, budget, inputs, Variable::is_resident)? {
                return Ok(Some(choice));
            }
        }
        Ok(None)
    }

    fn cheapest(&mut self, problem: &Problem, budget: usize, inputs: &[Input]) -> Result<Choice> {
        let mut best = self.searcher.best(problem, budget)?;
        if problem.inputs.iter().any(|source| source.home == Home::NewWeight) {
            best.split.first_tile = self.host_tensors.choose_tiles(best.split.tiles());
        }
        let staying = self.staying(problem, budget.max(best.bytes), inputs, |_| true)?;
        Ok(staying.filter(|it| it.cycles < best.cycles).unwrap_or(best))
    }

    /// The best split within `budget` that leaves an operand where it lies, and so saves its exchange.
    /// `picks` says which variables may be that operand.
    fn staying(
        &self,
        problem: &Problem,
        budget: usize,
        inputs: &[Input],
        picks: fn(&Variable) -> bool,
    ) -> Result<Option<Choice>> {
        let mut choices = Vec::new();
        for (position, input) in inputs.iter().enumerate().filter(|(_, input)| input.fill.is_none())
        {
            let staying = Staying { position, is_copied: self.variable_of(&input.value).is_none() };
            if let Storage::Tiles(VariableView { variable, view }) = &input.value.storage
                && picks(&self.chip[*variable])
                && let Some(layout) =
                    self.chip[*variable].in_place_as(&view.copy_out(), &view.shape())
            {
                choices.extend(self.searcher.staying(problem, budget, staying, &layout)?);
            }
        }
        Ok(choices.into_iter().min_by_key(|choice| choice.cycles))
    }

    /// Adds the kernel to the plan. `order` is [`KernelCall::order`].
    pub fn run(
        &mut self,
        kernel: &Kernel,
        mut split: Split,
        order: &[usize],
        inputs: Vec<Input>,
    ) -> Result<Value> {
        // In training, a result may wait for the backward pass or for the update.
        let kept = match kernel {
            Kernel::Map(_) if self.is_training => &split.block[..],
            Kernel::Contract(..) if self.is_training => &split.block[1..],
            _ => &[0],
        };
        let kept = DType::F32.bytes(kept.iter().product());
        // A map's weights and constants go where it runs.
        let is_drawn =
            |input: &&Input| matches!(kernel, Kernel::Map(_)) && self.is_new_weight(&input.value);
        let weights: usize = inputs.iter().filter(is_drawn).map(|it| it.value.ty.bytes()).sum();
        let kept = kept + weights / split.tiles();
        self.crowding.admit(&mut split, kept);
        let call = self.call(kernel, split, order, inputs)?;
        let output = self.whole(call.output);
        self.add(Work::Kernel(call));
        Ok(output)
    }

    /// The kernel with its operands on the tiles, and a variable for its output.
    pub fn call(
        &mut self,
        kernel: &Kernel,
        split: Split,
        order: &[usize],
        inputs: Vec<Input>,
    ) -> Result<KernelCall> {
        let types: Vec<_> = inputs.iter().map(Input::padded_type).collect();
        let Signature { inputs: indices, output, dtype } =
            kernel.signature(&split.extents, &Vec::from_iter(&types))?;
        let mut operands = Vec::new();
        for ((input, indices), ty) in inputs.into_iter().zip(&indices).zip(&types) {
            operands.push(self.operand(
                input,
                ty,
                &layout_under(&split, order, indices, &ty.shape),
            )?);
        }

        let shape = split.output_shape(&output);
        let is_partial =
            |(index, &size): (&Index, &usize)| matches!(index, Index::Part(_)) && size > 1;
        let role = if output.axes.iter().zip(&shape).any(is_partial) { ".partials" } else { "" };
        let layout = layout_under(&split, order, &output, &shape);
        let output = self.temporary(role, TensorType::new(dtype, shape), layout);
        let (kernel, order) = (kernel.clone(), order.to_vec());
        Ok(KernelCall { kernel, split, order, operands, output, accumulates: false })
    }

    /// Where `input` is on the tiles, for a kernel that needs it as a `ty` in the `wanted` layout.
    pub fn operand(&mut self, input: Input, ty: &TensorType, wanted: &Layout) -> Result<Operand> {
        let VariableView { variable, view } = self.located(&input, wanted)?;
        Ok(self.staged(Operand { variable, view, pads: input.pads, fill: input.fill }, ty, wanted))
    }
}
