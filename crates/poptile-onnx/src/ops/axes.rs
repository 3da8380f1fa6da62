//! Axes as ONNX gives them: counted from the end if negative.

use poptile_graph::{MAX_RANK, Result, ensure, invalid};

/// One of `rank` axes.
pub(super) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let counted = if axis < 0 { axis + rank as i64 } else { axis };
    let found = usize::try_from(counted).ok().filter(|&counted| counted < rank);
    found.ok_or_else(|| invalid!("there is no axis {axis} among {rank}"))
}

/// Distinct axes, in the order given.
pub(super) fn axes(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    ensure!(given.len() <= MAX_RANK, "{} axes are too many", given.len());
    let mut axes = Vec::new();
    for &each in given {
        let each = axis(each, rank)?;
        ensure!(!axes.contains(&each), "the axis {each} is given twice");
        axes.push(each);
    }
    Ok(axes)
}

/// The same, or all axes if none are given.
pub(super) fn axes_or_all(given: Option<Vec<i64>>, rank: usize) -> Result<Vec<usize>> {
    given.map_or_else(|| Ok((0..rank).collect()), |given| axes(&given, rank))
}
