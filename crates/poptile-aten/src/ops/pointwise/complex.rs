//! Complex numbers: the ops on their parts, and which other ops may see them.

use std::f64::consts::PI;

use poptile_graph::{DType, Result, TensorType, ValueId, unsupported};
use poptile_ir::BinaryOp::{self, Equal, Less, Mul};
use poptile_ir::composite::{Activation, Complex};
use poptile_ir::{Builder, UnaryOp};

use super::math::{as_float, sign};
use crate::ops::Aliasing::Reinterpret;
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("complex(Tensor real, Tensor imag)", |b, a| {
        b.binary(BinaryOp::Complex, a.this()?, a.tensor("imag")?)
    }),
    op("polar(Tensor abs, Tensor angle)", |b, a| {
        b.op(Complex::Polar, &[a.this()?, a.tensor("angle")?])
    }),
    op("view_as_complex(Tensor self)", |b, a| b.as_complex(a.this()?)).with(Reinterpret),
    op("view_as_real(Tensor self)", |b, a| {
        let parts = b.parts(a.this()?)?;
        b.interleave(parts)
    })
    .with(Reinterpret),
    op("real(Tensor self)", |b, a| real_part(b, a.this()?)).with(Reinterpret),
    op("imag(Tensor self)", |b, a| b.unary(UnaryOp::Imag, a.this()?)).with(Reinterpret),
    op("conj(Tensor self)", conjugate).with(Reinterpret),
    op("_conj(Tensor self)", conjugate).with(Reinterpret),
    op("conj_physical(Tensor self)", conjugate).with(Reinterpret),
    op("_conj_physical(Tensor self)", conjugate),
    // PyTorch conjugates and negates lazily, with a flag on the tensor. Poptile does it at once.
    // So it is not known whether these two copy. To mark that, their rule is no view op.
    op("resolve_conj(Tensor self)", |b, a| b.op(Activation::Identity, &[a.this()?]))
        .with(Reinterpret),
    op("resolve_neg(Tensor self)", |b, a| b.op(Activation::Identity, &[a.this()?]))
        .with(Reinterpret),
    op("_neg_view(Tensor self)", |b, a| b.unary(UnaryOp::Neg, a.this()?)).with(Reinterpret),
    op("angle(Tensor self)", angle),
    op("sgn(Tensor self)", direction),
    op("isreal(Tensor self)", |b, a| match a.this()? {
        z if b.dtype(z).is_complex() => {
            let im = b.unary(UnaryOp::Imag, z)?;
            b.with(Equal, im, 0)
        }
        x => b.full(true, &TensorType::new(DType::Bool, b.shape(x))),
    }),
];

/// The other ops whose rules hold for complex numbers.
const ADMITTED: &[&str] = &[
    // Arithmetic and comparison
    "abs absolute add addcdiv addcmul div divide eq exp isnan masked_fill mul multiply ne neg \
     negative not_equal positive pow reciprocal rsub square sub subtract true_divide where",
    "cos cosh isfinite isinf log log10 log2 rsqrt sin sinh sqrt tan tanh",
    // Sums, products and norms
    "addmm bmm cumsum dot l1_loss linear matmul mean mm mv outer sum sum_to_size",
    "addmv baddbmm conv1d conv2d conv3d convolution diff einsum inner kron tensordot vdot",
    "frobenius_norm linalg_matrix_norm linalg_norm linalg_vector_norm norm",
    // Fourier transforms, but for those of `torch.fft`
    "_fft_c2c _fft_c2r _fft_r2c istft stft unfold_backward",
    // Copies and factories
    "_to_copy clone contiguous copy detach empty empty_like fill full full_like lift_fresh_copy \
     new_empty new_full new_ones new_zeros ones ones_like scalar_tensor to type_as zero zeros \
     zeros_like constant poptile.replace_value",
    // Views
    "_unsafe_view alias broadcast_tensors broadcast_to chunk diagonal expand expand_as flatten \
     movedim mT narrow numpy_T permute reshape reshape_as select slice split split_with_sizes \
     squeeze t transpose unbind unflatten unsqueeze view view_as adjoint mH matrix_H",
    // Assembly, padding, indexing, and the ops made of them
    "cat concat constant_pad_nd embedding flip gather index index_select pad reflection_pad1d \
     reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d \
     replication_pad3d roll select_scatter slice_scatter stack tril triu index_put",
    "_pad_circular _reshape_alias as_strided as_strided_scatter atleast_1d atleast_2d atleast_3d \
     column_stack concatenate dsplit dstack fliplr flipud hsplit hstack lift_fresh meshgrid \
     moveaxis pixel_shuffle pixel_unshuffle ravel rot90 row_stack swapaxes swapdims tensor_split \
     tile unfold unsafe_chunk unsafe_split unsafe_split_with_sizes vsplit vstack",
];

/// Refuses complex `values` unless the rule of the op `name` is known to hold for them. A formula
/// for reals, such as `x · x` for a squared length, would otherwise give a wrong number.
pub(crate) fn admit(name: &str, b: &Builder, values: &[ValueId]) -> Result<()> {
    let listed = OPS.iter().filter_map(|entry| entry.text.split('(').next());
    let mut known = listed.chain(ADMITTED.iter().flat_map(|names| names.split(' ')));
    let is_complex = values.iter().any(|&x| b.dtype(x).is_complex());
    let is_admitted = ["poptile.", "fft_"].iter().any(|family| name.starts_with(family));
    if is_complex && !is_admitted && !known.any(|known| known == name) {
        return Err(unsupported!("the op is not supported for complex tensors"));
    }
    Ok(())
}

/// `x` itself if it is real.
pub(super) fn real_part(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    if b.dtype(x).is_complex() { b.unary(UnaryOp::Real, x) } else { Ok(x) }
}

fn conjugate(b: &mut Builder, a: &Args) -> Result<ValueId> {
    b.conjugate(a.this()?)
}

/// For a real number, it is π below zero and 0 elsewhere, but for NaN.
fn angle(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = as_float(b, a)?;
    if b.dtype(x).is_complex() {
        return b.op(Complex::Phase, &[x]);
    }
    let (is_number, is_negative) = (b.binary(Equal, x, x)?, b.with(Less, x, 0)?);
    let half_turns = b.cast(is_negative, b.dtype(x))?;
    let angle = b.with(Mul, half_turns, PI)?;
    b.select(is_number, angle, x)
}

fn direction(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let z = a.this()?;
    if b.dtype(z).is_complex() { b.op(Complex::Direction, &[z]) } else { sign(b, a) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_admitted_op_has_a_rule() {
        for name in super::ADMITTED.iter().flat_map(|names| names.split(' ')) {
            let space = if name.contains('.') { "" } else { "aten." };
            assert!(crate::ops::find(&format!("{space}{name}")).is_ok(), "{name} has no rule");
        }
    }
}
