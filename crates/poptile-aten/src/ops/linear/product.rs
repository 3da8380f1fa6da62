//! Products of matrices and vectors.

use poptile_graph::{DType, Result, Scalar, TensorType, ValueId, ensure, invalid, unsupported};
use poptile_ir::BinaryOp::{Equal, Mul};
use poptile_ir::composite::{Annotation, Product};
use poptile_ir::{Builder, CoreOp, ReduceOp};

use super::contraction::einsum;
use crate::ops::Aliasing::{AnyLayout, RowMajor};
use crate::ops::pointwise::marks::{kept_wide, regardless};
use crate::ops::promotion::{Operand, can_cast, dtype_of, promote, unify, widened};
use crate::ops::shape::assembly::diagonal_mask;
use crate::ops::shape::view::unsqueeze;
use crate::ops::solvers::inverse;
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("linear(Tensor input, Tensor weight, Tensor? bias=None)", |b, a| {
        let operands = [a.this()?, a.tensor("weight")?].into_iter().chain(a.optional("bias")?);
        b.op(Product::Linear, &operands.collect::<Vec<_>>())
    })
    .with(RowMajor),
    op("matmul(Tensor self, Tensor other)", matmul).with(RowMajor),
    op("linalg_matmul(Tensor self, Tensor other)", matmul).with(RowMajor),
    op("mm(Tensor self, Tensor mat2)", |b, a| product(b, a, [("self", 2), ("mat2", 2)]))
        .with(RowMajor),
    op("bmm(Tensor self, Tensor mat2)", |b, a| product(b, a, [("self", 3), ("mat2", 3)]))
        .with(RowMajor),
    op("mv(Tensor self, Tensor vec)", |b, a| product(b, a, [("self", 2), ("vec", 1)])),
    op("dot(Tensor self, Tensor tensor)", |b, a| product(b, a, [("self", 1), ("tensor", 1)])),
    op("vdot(Tensor self, Tensor other)", |b, a| {
        let [x, y] = factors(b, a, [("self", 1), ("other", 1)])?;
        let conjugate = b.conjugate(x)?;
        b.op(Product::MatMul, &[conjugate, y])
    }),
    op("outer(Tensor self, Tensor vec2)", outer),
    op("ger(Tensor self, Tensor vec2)", outer),
    op("addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1)", |b, a| {
        add_product(b, a, [("mat1", 2), ("mat2", 2)])
    })
    .with(RowMajor),
    op("addmv(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1)", |b, a| {
        add_product(b, a, [("mat", 2), ("vec", 1)])
    }),
    op(
        "baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1)",
        |b, a| add_product(b, a, [("batch1", 3), ("batch2", 3)]),
    )
    .with(RowMajor),
    op(
        "addbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1)",
        add_summed_products,
    )
    .with(RowMajor),
    op("addr(Tensor self, Tensor vec1, Tensor vec2, *, Scalar beta=1, Scalar alpha=1)", add_outer)
        .with(AnyLayout),
    op("linalg_multi_dot(Tensor[] tensors)", |b, a| {
        let tensors = a.tensors("tensors")?;
        ensure!(tensors.len() >= 2, "takes at least two tensors");
        chain(b, &tensors)
    })
    .with(RowMajor),
    op("chain_matmul(Tensor[] matrices)", |b, a| {
        let matrices = a.tensors("matrices")?;
        ensure!(matrices.iter().all(|&x| b.ty(x).rank() == 2), "takes only matrices");
        chain(b, &matrices)
    })
    .with(AnyLayout),
    op("matrix_power(Tensor self, int n)", power).with(AnyLayout),
    op("linalg_matrix_power(Tensor self, int n)", power).with(AnyLayout),
];

/// The most matrices in a chain, whose best order takes cubic time to find.
const LONGEST_CHAIN: usize = 256;

/// With fewer multiplications in each product, PyTorch's `baddbmm` uses a loop of its own.
const LEAST_BATCHED_BLAS: usize = 400;

/// The names of two arguments, each with the rank that it must have.
type Factors = [(&'static str, usize); 2];

fn factors(b: &Builder, a: &Args, names: Factors) -> Result<[ValueId; 2]> {
    let factor = |(name, rank): (&str, usize)| {
        let x = a.tensor(name)?;
        ensure!(b.ty(x).rank() == rank, "`{name}` is {}, but must have {rank} axes", b.ty(x));
        Ok(x)
    };
    let (x, y) = (factor(names[0])?, factor(names[1])?);
    let suits = b.ty(x).rank() < 3 || b.size(x, 0)? == b.size(y, 0)?;
    ensure!(suits, "{} and {} are batches of different sizes", b.ty(x), b.ty(y));
    Ok([x, y])
}

fn matmul(b: &mut Builder, a: &Args) -> Result<ValueId> {
    b.op(Product::MatMul, &[a.this()?, a.tensor("other")?])
}

fn product(b: &mut Builder, a: &Args, names: Factors) -> Result<ValueId> {
    b.op(Product::MatMul, &factors(b, a, names)?)
}

fn outer(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let [x, y] = factors(b, a, [("self", 1), ("vec2", 1)])?;
    let column = unsqueeze(b, x, 1)?;
    let [x, y] = unify(b, [column, y].map(Operand::Tensor))?;
    b.mul(x, y)
}

fn add_product(b: &mut Builder, a: &Args, names: Factors) -> Result<ValueId> {
    let (bias, [x, y]) = (a.this()?, factors(b, a, names)?);
    let is_plain = a.get::<f64>("beta")? == 1.0 && a.get::<f64>("alpha")? == 1.0;
    if is_plain && b.ty(y).rank() == 2 && b.dtype(x) != b.dtype(x).accumulator() {
        // `Linear` adds the bias before it rounds.
        let weight = b.transpose(y, &[1, 0])?;
        return b.op(Product::Linear, &[x, weight, bias]);
    }
    if scales_narrow_sums(b, a, x)? {
        let shape = [&b.shape(x)[..b.ty(x).rank() - 1], &b.shape(y)[b.ty(x).rank() - 1..]].concat();
        let y = if b.ty(y).rank() == 1 { unsqueeze(b, y, 1)? } else { y };
        let mut batch = |it| if b.ty(it).rank() == 2 { unsqueeze(b, it, 0) } else { Ok(it) };
        let operands = [batch(x)?, batch(y)?];
        let sums = b.op(CoreOp::Dot, &operands)?;
        let sums = b.reshape(sums, &shape)?;
        return rounded_sum(b, a, sums, b.dtype(x));
    }
    let product = b.op(Product::MatMul, &[x, y])?;
    let is_small_batch = matches!(b.shape(x)[..], [_, rows, inner]
        if (rows * inner).saturating_mul(b.size(y, 2)?) < LEAST_BATCHED_BLAS);
    let product = if is_small_batch { product } else { as_in_blas(b, a, product)? };
    scaled_sum(b, a, bias, product)
}

fn add_summed_products(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let [x, y] = factors(b, a, [("batch1", 3), ("batch2", 3)])?;
    ensure!(b.size(x, 2)? == b.size(y, 1)?, "cannot multiply {} by {}", b.ty(x), b.ty(y));
    if scales_narrow_sums(b, a, x)? {
        let each = b.op(CoreOp::Dot, &[x, y])?;
        let sums = b.reduce(ReduceOp::Sum, each, &[0])?;
        let sums = b.regroup(sums, 0..1, &[])?;
        return rounded_sum(b, a, sums, b.dtype(x));
    }
    let product = einsum(b, "bik,bkj->ij", &[x, y])?;
    let product = as_in_blas(b, a, product)?;
    scaled_sum(b, a, a.this()?, product)
}

/// Whether `alpha` scales a product of 16-bit floats, which might overflow if it were rounded first.
fn scales_narrow_sums(b: &Builder, a: &Args, x: ValueId) -> Result<bool> {
    Ok(b.dtype(x) != b.dtype(x).accumulator() && a.get::<f64>("alpha")?.abs() != 1.0)
}

/// [`scaled_sum`] of `sums` in the accumulator type of `dtype`, rounded once.
fn rounded_sum(b: &mut Builder, a: &Args, sums: ValueId, dtype: DType) -> Result<ValueId> {
    let bias = a.this()?;
    ensure!(b.dtype(bias) == dtype, "cannot add {} to a product of {dtype}", b.ty(bias));
    let bias = b.widen(bias)?;
    let sum = scaled_sum(b, a, bias, sums)?;
    b.cast(sum, dtype)
}

/// PyTorch gives products of `f32` and `f64` to BLAS, which reads neither factor if `alpha` is 0, so
/// not even a NaN counts. The factors still get their gradients.
fn as_in_blas(b: &mut Builder, a: &Args, product: ValueId) -> Result<ValueId> {
    if a.get::<f64>("alpha")? != 0.0 || !matches!(b.dtype(product), DType::F32 | DType::F64) {
        return Ok(product);
    }
    let zeros = b.zeros_like(product)?;
    b.op(Annotation::ReplaceValue, &[product, zeros])
}

fn add_outer(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (bias, [x, y]) = (a.this()?, factors(b, a, [("vec1", 1), ("vec2", 1)])?);
    let dtype = promote(b.dtype(bias), promote(b.dtype(x), b.dtype(y))?)?;
    for name in ["beta", "alpha"] {
        let given = dtype_of(a.get(name)?);
        let suits = if given == DType::Bool { dtype == given } else { can_cast(given, dtype) };
        ensure!(suits || given.is_integer(), "`{name}` does not suit a result of {dtype}");
    }
    let column = unsqueeze(b, x, 1)?;
    widened(b, [bias, column, y].map(Operand::Tensor), dtype, |b, [bias, x, y]| {
        let x = kept_wide(b, x)?;
        let product = b.mul(x, y)?;
        scaled_sum(b, a, bias, product)
    })
}

/// `beta · bias + alpha · product`. With a `beta` of 0, not even a NaN in `bias` counts.
fn scaled_sum(b: &mut Builder, a: &Args, bias: ValueId, product: ValueId) -> Result<ValueId> {
    let (beta, alpha): (Scalar, Scalar) = (a.get("beta")?, a.get("alpha")?);
    let dtype = b.dtype(product);
    ensure!(b.dtype(bias) == dtype, "cannot add {} to a product of {dtype}", b.ty(bias));
    let sum = widened(b, [bias, product].map(Operand::Tensor), dtype, |b, [bias, product]| {
        let mut scale = |x, by: Scalar| if by.to_f64() == 1.0 { Ok(x) } else { b.with(Mul, x, by) };
        let product = scale(product, alpha)?;
        if beta.to_f64() == 0.0 {
            return regardless(b, product, bias);
        }
        let bias = scale(bias, beta)?;
        b.add(product, bias)
    })?;
    ensure!(b.ty(sum) == b.ty(product), "{} is larger than the product", b.ty(bias));
    Ok(sum)
}

/// The product of matrices, in the order that takes the fewest multiplications. The first and the
/// last may be vectors.
fn chain(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let n = x.len();
    ensure!(n > 0, "takes at least one matrix");
    if n > LONGEST_CHAIN {
        return Err(unsupported!("a chain of more than {LONGEST_CHAIN} matrices is not supported"));
    }
    // Matrix `i` is `sizes[i]` by `sizes[i + 1]`.
    let mut sizes = vec![1.0; n + 1];
    for (i, &matrix) in x.iter().enumerate() {
        match b.ty(matrix).shape[..] {
            [rows, columns] => (sizes[i], sizes[i + 1]) = (rows as f64, columns as f64),
            [columns] if i == 0 => sizes[1] = columns as f64,
            [_] if i == n - 1 => {}
            _ => return Err(invalid!("{} is not a matrix", b.ty(matrix))),
        }
    }
    // For the matrices `i..=j`: the least cost, and the last matrix of the left factor.
    let mut best = vec![vec![(0.0, 0); n]; n];
    for (i, j) in (1..n).flat_map(|span| (span..n).map(move |j| (j - span, j))) {
        let cost =
            |k: usize| best[i][k].0 + best[k + 1][j].0 + sizes[i] * sizes[k + 1] * sizes[j + 1];
        let split = (i..j).min_by(|&k, &l| f64::total_cmp(&cost(k), &cost(l))).unwrap_or(i);
        best[i][j] = (cost(split), split);
    }
    multiply_span(b, x, &best, 0, n - 1)
}

fn multiply_span(
    b: &mut Builder,
    x: &[ValueId],
    best: &[Vec<(f64, usize)>],
    first: usize,
    last: usize,
) -> Result<ValueId> {
    if first == last {
        return Ok(x[first]);
    }
    let split = best[first][last].1;
    let left = multiply_span(b, x, best, first, split)?;
    let right = multiply_span(b, x, best, split + 1, last)?;
    b.op(Product::MatMul, &[left, right])
}

/// By repeated squaring.
fn power(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (mut square, n) = (a.this()?, a.get::<i64>("n")?);
    let ty = b.ty(square).clone();
    let size = ty.shape.last().copied().unwrap_or(0);
    ensure!(ty.shape.ends_with(&[size, size]), "{ty} is not a square matrix");
    if n < 0 {
        square = inverse(b, square)?;
    }
    let n = n.unsigned_abs();
    let mut result = None;
    for bit in 0..u64::BITS - n.leading_zeros() {
        if bit > 0 {
            square = b.op(Product::MatMul, &[square, square])?;
        }
        if n >> bit & 1 == 1 {
            result = Some(result.map_or(Ok(square), |x| b.op(Product::MatMul, &[x, square]))?);
        }
    }
    result.map_or_else(|| identity(b, &ty, size).and_then(|ones| regardless(b, ones, square)), Ok)
}

fn identity(b: &mut Builder, ty: &TensorType, size: usize) -> Result<ValueId> {
    let diagonal = diagonal_mask(b, [size, size], Equal, 0)?;
    let matrix = b.cast(diagonal, ty.dtype)?;
    b.broadcast(matrix, &ty.shape)
}
