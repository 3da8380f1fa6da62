//! Matrix products, and the layers that are made of them.

mod attention;
mod contraction;
mod grouped;
mod product;
mod quantized;
pub(super) mod recurrent;
mod transformer;

pub(super) use self::contraction::einsum_view;
pub(crate) use self::recurrent::refuse_packed;
use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("matrix products", product::OPS),
    ("grouped products", grouped::OPS),
    ("quantization", quantized::OPS),
    ("tensor products", contraction::OPS),
    ("attention", attention::OPS),
    ("fused Transformer layers", transformer::OPS),
    ("recurrent layers", recurrent::OPS),
];
