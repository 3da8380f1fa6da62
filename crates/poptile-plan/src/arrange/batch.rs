//! How a graph's memory would shrink with its batch.

use poptile_graph::ValueId;
use poptile_ir::Graph;

use super::axes::{Part, Slicing, forward};
use super::liveness::peak;

/// The largest batch at which the peak of live bytes is at most this `share` of what it is, if
/// there is one. The batch is axis 0 of the first input.
pub fn largest_batch(graph: &Graph, share: f64) -> Option<usize> {
    let batch = *graph.ty(graph.data_inputs().next()?.value).shape.first()?;
    if batch < 2 {
        return None;
    }
    // For each value that grows with the batch, where it has that, if this is known.
    let mut growing: Vec<Option<Option<Slicing>>> = vec![None; graph.value_count()];
    for input in
        graph.data_inputs().filter(|input| graph.ty(input.value).shape.first() == Some(&batch))
    {
        growing[input.value.index()] = Some(Some(Slicing { axis: 0, run: 1 }));
    }
    for node in graph.nodes() {
        let grown: Vec<_> = node.operands.iter().map(|value| growing[value.index()]).collect();
        let follow = |(position, cut): (usize, &Option<Option<Slicing>>)| {
            forward(graph, node, position, (*cut)??, batch)
        };
        let part = grown.iter().enumerate().find_map(follow).map(|sliced| sliced.result);
        for &result in node.results.iter().filter(|_| grown.iter().any(Option::is_some)) {
            growing[result.index()] = match part {
                Some(Part::Slice(cut)) => Some(Some(cut)),
                Some(Part::Partial(_)) => None,
                None => graph.ty(result).elements().is_multiple_of(batch).then_some(None),
            };
        }
    }
    let order = Vec::from_iter(0..graph.nodes().len());
    let peak_at = |size: usize| {
        let bytes = |value: ValueId| match (graph.ty(value).bytes(), growing[value.index()]) {
            (bytes, Some(_)) => bytes / batch * size,
            (bytes, None) => bytes,
        };
        peak(graph, &order, &bytes) as f64
    };
    let (room, mut fitting, mut too_large) = (peak_at(batch) * share, 0, batch);
    while too_large > fitting + 1 {
        let middle = fitting.midpoint(too_large);
        if peak_at(middle) < room { fitting = middle } else { too_large = middle }
    }
    (fitting > 0).then_some(fitting)
}
