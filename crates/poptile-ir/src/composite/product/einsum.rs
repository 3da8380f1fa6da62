//! Einstein summation, as transposes and batched products.

use std::collections::BTreeMap;

use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure, invalid};

use crate::{Builder, CoreOp, ReduceOp};

/// The name of an axis.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One of those under an ellipsis, counted from the last.
    Unnamed(usize),
    Letter(char),
}

/// An operand, or a product of some, with a label for each axis.
struct Term {
    value: ValueId,
    labels: Vec<Label>,
}

type Sizes = BTreeMap<Label, usize>;

pub(super) fn einsum(
    b: &mut Builder,
    x: &[ValueId],
    equation: String,
    path: Vec<usize>,
) -> Result<ValueId> {
    let dtype = b.dtype(x[0]);
    ensure!(x.iter().all(|&x| b.dtype(x) == dtype), "the operands must have one dtype");
    ensure!(path.is_empty() || path.len() == 2 * (x.len() - 1), "the path has the wrong length");
    let (inputs, output) = parse(&x.iter().map(|&x| b.ty(x)).collect::<Vec<_>>(), &equation)?;
    let terms: Vec<_> =
        x.iter().zip(inputs).map(|(&value, labels)| Term { value, labels }).collect();
    let sizes = sizes(b, &terms)?;
    let mut terms: Vec<_> =
        terms.into_iter().map(|term| term.simplified(b)).collect::<Result<_>>()?;

    let mut pairs = path.chunks(2);
    while terms.len() > 1 {
        let (i, j) = pairs.next().map_or((0, 1), |pair| (pair[0], pair[1]));
        ensure!(i != j && i.max(j) < terms.len(), "the path cannot join operands {i} and {j}");
        let (right, left) = (terms.remove(i.max(j)), terms.remove(i.min(j)));
        let others = terms.iter().flat_map(|term| &term.labels);
        let needed: Vec<_> = others.chain(&output).copied().collect();
        let product = multiply(b, left, right, &needed, &sizes)?;
        terms.insert(if path.is_empty() { 0 } else { terms.len() }, product);
    }
    let last = terms.remove(0).summed(b, |label| output.contains(label))?;
    let result = last.arranged(b, &output, &shape_of(&output, &sizes))?;
    if dtype.is_float() { b.cast(result, dtype) } else { Ok(result) }
}

/// If an `Einsum` of this one operand sums nothing: for each axis of the result, the operand's axes
/// that it runs along. Several make a diagonal.
pub fn einsum_view_axes(operand: &TensorType, equation: &str) -> Result<Option<Vec<Vec<usize>>>> {
    let (inputs, output) = parse(&[operand], equation)?;
    let axes = |label: &Label| (0..operand.rank()).filter(|&at| inputs[0][at] == *label).collect();
    let sums_nothing = inputs[0].iter().all(|label| output.contains(label));
    Ok(sums_nothing.then(|| output.iter().map(axes).collect()))
}

/// The labels of each operand, and those of the result.
fn parse(x: &[&TensorType], equation: &str) -> Result<(Vec<Vec<Label>>, Vec<Label>)> {
    let equation = &equation.replace(' ', "")[..];
    let (inputs, output) =
        equation.split_once("->").map_or((equation, None), |(i, o)| (i, Some(o)));
    let count = inputs.split(',').count();
    ensure!(count == x.len(), "the equation has {count} operands, but {} are given", x.len());
    let (mut terms, mut unnamed) = (Vec::new(), 0);
    for (text, ty) in inputs.split(',').zip(x) {
        let rest = ty.rank().saturating_sub(text.replace("...", "").len());
        let labels = labels(text, rest)?;
        ensure!(labels.len() == ty.rank(), "the subscripts `{text}` do not suit {ty}");
        unnamed = unnamed.max(rest);
        terms.push(labels);
    }
    let uses = |label: &Label| terms.iter().flatten().filter(|&l| l == label).count();
    let output = match output {
        Some(text) => {
            let output = labels(text, unnamed)?;
            let suits = |(at, label)| uses(label) > 0 && !output[..at].contains(label);
            ensure!(
                output.iter().enumerate().all(suits),
                "the subscripts `{text}` must differ, and each must be an operand's"
            );
            output
        }
        None => {
            let letters = ('A'..='Z').chain('a'..='z').map(Label::Letter);
            labels("...", unnamed)?.into_iter().chain(letters.filter(|l| uses(l) == 1)).collect()
        }
    };
    Ok((terms, output))
}

/// The labels of `text`, in which an ellipsis stands for `unnamed` axes.
fn labels(text: &str, unnamed: usize) -> Result<Vec<Label>> {
    let (before, after, unnamed) =
        text.split_once("...").map_or((text, "", 0), |(before, after)| (before, after, unnamed));
    let letter = |c: char| {
        ensure!(c.is_ascii_alphabetic(), "the subscripts `{text}` are not letters and one `...`");
        Ok(Label::Letter(c))
    };
    let middle = (0..unnamed).rev().map(|back| Ok(Label::Unnamed(back)));
    before.chars().map(letter).chain(middle).chain(after.chars().map(letter)).collect()
}

fn sizes(b: &Builder, terms: &[Term]) -> Result<Sizes> {
    let mut sizes = Sizes::new();
    for term in terms {
        for (&label, &size) in term.labels.iter().zip(&b.ty(term.value).shape) {
            let known = sizes.entry(label).or_insert(1);
            if *known == 1 {
                *known = size;
            } else if size != 1 && size != *known {
                return Err(invalid!("axes of sizes {known} and {size} have one subscript"));
            }
        }
    }
    Ok(sizes)
}

fn shape_of(labels: &[Label], sizes: &Sizes) -> Vec<usize> {
    labels.iter().map(|label| sizes[label]).collect()
}

/// The product of two terms, summed over the labels that are not `needed`.
fn multiply(
    b: &mut Builder,
    left: Term,
    right: Term,
    needed: &[Label],
    sizes: &Sizes,
) -> Result<Term> {
    let mut left = left.summed(b, |l| needed.contains(l) || right.labels.contains(l))?;
    let mut right = right.summed(b, |l| needed.contains(l) || left.labels.contains(l))?;
    let dtypes = [b.dtype(left.value), b.dtype(right.value)];
    let wider = if dtypes[0].size() > dtypes[1].size() { dtypes[0] } else { dtypes[1] };
    (left.value, right.value) = (b.cast(left.value, wider)?, b.cast(right.value, wider)?);

    let split = |labels: &[Label], by: &[Label]| -> (Vec<Label>, Vec<Label>) {
        labels.iter().partition(|label| by.contains(label))
    };
    let (shared, rows) = split(&left.labels, &right.labels);
    let (batch, inner) = split(&shared, needed);
    let columns = split(&right.labels, &shared).1;
    let labels = [&batch[..], &rows, &columns].concat();
    let shape = shape_of(&labels, sizes);
    TensorType::new(wider, shape.clone()).check_limits()?;
    let [g, m, k, n] = [&batch, &rows, &inner, &columns]
        .map(|labels| shape_of(labels, sizes).into_iter().product::<usize>());

    let left = left.arranged(b, &[&batch[..], &rows, &inner].concat(), &[g, m, k])?;
    let right = right.arranged(b, &[&batch[..], &inner, &columns].concat(), &[g, k, n])?;
    let product = if inner.is_empty() {
        let (left, right) = (b.widen(left)?, b.widen(right)?);
        b.mul(left, right)?
    } else {
        b.op(CoreOp::Dot, &[left, right])?
    };
    let product = if wider.part().is_float() { product } else { b.cast(product, wider)? };
    Ok(Term { value: b.reshape(product, &shape)?, labels })
}

impl Term {
    /// With the diagonal for each repeated label, and without the axes of size 1.
    fn simplified(mut self, b: &mut Builder) -> Result<Term> {
        while let Some((first, second)) = self.repetition() {
            let others = (0..self.labels.len()).filter(|axis| ![first, second].contains(axis));
            let order: Vec<_> = [first, second].into_iter().chain(others).collect();
            let moved = b.transpose(self.value, &order)?;
            let shape = b.shape(moved);
            let size = shape[0];
            ensure!(size == shape[1], "a repeated subscript has sizes {size} and {}", shape[1]);
            let flat = b.reshape(moved, &[&[size * size], &shape[2..]].concat())?;
            self.value = b.slice(flat, 0, Range { start: 0, size, step: size + 1 })?;
            self.labels = order[1..].iter().map(|&axis| self.labels[axis]).collect();
        }
        let axes = self.labels.into_iter().zip(b.shape(self.value));
        let (labels, shape): (_, Vec<_>) = axes.filter(|&(_, size)| size != 1).unzip();
        Ok(Term { value: b.reshape(self.value, &shape)?, labels })
    }

    /// Two axes with one label.
    fn repetition(&self) -> Option<(usize, usize)> {
        let earlier = |(axis, label)| Some((self.axis(label).filter(|&at| at < axis)?, axis));
        self.labels.iter().enumerate().find_map(earlier)
    }

    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|other| other == label)
    }

    /// Summed over every label that does not stay.
    fn summed(self, b: &mut Builder, stays: impl Fn(&Label) -> bool) -> Result<Term> {
        let axes: Vec<_> = (0..self.labels.len()).filter(|&at| !stays(&self.labels[at])).collect();
        if axes.is_empty() {
            return Ok(self);
        }
        let dtype = b.dtype(self.value);
        let x = b.cast(
            self.value,
            if dtype.part().is_float() { dtype.accumulator() } else { DType::I64 },
        )?;
        let total = b.reduce(ReduceOp::Sum, x, &axes)?;
        let kept = self.labels.into_iter().zip(b.shape(x)).filter(|(label, _)| stays(label));
        let (labels, shape): (_, Vec<_>) = kept.unzip();
        Ok(Term { value: b.reshape(total, &shape)?, labels })
    }

    /// The value with its axes in the order of `labels`, and then in `shape`.
    fn arranged(&self, b: &mut Builder, labels: &[Label], shape: &[usize]) -> Result<ValueId> {
        let order: Vec<_> = labels.iter().filter_map(|label| self.axis(label)).collect();
        let moved = b.transpose(self.value, &order)?;
        b.reshape(moved, shape)
    }
}
