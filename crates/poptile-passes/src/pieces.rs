//! A weight that is cut into pieces, each of which the main graph takes as a weight of its own.

use poptile_graph::{Result, Tensor, TensorType, ensure};

/// How a tensor is dealt out to pieces along one axis. In each period of `edges.last()` positions,
/// piece `i` has those from `edges[i]` up to `edges[i + 1]`.
///
/// Several periods suit a weight that holds several layers' side by side: each piece then has its
/// share of every one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pieces {
    /// The axis.
    pub axis: usize,
    /// They rise from 0 to the period, which divides the axis.
    pub edges: Vec<usize>,
}

impl Pieces {
    /// The name of one piece of `weight`.
    pub fn name(weight: &str, piece: usize) -> String {
        format!("{weight}#{piece}")
    }

    /// That of the weight, if `name` could be that of a piece.
    pub fn whole(name: &str) -> Option<&str> {
        Some(name.rsplit_once('#')?.0)
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.edges.len() - 1
    }

    /// The positions after which the dealing starts again.
    pub fn period(&self) -> usize {
        self.edges[self.count()]
    }

    /// The positions that a piece has in each period.
    pub fn length(&self, piece: usize) -> usize {
        self.edges[piece + 1] - self.edges[piece]
    }

    /// Whether a tensor of `shape` can be cut so.
    pub fn suit(&self, shape: &[usize]) -> bool {
        matches!(self.edges[..], [0, _, ..])
            && self.edges.is_sorted_by(|a, b| a < b)
            && !shape.contains(&0)
            && shape.get(self.axis).is_some_and(|size| size.is_multiple_of(self.period()))
    }

    /// That of one piece of a tensor of `shape`.
    pub fn shape(&self, shape: &[usize], piece: usize) -> Vec<usize> {
        let mut shape = shape.to_vec();
        shape[self.axis] = shape[self.axis] / self.period() * self.length(piece);
        shape
    }

    /// A copy of each piece of `whole`.
    pub fn cut(&self, whole: &Tensor) -> Result<Vec<Tensor>> {
        let step = self.step(whole.ty())?;
        let piece = |piece: usize| {
            let own = step * self.edges[piece]..step * self.edges[piece + 1];
            let periods = whole.as_bytes().chunks(step * self.period());
            let bytes = Vec::from_iter(periods.map(|period| &period[own.clone()])).concat();
            Tensor::from_bytes(whole.dtype(), &self.shape(whole.shape(), piece), &bytes)
        };
        (0..self.count()).map(piece).collect()
    }

    /// The tensor of type `ty` that has these `pieces`.
    pub fn join(&self, ty: &TensorType, pieces: &[Tensor]) -> Result<Tensor> {
        let (step, mut bytes) = (self.step(ty)?, Vec::with_capacity(ty.bytes()));
        let types =
            (0..self.count()).map(|it| TensorType::new(ty.dtype, self.shape(&ty.shape, it)));
        ensure!(types.eq(pieces.iter().map(|it| it.ty().clone())), "these are no pieces of a {ty}");
        for period in 0..ty.bytes() / (step * self.period()) {
            for (piece, tensor) in pieces.iter().enumerate() {
                let length = step * self.length(piece);
                bytes.extend_from_slice(&tensor.as_bytes()[period * length..][..length]);
            }
        }
        Tensor::from_bytes(ty.dtype, &ty.shape, &bytes)
    }

    /// The bytes from one position of the axis to the next.
    fn step(&self, ty: &TensorType) -> Result<usize> {
        ensure!(self.suit(&ty.shape), "a {ty} cannot be cut at {:?}", self.edges);
        Ok(ty.dtype.bytes(ty.shape[self.axis + 1..].iter().product()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_piece_has_its_share_of_every_period() {
        let whole = Tensor::new(&[2, 6], &Vec::from_iter(0..12i32)).unwrap();
        let pieces = Pieces { axis: 1, edges: vec![0, 1, 3] };
        let cut = pieces.cut(&whole).unwrap();
        assert_eq!(cut[0], Tensor::new(&[2, 2], &[0, 3, 6, 9]).unwrap());
        assert_eq!(cut[1], Tensor::new(&[2, 4], &[1, 2, 4, 5, 7, 8, 10, 11]).unwrap());
        assert_eq!(pieces.join(whole.ty(), &cut).unwrap(), whole);
    }
}
