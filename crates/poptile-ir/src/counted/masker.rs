//! The walk over a rule's two graphs, which builds the masked form of each op.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use poptile_graph::{DType, Result, Scalar, Tensor, ValueId};

use super::matching::{Matching, graph_at, no_masked_form};
use super::padded::{Count, Padded, filled, present};
use super::size::Size;
use crate::BinaryOp::{Less, Max};
use crate::{Builder, Graph, Op};

/// Builds something on static operands, for the first or the second run.
pub(super) type Twice<'a> = dyn Fn(&mut Builder, &[ValueId], usize) -> Result<Vec<ValueId>> + 'a;

/// One op, as both runs have it.
pub(super) struct Step<'a> {
    pub ops: [&'a Op; 2],
    pub operands: &'a [Padded],
    /// The shape of each result.
    pub shapes: Vec<[&'a [usize]; 2]>,
}

impl Step<'_> {
    pub fn values(&self) -> Vec<ValueId> {
        self.operands.iter().map(|x| x.value).collect()
    }
}

pub(super) struct Masker<'a> {
    pub counts: &'a [Count],
    pub matching: &'a Matching,
    /// The counted sizes so far. A new one is recognised as a formula of these.
    known: Vec<Size>,
    /// Those that have been built on the tiles.
    built: HashMap<Size, ValueId>,
    masks: HashMap<(Vec<Size>, Vec<usize>), Option<ValueId>>,
}

impl<'a> Masker<'a> {
    pub fn new(
        counts: &'a [Count],
        matching: &'a Matching,
        sizes: impl Iterator<Item = Size>,
    ) -> Masker<'a> {
        let (known, built, masks) = Default::default();
        let mut masker = Masker { counts, matching, known, built, masks };
        sizes.for_each(|size| masker.learn(&size));
        masker
    }

    /// Adds the masked form of what `rule` builds.
    pub fn run(
        &mut self,
        b: &mut Builder,
        operands: &[Padded],
        rule: &Twice,
    ) -> Result<Vec<Padded>> {
        let [first, second] = &self.graphs(b, operands, rule)?;
        if !are_alike(first, second) {
            return Err(no_masked_form());
        }
        let inputs = first.inputs().iter().map(|input| input.value);
        let mut values: HashMap<_, _> = inputs.zip(operands.iter().cloned()).collect();
        let pairs = first.nodes().iter().zip(second.nodes()).zip(first.live_nodes());
        for ((node, twin), _) in pairs.filter(|(_, is_live)| *is_live) {
            let operands = &node.operands.iter().map(|x| values[x].clone()).collect::<Vec<_>>();
            let shapes = |&x| [first, second].map(|graph| &graph.ty(x).shape[..]);
            let shapes = node.results.iter().map(shapes).collect();
            let step = Step { ops: [&node.op, &twin.op], operands, shapes };
            let hasher = RandomState::new();
            let is_static = node.op == twin.op
                && !operands.iter().any(Padded::is_counted)
                && hasher.hash_one(&node.regions) == hasher.hash_one(&twin.regions);
            let results = if is_static {
                let results =
                    b.node(node.op.clone(), &step.values(), node.regions.clone())?.to_vec();
                results.into_iter().map(|x| Padded::whole(b, x)).collect()
            } else {
                self.step(b, &step)?
            };
            for (&old, new) in node.results.iter().zip(results) {
                // The capacity of a size may be too small for the op, where its samples are not.
                if b.shape(new.value) != self.capacities(&new.sizes) {
                    return Err(no_masked_form());
                }
                new.sizes.iter().for_each(|size| self.learn(size));
                values.insert(old, new);
            }
        }
        Ok(first.outputs().iter().map(|output| values[&output.value].clone()).collect())
    }

    pub fn graphs(&self, b: &Builder, operands: &[Padded], rule: &Twice) -> Result<[Graph; 2]> {
        let graph = |run: usize| {
            graph_at(b, operands, &self.matching.samples[run], |b, inputs| rule(b, inputs, run))
        };
        Ok([graph(0)?, graph(1)?])
    }

    fn step(&mut self, b: &mut Builder, step: &Step) -> Result<Vec<Padded>> {
        match step.ops {
            [Op::Constant(first), Op::Constant(second)] => {
                let number = self.number(b, [first, second])?;
                Ok(vec![Padded::whole(b, number)])
            }
            [Op::Core(first), Op::Core(second)] => Ok(vec![self.core(b, step, [first, second])?]),
            [Op::Composite(first), Op::Composite(second)] => {
                self.composite(b, step, [first, second])
            }
            [Op::Check { message }, _] => {
                let flag = self.filled(b, &step.operands[0], false)?;
                b.check(flag, &self.matching.without_samples(message)).map(|()| Vec::new())
            }
            [Op::Objective, _] => self.kept(b, step, 0),
            _ => Err(no_masked_form()),
        }
    }

    /// The op as it is, with `fill` in the padding of all its operands.
    pub fn kept(
        &mut self,
        b: &mut Builder,
        step: &Step,
        fill: impl Into<Scalar> + Copy,
    ) -> Result<Vec<Padded>> {
        let operands = step.operands.iter().map(|x| self.filled(b, x, fill));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        self.rebuilt(b, step, step.ops[0].clone(), &operands)
    }

    /// Adds `op` in place of the step's.
    pub fn rebuilt(
        &mut self,
        b: &mut Builder,
        step: &Step,
        op: impl Into<Op>,
        operands: &[ValueId],
    ) -> Result<Vec<Padded>> {
        let results = b.node(op.into(), operands, Vec::new())?.to_vec();
        let padded = |(value, &shapes)| Ok(Padded { value, sizes: self.sizes(b, shapes)? });
        results.into_iter().zip(&step.shapes).map(padded).collect()
    }

    /// `x` with `fill` in its padding.
    pub fn filled(
        &mut self,
        b: &mut Builder,
        x: &Padded,
        fill: impl Into<Scalar>,
    ) -> Result<ValueId> {
        let is_present = self.present(b, x, &x.axes())?;
        is_present.map_or(Ok(x.value), |flags| filled(b, x.value, flags, fill.into()))
    }

    /// Where `x` has no padding along these counted `axes`.
    pub fn present(
        &mut self,
        b: &mut Builder,
        x: &Padded,
        axes: &[usize],
    ) -> Result<Option<ValueId>> {
        let key = (x.sizes.clone(), axes.to_vec());
        if let Some(&mask) = self.masks.get(&key) {
            return Ok(mask);
        }
        let lengths = axes.iter().map(|&axis| Ok((axis, self.build(b, &x.sizes[axis])?)));
        let lengths = lengths.collect::<Result<Vec<_>>>()?;
        let mask = present(b, x.value, &lengths)?;
        self.masks.insert(key, mask);
        Ok(mask)
    }

    pub fn build(&mut self, b: &mut Builder, size: &Size) -> Result<ValueId> {
        if let Some(&value) = self.built.get(size) {
            return Ok(value);
        }
        let value = size.build(b, self.counts)?;
        self.built.insert(size.clone(), value);
        Ok(value)
    }

    pub fn capacities(&self, sizes: &[Size]) -> Vec<usize> {
        sizes.iter().map(|size| size.capacity(self.counts)).collect()
    }

    /// Fails the call if `size` is negative.
    pub fn require(&mut self, b: &mut Builder, size: &Size) -> Result<()> {
        if !size.may_be_negative() {
            return Ok(());
        }
        let value = self.build(b, size)?;
        let is_short = b.with(Less, value, 0)?;
        b.check(is_short, "the data leaves too few elements on an axis")
    }

    /// The sizes of a result that has these shapes in the two runs.
    pub fn sizes(&mut self, b: &mut Builder, shapes: [&[usize]; 2]) -> Result<Vec<Size>> {
        shapes[0]
            .iter()
            .zip(shapes[1])
            .map(|(&first, &second)| self.size(b, [first, second]))
            .collect()
    }

    /// The size that has these samples. The call fails if it is negative.
    pub fn size(&mut self, b: &mut Builder, samples: [usize; 2]) -> Result<Size> {
        let size = self.recognise(samples).ok_or_else(no_masked_form)?;
        if !self.known.contains(&size) {
            self.require(b, &size)?;
            self.learn(&size);
        }
        Ok(size)
    }

    pub fn recognise(&self, samples: [usize; 2]) -> Option<Size> {
        if samples[0] == samples[1] {
            return Some(samples[0].into());
        }
        let is_it = |size: &Size| self.samples(size) == samples.map(|sample| sample as i64);
        let numbers = samples.map(|sample| sample as f64);
        self.known.iter().cloned().chain(self.guesses(numbers)).find(|x| is_it(x) && x.grows())
    }

    pub fn samples(&self, size: &Size) -> [i64; 2] {
        self.matching.samples.each_ref().map(|numbers| size.signed_at(|count| numbers[count]))
    }

    pub fn learn(&mut self, size: &Size) {
        if size.is_counted() && !self.known.contains(size) {
            self.known.push(size.clone());
        }
    }

    /// Formulas `k·x + c` that come near these samples, where `x` is a known size or a product of two.
    /// Any two points lie on a line, so it counts only if `k` is whole and `c` is less than `x`.
    fn guesses(&self, [first, second]: [f64; 2]) -> impl Iterator<Item = Size> {
        let products = self.known.iter().flat_map(|x| self.known.iter().map(|y| x.times(y)));
        self.known.iter().cloned().chain(products).flat_map(move |x| {
            let [low, high] = self.samples(&x).map(|sample| sample as f64);
            // A float may be too coarse to show `c`.
            let (ratio, slope) = ((first / low).round(), ((second - first) / (high - low)).round());
            let lines = [(ratio, 0.0), (slope, first - slope * low)];
            let lines = lines.into_iter().filter(move |&(k, c)| k != 0.0 && c.abs() < low);
            lines.map(move |(k, c)| x.times(&Size::number(k as i64)).plus(&Size::number(c as i64)))
        })
    }

    /// A constant that depends on the counts, as the divisor of a mean does.
    fn number(&mut self, b: &mut Builder, constants: [&Tensor; 2]) -> Result<ValueId> {
        let ty = constants[0].ty();
        let only = |x: &Tensor| x.scalars().next().filter(|_| x.ty() == ty && ty.elements() == 1);
        let [Some(first), Some(second)] = constants.map(only) else { return Err(no_masked_form()) };
        let is_it = |size: &Size| {
            self.samples(size).map(|x| Scalar::Int(x).cast(ty.dtype)) == [first, second]
        };
        let size = self.guesses([first, second].map(Scalar::to_f64)).find(is_it);
        let size = size.ok_or_else(no_masked_form)?;
        let mut value = self.build(b, &size)?;
        if size.may_be_negative() && size.grows() {
            // Like the degrees of freedom of a variance, it is a number of elements.
            value = b.with(Max, value, 0)?;
        }
        let value = b.cast(value, ty.dtype)?;
        b.reshape(value, &ty.shape)
    }

    /// What is put in padding that an op computes with. Every function of one operand is finite there.
    pub fn harmless(dtype: DType) -> Scalar {
        if dtype.part().is_float() { 0.5.into() } else { 1.into() }
    }
}

/// Whether two graphs have the same nodes, connected in the same way, but for sizes and attributes.
pub(super) fn are_alike(first: &Graph, second: &Graph) -> bool {
    let kind = |graph: &Graph, x| (graph.ty(x).dtype, graph.ty(x).rank());
    let outputs = |graph: &Graph| Vec::from_iter(graph.outputs().iter().map(|x| x.value));
    first.nodes().len() == second.nodes().len()
        && outputs(first) == outputs(second)
        && first.nodes().iter().zip(second.nodes()).all(|(node, twin)| {
            node.op.text_name() == twin.op.text_name()
                && (&node.operands, &node.results) == (&twin.operands, &twin.results)
                && node.results.iter().all(|&x| kind(first, x) == kind(second, x))
        })
}
