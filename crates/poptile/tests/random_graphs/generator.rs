//! Turns a list of arbitrary numbers into a valid graph with inputs and weights. A shorter list, or
//! smaller numbers, give a simpler graph, which is how a failing case shrinks.

use poptile_graph::{
    DType, InputKind, Location, Range, Result, Scalar, Tensor, TensorType, ValueId, ViewOp, Weights,
};
use poptile_ir::composite::{Convolution, Indexing, Pooling, Product, Reduction};
use poptile_ir::{BinaryOp, Builder, CoreOp, Graph, Loop, Op, Pads, ReduceOp, UnaryOp};

const DTYPES: [DType; 8] = [
    DType::F32,
    DType::F32,
    DType::F32,
    DType::F16,
    DType::BF16,
    DType::F64,
    DType::I64,
    DType::I8,
];
const SIZES: [usize; 16] = [1, 2, 3, 4, 5, 6, 7, 8, 2, 3, 12, 17, 33, 4, 1, 0];
const MAX_ELEMENTS: usize = 4000;

pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
    pub weights: Weights,
}

pub fn generate(choices: &[u32]) -> Case {
    let case = Case { graph: Graph::default(), inputs: Vec::new(), weights: Weights::new() };
    let mut generator = Generator { choices, case, values: Vec::new(), depth: 0 };
    let (dtype, shape) = (generator.pick(&DTYPES), generator.shape());
    let first = generator.operand(&TensorType::new(dtype, shape));
    generator.values.push(first);
    while !generator.choices.is_empty() {
        generator.grow();
    }
    generator.finish()
}

/// An `i64` in `0..bound` that depends on every element of `x`.
fn digest(b: &mut Builder, x: ValueId, bound: i64) -> Result<ValueId> {
    let integers = b.cast(x, DType::I64)?;
    let sum = b.reduce(ReduceOp::Sum, integers, &Vec::from_iter(0..b.ty(x).rank()))?;
    let sum = b.reshape(sum, &[])?;
    let rest = b.with(BinaryOp::Rem, sum, bound)?;
    b.unary(UnaryOp::Abs, rest)
}

struct Generator<'a> {
    choices: &'a [u32],
    case: Case,
    values: Vec<ValueId>,
    /// How many regions we are in.
    depth: usize,
}

impl Generator<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.choices.split_off_first().map_or(0, |&choice| choice as usize % bound.max(1))
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    fn list(&mut self, length: usize, least: usize, count: usize) -> Vec<usize> {
        (0..length).map(|_| least + self.below(count)).collect()
    }

    fn shape(&mut self) -> Vec<usize> {
        let mut shape: Vec<_> =
            (0..self.pick(&[2, 3, 4, 4, 1, 0])).map(|_| self.pick(&SIZES)).collect();
        while shape.iter().product::<usize>() > MAX_ELEMENTS {
            shape.pop();
        }
        shape
    }

    fn b(&mut self) -> Builder<'_> {
        Builder::new(&mut self.case.graph, Location::default())
    }

    fn ty(&self, value: ValueId) -> TensorType {
        self.case.graph.ty(value).clone()
    }

    /// A value of this type with elements in `least..least + count`: an input, weight or constant.
    fn leaf(&mut self, ty: &TensorType, least: i64, count: usize) -> ValueId {
        let mut state = self.below(1 << 30) as u64;
        let draw = |_| {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1_442_695_040_888_963_407);
            Scalar::Int(least + ((state >> 33) as usize % count.max(1)) as i64)
        };
        let tensor =
            Tensor::from_scalars(ty.clone(), &(0..ty.elements()).map(draw).collect::<Vec<_>>())
                .unwrap();
        let name = format!("v{}", self.case.graph.value_count());
        let kind = self.pick(&[
            Some(InputKind::Data),
            Some(InputKind::Data),
            Some(InputKind::Buffer),
            None,
        ]);
        match kind.filter(|_| self.depth == 0) {
            Some(InputKind::Data) => self.case.inputs.push(tensor),
            Some(_) => drop(self.case.weights.insert(name.clone(), tensor)),
            None => return self.b().constant(tensor).unwrap(),
        }
        self.case.graph.add_input(&name, kind.unwrap(), ty.clone()).unwrap()
    }

    /// A value of this type: an earlier one reshaped, if one has as many elements, or a new leaf.
    fn operand(&mut self, ty: &TensorType) -> ValueId {
        let suits = |&&value: &&ValueId| self.ty(value).elements() == ty.elements();
        let earlier: Vec<_> = self.values.iter().filter(suits).copied().collect();
        if earlier.is_empty() || self.below(3) == 0 {
            return self.leaf(ty, -3, 7);
        }
        let value = self.pick(&earlier);
        let value = self.b().cast(value, ty.dtype).unwrap();
        self.b().reshape(value, &ty.shape).unwrap()
    }

    /// Adds an op on a recent value. One that the IR refuses, or that grows too large, is left unused.
    fn grow(&mut self) {
        let age = self.below(3).min(self.values.len() - 1);
        let x = self.values[self.values.len() - 1 - age];
        let families = [
            Self::elementwise,
            Self::view,
            Self::view,
            Self::reshape,
            Self::assemble,
            Self::reduce,
            Self::product,
            Self::window,
            Self::gather,
            Self::scatter,
            Self::ordered,
            Self::region,
            Self::sequence,
            Self::while_loop,
        ];
        if let Ok(result) = self.pick(&families)(self, x)
            && self.ty(result).elements() <= MAX_ELEMENTS
        {
            self.values.push(result);
        }
    }

    /// Brings values back into -6..=6, so that nothing ever grows enough to round.
    fn bounded(&mut self, x: ValueId) -> Result<ValueId> {
        self.b().with(BinaryOp::Rem, x, 7)
    }

    fn elementwise(&mut self, x: ValueId) -> Result<ValueId> {
        use BinaryOp::*;
        let mut ty = self.ty(x);
        ty.shape.iter_mut().for_each(|size| *size = self.pick(&[*size, *size, 1]));
        let other = self.operand(&ty);
        let (op, dtype) = (self.pick(&[Add, Sub, Mul, Max, Less, Equal]), self.pick(&DTYPES));
        let mut result = self.b().binary(op, x, other)?;
        if op.is_comparison() {
            let negated = self.b().unary(UnaryOp::Neg, other)?;
            result = self.b().select(result, x, negated)?;
        }
        let result = self.bounded(result)?;
        self.b().cast(result, dtype)
    }

    fn ranges(&mut self, shape: &[usize]) -> Vec<Range> {
        let range = |&length: &usize| {
            let (start, step) = (self.below(length.div_ceil(2)), self.pick(&[1, 1, 2, 3]));
            let most = (length - start).div_ceil(step);
            Range { start, size: most - self.below(most.div_ceil(2)), step }
        };
        shape.iter().map(range).collect()
    }

    fn axes(&mut self, rank: usize) -> Vec<usize> {
        (0..rank).filter(|_| self.below(2) == 1).collect()
    }

    fn view(&mut self, x: ValueId) -> Result<ValueId> {
        let shape = self.ty(x).shape;
        let op = match self.below(5) {
            0 | 1 => {
                let mut order: Vec<_> = (0..shape.len()).collect();
                (1..shape.len()).for_each(|last| order.swap(last, self.below(last + 1)));
                ViewOp::Transpose(order)
            }
            2 => ViewOp::Slice(self.ranges(&shape)),
            3 => ViewOp::Reverse(self.axes(shape.len())),
            _ => {
                let wider = [1]
                    .iter()
                    .chain(&shape)
                    .map(|&size| if size == 1 { self.pick(&SIZES) } else { size });
                ViewOp::Broadcast(wider.collect())
            }
        };
        self.b().view(x, op)
    }

    fn reshape(&mut self, x: ValueId) -> Result<ValueId> {
        let mut shape = vec![self.ty(x).elements()];
        for _ in 0..self.below(4) {
            let divisors: Vec<_> = (1..=shape[0].max(1)).filter(|d| shape[0] % d == 0).collect();
            shape.push(self.pick(&divisors));
            shape[0] /= shape[shape.len() - 1];
        }
        self.b().reshape(x, &shape)
    }

    fn pads(&mut self, axes: usize, count: usize) -> Pads {
        Pads((0..axes).map(|_| [self.below(count), self.below(count)]).collect())
    }

    fn assemble(&mut self, x: ValueId) -> Result<ValueId> {
        let mut ty = self.ty(x);
        let axis = self.below(ty.rank());
        match self.below(3) {
            0 if ty.rank() > 0 => {
                ty.shape[axis] = self.pick(&SIZES);
                let other = self.operand(&ty);
                self.b().op(CoreOp::Concat { axis }, &[x, other, x])
            }
            1 => {
                let ranges = self.ranges(&ty.shape);
                ty.shape = ranges.iter().map(|range| range.size).collect();
                let update = self.operand(&ty);
                self.b().op(CoreOp::UpdateSlice { ranges }, &[x, update])
            }
            _ => {
                let pads = self.pads(ty.rank() - axis, 3);
                self.b().op(CoreOp::Pad { pads, value: Scalar::Int(-2) }, &[x])
            }
        }
    }

    fn reduce(&mut self, x: ValueId) -> Result<ValueId> {
        let (axes, keep) = (self.axes(self.ty(x).rank()), self.below(2) == 1);
        // The greatest of no elements is infinite, and would not stay an integer.
        if self.below(2) == 0 && self.ty(x).elements() > 0 {
            let op = self.pick(&[ReduceOp::Max, ReduceOp::Min]);
            return self.b().reduce(op, x, &axes);
        }
        let sum = self.b().op(Reduction::ReduceSum { axes, keep }, &[x])?;
        self.bounded(sum)
    }

    fn product(&mut self, x: ValueId) -> Result<ValueId> {
        let TensorType { dtype, mut shape, .. } = self.ty(x);
        let (k, n) = (shape.pop().unwrap_or(1), self.pick(&SIZES));
        let mut operand = |shape: &[usize]| self.operand(&TensorType::new(dtype, shape));
        shape.pop();
        let (op, operands) = match k % 2 {
            0 => (Product::Linear, vec![x, operand(&[n, k]), operand(&[n])]),
            _ => (Product::MatMul, vec![x, operand(&[&shape[..], &[k, n]].concat())]),
        };
        let result = self.b().op(op, &operands)?;
        self.bounded(result)
    }

    fn window(&mut self, x: ValueId) -> Result<ValueId> {
        let ty = self.ty(x);
        let (channels, rank) = (self.b().size(x, 1)?, ty.rank() - 2);
        let (window, strides, dilations) =
            (self.list(rank, 1, 3), self.list(rank, 1, 3), self.list(rank, 1, 2));
        if self.below(3) == 0 && ty.elements() > 0 {
            let pads = Pads::symmetric(&window.iter().map(|size| size / 2).collect::<Vec<_>>());
            let (dilations, ceil) = (vec![1; rank], self.below(2) == 1);
            return self.b().op(Pooling::MaxPool { window, strides, dilations, pads, ceil }, &[x]);
        }
        let groups = self.pick(&[1, 1, 2, channels.max(1)]);
        let filters =
            [&[groups * self.pick(&[1, 2, 3, 16, 19]), channels / groups], &window[..]].concat();
        let (w, pads) = (self.operand(&TensorType::new(ty.dtype, filters)), self.pads(rank, 3));
        let result =
            self.b().op(Convolution::Conv { strides, dilations, pads, groups }, &[x, w])?;
        self.bounded(result)
    }

    fn gather(&mut self, x: ValueId) -> Result<ValueId> {
        let mut shape = self.ty(x).shape;
        let axis = self.below(shape.len());
        let rows = self.b().size(x, axis)?;
        shape[axis] = self.pick(&SIZES);
        let (op, shape) = match self.below(3) {
            0 => (Indexing::GatherElements { axis }, shape),
            1 => (Indexing::Gather { axis }, vec![2, shape[axis]]),
            _ => {
                let all = self.b().iota(rows)?;
                let backwards = self.b().view(all, ViewOp::Reverse(vec![0]))?;
                return self.b().op(Indexing::Gather { axis }, &[x, backwards]);
            }
        };
        let indices = self.leaf(&TensorType::new(DType::I32, shape), 0, rows);
        self.b().op(op, &[x, indices])
    }

    fn scatter(&mut self, x: ValueId) -> Result<ValueId> {
        let shape = self.ty(x).shape;
        let axis = self.below(shape.len());
        let count = self.b().size(x, axis)?;
        let [batch, columns] = [&shape[..axis], &shape[axis + 1..]].map(|s| s.iter().product());
        let (op, rows) = (self.pick(&[ReduceOp::Sum, ReduceOp::Max]), self.pick(&SIZES));
        let updates = self.b().reshape(x, &[batch, count, columns])?;
        let indices = self.leaf(&TensorType::new(DType::I32, [batch, count]), 0, rows);
        let table = self.b().op(CoreOp::Scatter { op, rows }, &[updates, indices])?;
        self.exact(table, x, count)
    }

    /// `result` of combining up to `count` elements of `x`, unless that may have rounded.
    fn exact(&mut self, result: ValueId, x: ValueId, count: usize) -> Result<ValueId> {
        let floored = self.b().with(BinaryOp::Max, result, -100)?;
        if count > 40 && self.ty(x).dtype.size() == 2 { Ok(x) } else { self.bounded(floored) }
    }

    fn ordered(&mut self, x: ValueId) -> Result<ValueId> {
        let axis = self.below(self.ty(x).rank());
        if self.below(2) == 0 {
            let keys = self.b().cast(x, DType::I64)?;
            return self.b().op(CoreOp::Sort { axis }, &[keys]);
        }
        let (op, count) = (self.pick(&[ReduceOp::Sum, ReduceOp::Min]), self.b().size(x, axis)?);
        let running = self.b().op(CoreOp::Scan { op, axis }, &[x])?;
        self.exact(running, x, count)
    }

    /// A loop along the first axis of `x`.
    fn sequence(&mut self, x: ValueId) -> Result<ValueId> {
        let (count, mut item) = (self.b().size(x, 0)?, self.ty(x));
        if self.depth == 2 || count > 12 {
            return Ok(x);
        }
        item.shape.remove(0);
        let rounds = Loop { count, scanned: 1, stacked: 1, reverse: self.below(2) == 1 };
        let (first, body) = (self.operand(&item), self.body(&item));
        let results = self.b().node(Op::Repeat(rounds), &[first, x], vec![body])?.to_vec();
        self.values.push(results[0]);
        Ok(results[1])
    }

    /// A graph from two values of type `ty` to two more. It may swap them, or pass one through.
    fn body(&mut self, ty: &TensorType) -> Graph {
        let outer = (std::mem::take(&mut self.case.graph), std::mem::take(&mut self.values));
        self.depth += 1;
        self.values = ["a", "b"]
            .map(|name| self.case.graph.add_input(name, InputKind::Data, ty.clone()).unwrap())
            .into();
        (0..self.below(4)).for_each(|_| self.grow());
        for _ in 0..2 {
            let result = self.operand(ty);
            self.case.graph.add_output(None, result);
        }
        self.depth -= 1;
        self.values = outer.1;
        std::mem::replace(&mut self.case.graph, outer.0)
    }

    fn region(&mut self, x: ValueId) -> Result<ValueId> {
        if self.depth == 2 {
            return Ok(x);
        }
        let ty = self.ty(x);
        let (mut operands, mut regions) = (vec![x, self.operand(&ty)], vec![self.body(&ty)]);
        let mut op = Op::Repeat(Loop::times(self.below(4)));
        if self.below(2) == 0 {
            op = Op::If;
            operands.insert(0, self.leaf(&TensorType::new(DType::Bool, []), 0, 2));
            regions.push(self.body(&ty));
        }
        let results = self.b().node(op, &operands, regions)?.to_vec();
        self.values.push(results[0]);
        Ok(results[1])
    }

    /// A loop that carries one or two values, and a budget. The data gives the first budget, and
    /// what each round takes from it, which is at least 1.
    fn while_loop(&mut self, x: ValueId) -> Result<ValueId> {
        if self.depth == 2 {
            return Ok(x);
        }
        let (ty, changing) = (self.ty(x), 1 + self.below(2));
        let (values, body) = ([x, self.operand(&ty)], self.body(&ty));
        let flag_shape = vec![1; self.below(3)];
        let b = &mut self.b();
        let budget = digest(b, x, 5)?;
        let (first, carried) =
            (b.with(BinaryOp::Greater, budget, 0)?, [&[budget], &values[..changing]].concat());
        let results = b.repeat_while(first, &carried, &values[changing..], |b, round| {
            let next = b.inline(&body, &[&round.carried[1..], round.fixed].concat())?;
            let extra = digest(b, next[1], 2)?;
            let left = b.sub(round.carried[0], extra)?;
            let left = b.with(BinaryOp::Sub, left, 1)?;
            let more = b.with(BinaryOp::Greater, left, 0)?;
            Ok((b.reshape(more, &flag_shape)?, [&[left], &next[..changing]].concat()))
        })?;
        self.values.extend(&results[..changing]);
        Ok(results[changing])
    }

    /// Returns the last few values, and updates some of the weights that are no indices or flags.
    fn finish(mut self) -> Case {
        let graph = &mut self.case.graph;
        self.values
            .iter()
            .rev()
            .step_by(2)
            .take(4)
            .for_each(|&value| graph.add_output(None, value));
        let buffers: Vec<_> = graph
            .inputs()
            .iter()
            .filter(|i| i.kind == InputKind::Buffer)
            .map(|i| i.value)
            .collect();
        for buffer in buffers.into_iter().step_by(2) {
            let ty = self.ty(buffer);
            let same = self.values.iter().rev().find(|&&value| self.ty(value) == ty).copied();
            let reversed =
                self.b().view(buffer, ViewOp::Reverse((0..ty.rank()).collect())).unwrap();
            self.b().node(Op::VarUpdate, &[buffer, same.unwrap_or(reversed)], Vec::new()).unwrap();
        }
        self.case
    }
}
