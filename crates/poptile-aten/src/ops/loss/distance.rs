//! Distances between tensors, and between their rows.

use poptile_graph::{Result, Scalar, ValueId, ensure, invalid};
use poptile_ir::Builder;
use poptile_ir::composite::Distance;

use super::norm::norm;
use super::{floats, promoted};
use crate::ops::Aliasing::RowMajor;
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("dist(Tensor self, Tensor other, Scalar p=2)", |b, a| {
        let x = promoted(b, a, &["self", "other"])?;
        let difference = b.sub(x[0], x[1])?;
        norm(b, difference, (0..b.ty(difference).rank()).collect(), false, a.get("p")?)
    }),
    op(
        "pairwise_distance(Tensor x1, Tensor x2, float p=2.0, float eps=1e-6, bool keepdim=False)",
        |b, a| {
            let (order, epsilon, keep) = (a.real("p")?, a.real("eps")?, a.get("keepdim")?);
            let operands = floats(b, a, &["x1", "x2"])?;
            b.op(Distance::PairwiseDistance { order, epsilon, keep }, &operands)
        },
    ),
    op("cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-8)", cosine_similarity),
    op("cdist(Tensor x1, Tensor x2, float p=2.0, int? compute_mode=None)", cross).with(RowMajor),
    op("_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode)", cross).with(RowMajor),
    op("_euclidean_dist(Tensor x1, Tensor x2)", |b, a| {
        b.op(Distance::EuclideanDistance, &[a.this()?, a.tensor("x2")?])
    })
    .with(RowMajor),
    op("pdist(Tensor self, float p=2.0)", condensed),
    op("_pdist_forward(Tensor self, float p=2.0)", condensed),
];

/// With more rows than this, PyTorch finds Euclidean distances by a matrix product.
const MOST_EXACT_ROWS: usize = 25;

fn order(a: &Args) -> Result<Scalar> {
    ensure!(a.get::<f64>("p")? >= 0.0, "`p` must not be negative");
    a.real("p")
}

fn cosine_similarity(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let mut x = promoted(b, a, &["x1", "x2"])?;
    let rank = b.ty(x[0]).rank().max(b.ty(x[1]).rank());
    if rank == 0 {
        x[0] = b.reshape(x[0], &[1])?;
    }
    let (axis, epsilon) = (a.axis("dim", rank.max(1))?, a.real("eps")?);
    b.op(Distance::CosineSimilarity { axis, epsilon }, &x)
}

fn cross(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, order) = ([a.this()?, a.tensor("x2")?], order(a)?);
    let is_large = |&x: &ValueId| b.ty(x).shape.iter().nth_back(1) > Some(&MOST_EXACT_ROWS);
    let prefers_product = match a.get::<Option<i64>>("compute_mode")?.unwrap_or(0) {
        0 => x.iter().any(is_large),
        1 => true,
        2 => false,
        other => return Err(invalid!("there is no `compute_mode` {other}")),
    };
    if prefers_product && order.to_f64() == 2.0 {
        b.op(Distance::EuclideanDistance, &x)
    } else {
        b.op(Distance::CrossDistance { order }, &x)
    }
}

fn condensed(b: &mut Builder, a: &Args) -> Result<ValueId> {
    b.op(Distance::CondensedDistance { order: order(a)? }, &[a.this()?])
}
