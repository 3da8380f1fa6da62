//! The ops that read like the model, each defined by its expansion into core ops.
//!
//! The expansion is also the type rule: it is run on a scratch graph to infer the results. To add
//! an op, add an entry and a function to its family's file. Operands in brackets are optional.
//!
//! An op is the unit of rounding: for 16-bit floats it computes in `f32` and rounds once. Entries
//! marked `Float` or `Widened` get that from the table; those marked `Own` see to it themselves.
//!
//! An op is differentiated through its expansion, unless it owns a gradient rule. It should where
//! the expansion's derivative differs from PyTorch's at some point, or costs much more.

#[macro_use]
mod table;

mod activation;
mod annotation;
mod compaction;
mod complex;
mod convolution;
mod detection;
mod distance;
mod fourier;
mod gaussian;
mod indexing;
mod loss;
mod normalization;
mod ordering;
mod padding;
mod pooling;
mod product;
mod random;
mod recurrent;
mod reduction;
mod resampling;
mod solver;
mod special;

use poptile_graph::{
    Argument, Arguments, InputKind, Location, Result, TensorType, ValueId, ensure,
};

use self::table::{Entry, Precision};
use crate::{Backward, Builder, Graph, Op};

macro_rules! families {
    ($($module:ident::$family:ident,)*) => {
        $(pub use self::$module::*;)*

        /// An op that expands to core ops.
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs, reason = "each variant is the family of that name")]
        pub enum Composite {
            $($family($family),)*
        }

        impl Composite {
            fn entry(&self) -> &dyn Entry {
                match self { $(Composite::$family(op) => op,)* }
            }

            pub(crate) fn names() -> Vec<&'static str> {
                [$($family::NAMES),*].concat()
            }

            pub(crate) fn parse(name: &str, arguments: &mut Arguments) -> Result<Option<Self>> {
                $(if let Some(op) = $family::parse(name, arguments)? {
                    return Ok(Some(Composite::$family(op)));
                })*
                Ok(None)
            }
        }

        $(impl From<$family> for Op {
            fn from(op: $family) -> Op {
                Op::Composite(Composite::$family(op))
            }
        })*
    };
}

families! {
    activation::Activation,
    annotation::Annotation,
    compaction::Compaction,
    complex::Complex,
    convolution::Convolution,
    detection::Detection,
    distance::Distance,
    fourier::Fourier,
    indexing::Indexing,
    loss::Loss,
    normalization::Normalization,
    ordering::Ordering,
    padding::Padding,
    pooling::Pooling,
    product::Product,
    random::Random,
    recurrent::Recurrent,
    reduction::Reduction,
    resampling::Resampling,
    solver::Solver,
    special::Special,
}

impl Composite {
    /// The name in stage text.
    pub fn name(&self) -> &'static str {
        self.entry().name()
    }

    pub(crate) fn attributes(&self) -> Vec<Argument> {
        self.entry().attributes()
    }

    /// Adds what this op stands for. That may hold simpler composites.
    pub fn expand(&self, b: &mut Builder, operands: &[ValueId]) -> Result<Vec<ValueId>> {
        let (counts, precision) = self.entry().traits();
        ensure!(counts.contains(&operands.len()), "cannot take {} operands", operands.len());
        if precision == Precision::Own {
            return self.entry().formula(b, operands);
        }
        let dtype = b.dtype(operands[0]);
        ensure!(dtype.is_float() || precision != Precision::Float, "is not defined for {dtype}");
        let widened: Vec<_> = operands.iter().map(|&x| b.widen(x)).collect::<Result<_>>()?;
        let results = self.entry().formula(b, &widened)?;
        // Indices and counts among the results keep their dtype.
        let round = |x| if b.dtype(x) == dtype.accumulator() { b.cast(x, dtype) } else { Ok(x) };
        results.into_iter().map(round).collect()
    }

    /// Whether it has a gradient rule. If not, its expansion is differentiated.
    pub fn owns_gradient(&self) -> bool {
        self.entry().owns_gradient()
    }

    /// The op's own gradient rule, which computes in `f32` if the expansion does.
    pub fn gradient(&self, b: &mut Builder, backward: &Backward) -> Result<Vec<Option<ValueId>>> {
        match self.entry().traits() {
            (_, Precision::Own) => self.entry().gradient(b, backward),
            _ => {
                let widened = backward.widened(b)?;
                self.entry().gradient(b, &widened)
            }
        }
    }

    pub(crate) fn infer(&self, operands: &[&TensorType]) -> Result<Vec<TensorType>> {
        let mut scratch = Graph::default();
        let input = |ty: &&TensorType| scratch.add_input("", InputKind::Data, (*ty).clone());
        let inputs: Vec<_> = operands.iter().map(input).collect::<Result<_>>()?;
        let results = self.expand(&mut Builder::new(&mut scratch, Location::default()), &inputs)?;
        Ok(scratch.types(&results).into_iter().cloned().collect())
    }
}

/// A vector of one value per channel, shaped to broadcast along axis 1 of `x`.
pub(crate) fn per_channel(b: &mut Builder, vector: ValueId, x: ValueId) -> Result<ValueId> {
    let channels = b.size(x, 1)?;
    let given = b.ty(vector);
    ensure!(given.shape == [channels], "{given} is not one value for each of {channels} channels");
    b.along(vector, x, 1)
}
