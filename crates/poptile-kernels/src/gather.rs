//! Row lookup and counting, which need to know where their box lies.

use poptile_graph::{Error, Result};

use crate::Block;
use crate::lane::Lane;

pub(crate) struct PreparedGather {
    /// The rows of the whole table.
    all_rows: usize,
    /// Rows, batch, indices and columns of the box.
    extents: [usize; 4],
    table: Block,
    indices: Block,
    output: Block,
}

impl PreparedGather {
    pub fn new(all_rows: usize, extents: &[usize], inputs: &[Block], output: &Block) -> Self {
        PreparedGather {
            all_rows,
            extents: std::array::from_fn(|axis| extents[axis]),
            table: inputs[0].clone(),
            indices: inputs[1].clone(),
            output: output.clone(),
        }
    }

    pub fn run(
        &self,
        first_row: usize,
        table: &[u8],
        indices: &[u8],
        out: &mut [u8],
    ) -> Result<()> {
        let [rows, batch, count, columns] = self.extents;
        let (from, by, to) = (&self.table.strides, &self.indices.strides, &self.output.strides);
        let size = self.table.dtype.size();
        // Elements move a row at a time where both sides allow it.
        let (pieces, piece) = match columns == 1 || (from[2], to[3]) == (1, 1) {
            true => (1, columns * size),
            false => (columns, size),
        };
        for (b, n) in (0..batch).flat_map(|b| (0..count).map(move |n| (b, n))) {
            let mut index = [0];
            i64::load(self.indices.dtype, indices, b * by[0] + n * by[1], 1, &mut index);
            let row = checked_row(index[0], self.all_rows)?;
            let row = row.checked_sub(first_row).filter(|&row| row < rows);
            for c in 0..pieces {
                let result = &mut out[(b * to[1] + n * to[2] + c * to[3]) * size..][..piece];
                match row.map(|row| (b * from[0] + row * from[1] + c * from[2]) * size) {
                    Some(at) => result.copy_from_slice(&table[at..][..piece]),
                    None => result.fill(0),
                }
            }
        }
        Ok(())
    }
}

/// `index` as a row of a table that has `rows`.
#[inline(always)]
pub(crate) fn checked_row(index: i64, rows: usize) -> Result<usize> {
    usize::try_from(index).ok().filter(|&row| row < rows).ok_or_else(|| {
        Error::runtime(format!("index {index} is out of range for an axis of size {rows}"))
    })
}

pub(crate) fn iota(first: usize, length: usize, output: &mut [u8]) {
    let values = &mut bytemuck::cast_slice_mut::<u8, i64>(output)[..length];
    values.iter_mut().zip(first as i64..).for_each(|(value, index)| *value = index);
}
