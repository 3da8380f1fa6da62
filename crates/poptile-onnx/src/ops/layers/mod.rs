//! The layers of networks.

pub(super) mod attention;
mod fourier;
pub(super) mod heads;
mod linear_attention;
mod loss;
pub(super) mod named_activation;
pub(super) mod normalization;
pub(super) mod product;
pub(super) mod quantization;
mod random;
pub(super) mod recurrent;
pub(super) mod rotary;

use poptile_graph::{Result, ValueId};
use poptile_ir::Builder;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("product", product::OPS),
    ("signal", fourier::OPS),
    ("normalization", normalization::OPS),
    ("attention", attention::OPS),
    ("attention", rotary::OPS),
    ("attention", linear_attention::OPS),
    ("recurrent", recurrent::OPS),
    ("loss", loss::OPS),
    ("quantization", quantization::OPS),
    ("random", random::OPS),
];

/// Each element `times` times in a row along `axis`.
fn repeated(b: &mut Builder, x: ValueId, axis: usize, times: usize) -> Result<ValueId> {
    let size = b.size(x, axis)?;
    if times == 1 {
        return Ok(x);
    }
    let copies = b.copies(x, axis + 1, times)?;
    b.regroup(copies, axis..axis + 2, &[size * times])
}
