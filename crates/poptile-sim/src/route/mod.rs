//! A copy between two layouts, resolved once into runs of bytes.
//!
//! An element's place on the host is a sum of one term per axis of its variable: the tile and the
//! offset in the block both are. So a copy falls into independent *strands*, one for each group of
//! axes that it mixes, and a tile's share is the product of its runs in each strand. The tables
//! grow with the lengths of the axes, not with their product or with the tiles.

mod copy;
mod resolve;
mod tables;

use poptile_graph::{DType, Mapping, Result, Scalar};
use poptile_ipu::{Delivery, Program, Variable};
use pulp::Arch;

use self::tables::{End, Route};

/// Everything that is copied into one variable or host tensor.
pub(crate) struct Receiver {
    dtype: DType,
    fill: Option<Scalar>,
    routes: Vec<Route>,
    /// The size of each destination block.
    pub bytes: usize,
    arch: Arch,
}

impl Receiver {
    /// For a delivery of a verified program, whose tiles are `pitch` bytes apart.
    pub fn delivery(program: &Program, delivery: &Delivery, pitch: usize) -> Result<Receiver> {
        let to = &program[delivery.to];
        let route = |t: &poptile_ipu::Transfer| {
            resolve::route(
                &t.mapping,
                End::Tiles(&program[t.from]),
                End::Tiles(to),
                to.ty.dtype,
                pitch,
            )
        };
        let routes = delivery.transfers.iter().map(route).collect::<Result<_>>()?;
        Ok(Receiver {
            dtype: to.ty.dtype,
            fill: delivery.fill,
            routes,
            bytes: to.bytes_per_tile(),
            arch: Arch::new(),
        })
    }

    /// For a verified mapping between the host and `variable`, or the other way if `outward`.
    pub fn stream(
        variable: &Variable,
        mapping: &Mapping,
        outward: bool,
        pitch: usize,
    ) -> Result<Receiver> {
        let (dtype, tiles) = (variable.ty.dtype, End::Tiles(variable));
        let (from, to, bytes) = match outward {
            true => (tiles, End::Host, dtype.bytes(mapping.elements())),
            false => (End::Host, tiles, variable.bytes_per_tile()),
        };
        let routes = vec![resolve::route(mapping, from, to, dtype, pitch)?];
        Ok(Receiver { dtype, fill: None, routes, bytes, arch: Arch::new() })
    }
}
