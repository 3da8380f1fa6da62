//! What a transfer means for the tiles, from its two layouts alone.

use poptile_graph::{Mapping, MappingAxis, row_major_strides};

use crate::{AxisCut, Layout, Variable};

/// A copy between two variables.
pub(crate) struct Movement<'a> {
    pub from: &'a Variable,
    pub to: &'a Variable,
    pub mapping: &'a Mapping,
}

impl Movement<'_> {
    /// Whether every element stays on its tile.
    pub fn is_local(&self) -> bool {
        let Variable { ty, layout, .. } = self.to;
        layout.tile_range() == self.from.layout.tile_range()
            && (self.from.in_place_as(self.mapping, &ty.shape))
                .is_some_and(|image| image.cuts == layout.cuts)
    }

    /// Whether neighbours in the destination's memory are not neighbours in the source's. An
    /// exchange moves runs of words, so a vertex must then reorder the elements first.
    pub fn transposes(&self) -> bool {
        let (Some(read), Some(written)) = (inner_stride(self.from), inner_stride(self.to)) else {
            return false;
        };
        let covers = |axis: &&MappingAxis| (axis.to..axis.to * axis.size).contains(&written);
        self.mapping.axes.iter().find(covers).is_some_and(|axis| {
            axis.from != 0 && axis.from.unsigned_abs() * written != read * axis.to
        })
    }

    /// About how many messages a tile of the source sends, and one of the destination receives.
    pub fn messages(&self) -> [usize; 2] {
        self.mapping.axes.iter().fold([1, 1], |[sent, received], axis| {
            let sources = self.from.pieces(axis.from.unsigned_abs(), axis.size);
            let receivers = self.to.pieces(axis.to, axis.size);
            // What is repeated along an axis is one broadcast.
            let fan_out = if axis.from == 0 { 1 } else { partners(sources, receivers) };
            [sent * fan_out, received * partners(receivers, sources)]
        })
    }
}

/// An axis is cut evenly into `pieces`, and also into `others`. Returns the most of the others that
/// one piece meets.
pub fn partners(pieces: usize, others: usize) -> usize {
    let is_aligned = pieces.is_multiple_of(others) || others.is_multiple_of(pieces);
    (others.div_ceil(pieces) + usize::from(!is_aligned)).min(others)
}

/// The row-major stride of the axis that is innermost in memory, unless a block is one element.
fn inner_stride(Variable { ty, layout, .. }: &Variable) -> Option<usize> {
    let axis = layout.order.iter().rfind(|&&axis| layout.cuts[axis].extent > 1)?;
    Some(ty.shape[axis + 1..].iter().product())
}

impl Variable {
    /// About how many blocks are met in `size` steps of `stride` row-major positions.
    pub fn pieces(&self, stride: usize, size: usize) -> usize {
        let axes =
            self.ty.shape.iter().zip(row_major_strides(&self.ty.shape)).zip(&self.layout.cuts);
        let met = |((&length, by), cut): ((&usize, usize), &AxisCut)| {
            (stride * size).min(by * length).div_ceil(stride.max(by * cut.step)).max(1)
        };
        axes.map(met).product()
    }

    /// The layout of a tensor of `shape` that `mapping` fills from this variable with no element
    /// leaving its tile, if there is one.
    pub fn in_place_as(&self, mapping: &Mapping, shape: &[usize]) -> Option<Layout> {
        let elements = self.ty.elements();
        if [mapping.elements(), shape.iter().product()] != [elements; 2] {
            return None;
        }
        let (runs, strides) = (mapping.inverse()?.merged_axes(), row_major_strides(shape));
        let mut cuts: Vec<_> = shape.iter().map(|&size| AxisCut::whole(size)).collect();
        let axes = self.ty.shape.iter().zip(row_major_strides(&self.ty.shape));
        for ((&size, by), cut) in axes.zip(&self.layout.cuts).filter(|(_, cut)| cut.parts > 1) {
            let holds = |run: &&MappingAxis| {
                by.is_multiple_of(run.to) && (run.to * run.size).is_multiple_of(by * size)
            };
            let stride = runs.iter().find(holds).map(|run| run.from as usize * by / run.to)?;
            cuts[(0..shape.len()).find(|&i| (strides[i], shape[i]) == (stride, size))?] = *cut;
        }
        Some(Layout { cuts, order: (0..shape.len()).collect(), ..self.layout })
    }
}
