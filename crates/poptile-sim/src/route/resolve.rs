//! From a mapping and two layouts to strands of runs.

use poptile_graph::{DType, Error, Mapping, Result, row_major_strides};
use poptile_ipu::AxisCut;

use super::tables::{Bucket, End, Route, Run, Strand};
use crate::coordinate::Coordinate;

const FROM: usize = 0;
const TO: usize = 1;

/// A reshape that does not divide its axes has about as many runs as elements.
const MOST_RUNS: usize = 1 << 26;

/// An axis of a variable, of size 2 or more.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    /// In the variable's row-major order, in elements.
    stride: usize,
    cut: AxisCut,
    /// Between neighbours in a block, in bytes.
    local: usize,
    /// Between neighbouring pieces, in bytes of the host's memory.
    across: usize,
}

impl Axis {
    fn index(&self, position: usize) -> usize {
        position / self.stride % self.size
    }
}

/// Neighbouring axes of a variable that the mapping never carries into or out of.
struct Segment {
    axes: Vec<Axis>,
    /// Its share of the first position.
    start: usize,
    /// The mapping's loops that move in it.
    loops: Vec<usize>,
}

/// Loops of the mapping, and the segments on each side that they move in.
#[derive(Default)]
struct Group {
    loops: Vec<usize>,
    axes: [Vec<Axis>; 2],
    start: [usize; 2],
}

/// A loop of the mapping: its size, and its stride on each side.
type Loop = (usize, [isize; 2]);

pub(super) fn route(
    mapping: &Mapping,
    from: End,
    to: End,
    dtype: DType,
    pitch: usize,
) -> Result<Route> {
    let element = dtype.size();
    let loops: Vec<Loop> = mapping.axes.iter().map(|a| (a.size, [a.from, a.to as isize])).collect();
    let mut groups: Vec<_> =
        (0..loops.len()).map(|l| Group { loops: vec![l], ..Group::default() }).collect();
    let mut start = [0; 2];
    for (side, end, first) in [(FROM, from, mapping.from), (TO, to, mapping.to)] {
        let End::Tiles(variable) = end else {
            start[side] = first * element;
            continue;
        };
        let (shape, layout) = (&variable.ty.shape, &variable.layout);
        if side == FROM {
            start[side] = layout.first_tile * pitch + variable.address;
        }
        let (strides, locals) = (row_major_strides(shape), layout.strides());
        let axes = (0..shape.len()).filter(|&i| shape[i] > 1).map(|i| {
            let (cut, local) = (layout.cuts[i], locals[i] * element);
            Axis { size: shape[i], stride: strides[i], cut, local, across: cut.tile_stride * pitch }
        });
        for segment in segments(axes.collect(), &loops, side, first) {
            let mut merged = Group::default();
            merged.axes[side] = segment.axes;
            merged.start[side] = segment.start;
            for group in
                groups.extract_if(.., |g| g.loops.iter().any(|l| segment.loops.contains(l)))
            {
                merged.loops.extend(group.loops);
                for side in [FROM, TO] {
                    merged.axes[side].extend(&group.axes[side]);
                    merged.start[side] += group.start[side];
                }
            }
            groups.push(merged);
        }
    }
    let on_host = [from, to].map(|end| matches!(end, End::Host));
    let strands = groups.iter().map(|group| strand(group, &loops, on_host, element));
    let mut strands = strands.collect::<Result<Vec<_>>>()?;
    strands.sort_by_key(|strand| strand.to_stride);
    Ok(Route { element, start, strands })
}

/// Cuts a variable's axes wherever the loops inside stay inside, starting from position `first`.
fn segments(mut axes: Vec<Axis>, loops: &[Loop], side: usize, first: usize) -> Vec<Segment> {
    let mut segments = Vec::new();
    let mut taken = vec![false; loops.len()];
    let mut inner = 1;
    while let Some(count) = (0..axes.len()).rev().find(|&count| {
        let span = (axes[count].stride * axes[count].size) as isize;
        let inside = loops.iter().filter(|(_, by)| by[side] % span != 0);
        let reach = |pick: fn(isize, isize) -> isize| {
            let moves = inside.clone().map(|(size, by)| pick(by[side], 0) * (*size as isize - 1));
            first as isize % span + moves.sum::<isize>()
        };
        reach(isize::min) >= 0 && reach(isize::max) < span
    }) {
        let span = axes[count].stride * axes[count].size;
        let moves = |&l: &usize| {
            loops[l].1[side] % span as isize != 0 && !std::mem::replace(&mut taken[l], true)
        };
        let loops = (0..loops.len()).filter(moves).collect();
        segments.push(Segment {
            axes: axes.split_off(count),
            start: first % span - first % inner,
            loops,
        });
        inner = span;
    }
    // The whole variable is always such a segment, since the verifier has checked the bounds.
    assert!(axes.is_empty());
    segments
}

/// The axis that a step of `by` positions moves along alone, and by how much.
fn moving(axes: &[Axis], by: isize) -> Option<(usize, isize)> {
    let moves = |axis: &Axis| {
        by != 0 && by % axis.stride as isize == 0 && by.unsigned_abs() < axis.stride * axis.size
    };
    axes.iter().position(moves).map(|index| (index, by / axes[index].stride as isize))
}

/// How many steps of `by` stay within `range`, from `index`.
fn room(index: usize, by: isize, range: std::ops::Range<usize>) -> usize {
    1 + if by > 0 { range.end - 1 - index } else { index - range.start } / by.unsigned_abs()
}

fn strand(group: &Group, loops: &[Loop], on_host: [bool; 2], element: usize) -> Result<Strand> {
    // Runs go along the loop that moves least in the destination.
    let mut nest: Vec<Loop> = group.loops.iter().map(|&l| loops[l]).collect();
    nest.sort_by_key(|(_, by)| std::cmp::Reverse(by[TO]));
    let (length, by) = nest.pop().unwrap_or((1, [0, 0]));
    ensure_few(nest.iter().fold(1, |lines, (size, _)| size.saturating_mul(lines)))?;
    let lines = nest.iter().fold(vec![group.start], |outer, &(size, by)| {
        let along = |at: [usize; 2]| (0..size as isize).map(move |i| advance(at, by, i));
        outer.into_iter().flat_map(along).collect()
    });
    let source = Source::new(&group.axes[FROM], by[FROM], on_host[FROM], element);
    let target = Target::new(&group.axes[TO], by[TO], on_host[TO], element);

    let mut keyed = Vec::new();
    for line in lines {
        let mut done = 0;
        while done < length {
            let [from, to] = advance(line, by, done as isize);
            let count = (length - done).min(source.room(from)).min(target.room(to));
            target.deal(
                to,
                Run { from: source.offset(from), to: 0, length: count },
                source.stride,
                &mut keyed,
            );
            done += count;
            ensure_few(keyed.len())?;
        }
    }
    keyed.sort_by_key(|&(bucket, _)| bucket);

    let coordinates: Vec<_> = target
        .axes
        .iter()
        .filter(|axis| axis.cut.parts > 1)
        .map(|a| Coordinate::new(&a.cut))
        .collect();
    let mut buckets =
        vec![Bucket::default(); coordinates.iter().map(|coordinate| coordinate.parts).product()];
    let mut first = 0;
    for same in keyed.chunk_by(|a, b| a.0 == b.0) {
        let elements = same.iter().map(|(_, run)| run.length).sum();
        buckets[same[0].0] = Bucket { runs: first..first + same.len(), elements };
        first += same.len();
    }
    let runs = keyed.into_iter().map(|(_, run)| run).collect();
    Ok(Strand { coordinates, buckets, runs, from_stride: source.stride, to_stride: target.stride })
}

fn ensure_few(runs: usize) -> Result<()> {
    match runs {
        0..=MOST_RUNS => Ok(()),
        _ => Err(Error::limit("a copy has over 2^26 separate runs, which is too many to simulate")),
    }
}

fn advance(at: [usize; 2], by: [isize; 2], steps: isize) -> [usize; 2] {
    [FROM, TO].map(|side| at[side].wrapping_add_signed(by[side] * steps))
}

/// The side that is read, along one loop.
struct Source<'a> {
    axes: &'a [Axis],
    /// The bytes of an element, if the side is on the host.
    host: Option<usize>,
    moving: Option<(usize, isize)>,
    /// Whether runs may have any length.
    is_linear: bool,
    stride: isize,
}

impl<'a> Source<'a> {
    fn new(axes: &'a [Axis], by: isize, on_host: bool, element: usize) -> Self {
        let moving = moving(axes, by);
        let stride = match moving.map(|(index, by)| (&axes[index], by)) {
            // Pieces of one element each are evenly spaced too, a tile stride apart.
            Some((axis, by)) if axis.cut.extent == 1 => by * axis.across as isize,
            Some((axis, by)) => by * axis.local as isize,
            None => by * element as isize,
        };
        Source {
            axes,
            host: on_host.then_some(element),
            moving,
            is_linear: on_host || by == 0,
            stride,
        }
    }

    fn offset(&self, position: usize) -> usize {
        let term = |axis: &Axis| {
            let index = axis.index(position);
            index / axis.cut.step * axis.across + index % axis.cut.step * axis.local
        };
        self.host.map_or_else(
            || self.axes.iter().map(term).sum(),
            |element| position.wrapping_mul(element),
        )
    }

    /// The longest run from `position`.
    fn room(&self, position: usize) -> usize {
        let Some((axis, by)) = self.moving.map(|(index, by)| (&self.axes[index], by)) else {
            return if self.is_linear { usize::MAX } else { 1 };
        };
        let index = axis.index(position);
        let piece = axis.cut.range(index / axis.cut.step, axis.size);
        room(index, by, if axis.cut.extent == 1 { 0..axis.size } else { piece })
    }
}

/// The side that is written, along one loop. With halos an element lies in several blocks.
struct Target<'a> {
    axes: &'a [Axis],
    host: Option<usize>,
    moving: Option<(usize, isize)>,
    stride: usize,
}

impl<'a> Target<'a> {
    fn new(axes: &'a [Axis], by: isize, on_host: bool, element: usize) -> Self {
        let moving = moving(axes, by);
        let stride =
            moving.map_or(by as usize * element, |(index, by)| by as usize * axes[index].local);
        Target { axes, host: on_host.then_some(element), moving, stride }
    }

    fn room(&self, position: usize) -> usize {
        match self.moving.map(|(index, by)| (&self.axes[index], by)) {
            Some((axis, by)) => room(axis.index(position), by, 0..axis.size),
            None if self.host.is_some() => usize::MAX,
            None => 1,
        }
    }

    /// Adds the part of a run from `position` that each block holds, with the block's bucket.
    fn deal(&self, position: usize, run: Run, from_stride: isize, keyed: &mut Vec<(usize, Run)>) {
        let first = keyed.len();
        keyed.push((0, Run { to: self.host.map_or(0, |element| position * element), ..run }));
        for (index, axis) in self.axes.iter().enumerate() {
            let by =
                self.moving.filter(|&(moving, _)| moving == index).map_or(0, |(_, by)| by as usize);
            let (low, AxisCut { parts, step, extent, .. }) = (axis.index(position), axis.cut);
            let high = low + (run.length - 1) * by;
            let dealt = keyed.len();
            for piece in (low + 1).saturating_sub(extent).div_ceil(step)..parts.min(high / step + 1)
            {
                let held = axis.cut.range(piece, axis.size);
                let skipped = if by == 0 { 0 } else { held.start.saturating_sub(low).div_ceil(by) };
                let start = low + skipped * by;
                if skipped >= run.length || start >= held.end {
                    continue;
                }
                for earlier in first..dealt {
                    let (bucket, mut part) = keyed[earlier];
                    part.from = part.from.wrapping_add_signed(skipped as isize * from_stride);
                    part.to += (start - held.start) * axis.local;
                    if by > 0 {
                        part.length =
                            (run.length - skipped).min(room(start, by as isize, held.clone()));
                    }
                    keyed.push((bucket * parts + piece, part));
                }
            }
            keyed.drain(first..dealt);
        }
    }
}
