//! What the poolings of regions of interest share.

use poptile_graph::{DType, Range, Result, Scalar, TensorType, ValueId, ensure, invalid};

use crate::BinaryOp::Mul;
use crate::Builder;
use crate::composite::{Activation, Annotation};

/// Boxes within a batch of images. Each vector over them is `[regions, 1, 1]`.
pub(super) struct Regions {
    /// Of the images.
    pub shape: [usize; 4],
    /// The shape `[regions, channels, rows, columns]` that they are pooled to.
    pub pooled: [usize; 4],
    /// The top and the bottom, in elements.
    pub down: [ValueId; 2],
    /// The left and the right.
    pub across: [ValueId; 2],
    /// The first row of each one's image, among the rows of all.
    pub first_rows: ValueId,
}

impl Regions {
    /// From the operands `(x, boxes, images)`.
    pub fn new(b: &mut Builder, x: &[ValueId], bins: &[usize], scale: Scalar) -> Result<Regions> {
        let [input, boxes, images] = [0, 1, 2].map(|i| b.ty(x[i]).clone());
        let (&[batch, channels, height, width], &[count, 4], &[rows, columns]) =
            (&input.shape[..], &boxes.shape[..], bins)
        else {
            return Err(invalid!("{boxes} are no regions of the images {input}"));
        };
        let suits = images.dtype.is_integer() && images.shape == [count];
        ensure!(suits, "{images} is not an image's position for each of {count} regions");
        let pooled = [count, channels, rows, columns];
        TensorType::new(input.dtype, pooled).check_limits()?;
        ensure!(input.elements() > 0 || pooled.contains(&0), "the images {input} are empty");

        let boxes = b.op(Activation::StopGradient, &[x[1]])?;
        let boxes = b.cast(boxes, input.dtype)?;
        let boxes = b.with(Mul, boxes, scale)?;
        let boxes = b.reshape(boxes, &[count, 4, 1])?;
        let mut edge = |i| b.slice(boxes, 1, Range::dense(i, 1));
        let (across, down) = ([edge(0)?, edge(2)?], [edge(1)?, edge(3)?]);
        let images = b.cast(x[2], DType::I64)?;
        let images = b.reshape(images, &[count, 1, 1])?;
        let first_rows = b.with(Mul, images, height as i64)?;
        Ok(Regions { shape: [batch, channels, height, width], pooled, down, across, first_rows })
    }

    /// The result for the images `x`, if it has no elements.
    pub fn empty_result(&self, b: &mut Builder, x: ValueId) -> Result<Option<ValueId>> {
        if !self.pooled.contains(&0) {
            return Ok(None);
        }
        let empty = b.full(0, &TensorType::new(b.dtype(x), self.pooled))?;
        b.op(Annotation::Regardless, &[empty, x]).map(Some)
    }
}
