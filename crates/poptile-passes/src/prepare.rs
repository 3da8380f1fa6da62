//! Moving work on frozen weights out of the call.

use std::collections::HashSet;

use poptile_graph::text::{Namer, Style, print};
use poptile_graph::{InputKind, Result, Rewriter, ValueId, ensure};
use poptile_ir::{Graph, Node, verify};

use crate::remove_dead_code;
use crate::uploads::{movable, prepared};

/// The `optimized` stage. Neither graph holds a composite or a complex value.
#[derive(Clone, Debug)]
pub struct Optimized {
    /// Run at each upload of weights. Its named outputs are the `prepared` inputs of `main`.
    pub prepare: Graph,
    /// Run at each call.
    pub main: Graph,
}

impl Optimized {
    /// Checks graphs that come from a file.
    pub fn verify(&self) -> Result<()> {
        fn is_real(graph: &Graph) -> bool {
            let results = graph.nodes().iter().flat_map(|node| &node.results);
            let mut values = graph.inputs().iter().map(|input| &input.value).chain(results);
            values.all(|&value| !graph.ty(value).dtype.is_complex())
                && graph.nodes().iter().flat_map(|node| &node.regions).all(is_real)
        }
        for graph in [&self.prepare, &self.main] {
            verify(graph)?;
            ensure!(is_real(graph), "an optimized graph holds a complex value");
        }
        let is_named = self.prepare.outputs().iter().all(|output| output.name.is_some());
        ensure!(is_named, "an output of the prepare graph has no name");
        Ok(())
    }

    /// The part of the prepare graph that must run again when some weights have changed.
    pub fn prepare_after(&self, has_changed: impl Fn(&str) -> bool) -> Result<Graph> {
        let mut graph = self.prepare.clone();
        let is_stale =
            graph.descendants(|x| graph.as_input(x).is_some_and(|x| has_changed(&x.name)));
        for output in graph.take_outputs().into_iter().filter(|x| is_stale[x.value.index()]) {
            graph.add_output(output.name, output.value);
        }
        remove_dead_code(&graph)
    }

    /// The stage's text.
    pub fn text(&self, style: Style) -> String {
        let has_work = !self.prepare.outputs().is_empty();
        let prepare = has_work.then(|| print("prepare", &self.prepare, style) + "\n");
        prepare.unwrap_or_default() + &print("optimized", &self.main, style)
    }
}

/// Splits off the ops that depend on frozen weights alone, to be run at each upload.
pub fn split_prepare(graph: &Graph) -> Result<Optimized> {
    let can_move = movable(graph);
    let is_prepared = prepared(graph, &can_move);
    let mut namer = Namer::default();
    graph.inputs().iter().for_each(|input| drop(namer.fresh(&input.name)));

    let mut main = Rewriter::new(graph)?;
    let mut prepare = Rewriter::keeping_inputs(graph, |input| can_move[input.value.index()])?;
    let mut moved: Vec<(String, ValueId)> = Vec::new();
    for node in graph.nodes() {
        let result = node.results.first().filter(|result| can_move[result.index()]);
        if result.is_some() {
            prepare.copy(node, |region| Ok(region.clone()))?;
        }
        match result {
            Some(&result) if is_prepared[result.index()] => {
                let name = namer.fresh(&stem(graph, node));
                let value =
                    main.new.add_input(&name, InputKind::Prepared, graph.ty(result).clone())?;
                main.replace(&[result], &[value])?;
                moved.push((name, result));
            }
            _ => main.copy(node, |region| Ok(region.clone()))?,
        }
    }

    let main = remove_dead_code(&main.finish()?)?;
    let needed: HashSet<_> = main.inputs().iter().map(|input| &input.name).collect();
    for (name, value) in moved.into_iter().filter(|(name, _)| needed.contains(name)) {
        let value = prepare.get(value)?;
        prepare.new.add_output(Some(name), value);
    }
    Ok(Optimized { prepare: remove_dead_code(&prepare.new)?, main })
}

/// A prepared value is named after the weight that it is a version of, or else after its layer.
fn stem(graph: &Graph, node: &Node) -> String {
    let shape = &graph.ty(node.results[0]).shape;
    let weights = node.operands.iter().filter(|&&v| graph.ty(v).shape == *shape);
    match (weights.filter_map(|&v| graph.as_input(v)).next(), node.location.scope()) {
        (Some(weight), _) => format!("{}.prepared", weight.name),
        (None, "") => "prepared".to_owned(),
        (None, scope) => format!("{scope}.prepared"),
    }
}
