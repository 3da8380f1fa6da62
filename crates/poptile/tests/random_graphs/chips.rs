//! Wherever a random graph is cut, its chips give what one chip does, batch by batch.

use std::num::NonZeroUsize;

use poptile::{Error, Execution, Mode, Model, Options, Tensor, TensorKind};
use poptile_graph::text::{Style, print};
use poptile_ir::chips::labelled;
use proptest::prelude::*;

use crate::generator::{self, Case};
use crate::{chip, config, numbers};

const BATCHES: usize = 4;

/// Each batch has the elements of the one before, turned by one place.
fn batches(input: &Tensor) -> Tensor {
    let (mut bytes, mut batch, mut shape) =
        (Vec::new(), input.as_bytes().to_vec(), input.shape().to_vec());
    for _ in 0..BATCHES {
        bytes.extend(&batch);
        batch.rotate_left(input.dtype().size().min(input.as_bytes().len()));
    }
    match shape.first_mut() {
        Some(first) => *first *= BATCHES,
        None => shape.push(BATCHES),
    }
    Tensor::from_bytes(input.dtype(), &shape, &bytes).unwrap()
}

/// The outputs of one call, and the weights that it leaves.
fn results(
    case: &Case,
    graph: &poptile_ir::Graph,
    options: Options,
) -> poptile::Result<Vec<Tensor>> {
    let mut model = Model::from_bytes(print("ir", graph, Style::default()))?;
    model.set_weights(case.weights.clone())?;
    let options = options.device_iterations(NonZeroUsize::new(BATCHES).unwrap());
    let mut session = model.compile(&options)?.session_with(Mode::Strict)?;
    let inputs: Vec<_> = case.inputs.iter().map(batches).collect();
    let outputs = session.run(&Vec::from_iter(inputs.iter().map(Tensor::view)))?.to_vec();
    outputs
        .into_iter()
        .map(Ok)
        .chain(case.weights.keys().map(|name| session.weight(name)))
        .collect()
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn several_chips_agree_with_one(
        choices in prop::collection::vec(any::<u32>(), 20..300),
        ipus in prop::collection::vec(0..BATCHES, 1..12),
        is_streamed: bool,
        has_io_tiles: bool,
    ) {
        let case = generator::generate(&choices);
        let options = chip(4, 638_976).finest_split(true);
        let expected = numbers(&results(&case, &case.graph, options.clone()).unwrap());
        // The same four tiles compute, so sums are taken in the same order.
        let options =
            if has_io_tiles { chip(6, 638_976).finest_split(true).io_tiles(2) } else { options };
        let options = if is_streamed {
            options.off_chip(TensorKind::Weights, 2).off_chip(TensorKind::Activations, 2)
        } else {
            options
        };
        let (count, mut sorted) = (case.graph.nodes().len(), ipus.clone());
        sorted.sort_unstable();
        let ways = [
            (labelled(&case.graph, &|at| Some(ipus[at % ipus.len()])), Execution::Sharded, 1),
            (labelled(&case.graph, &|at| Some(sorted[at * ipus.len() / count])), Execution::Pipelined, 1),
            (Ok(case.graph.clone()), Execution::Pipelined, 3),
        ];
        for (graph, execution, chips) in ways {
            let (graph, chips) = (graph.unwrap(), NonZeroUsize::new(chips).unwrap());
            let context = format!("{execution:?} {chips}\n{}", print("ir", &graph, Style::default()));
            match results(&case, &graph, options.clone().execution(execution).ipus(chips)) {
                Err(error @ Error::Unsupported(_)) if execution == Execution::Pipelined => {
                    assert!(error.to_string().contains("Keep both in one stage"), "{error}\n{context}");
                }
                Err(error) => panic!("{error}\n{context}"),
                Ok(found) => assert!(numbers(&found) == expected, "{context}"),
            }
        }
    }

    #[test]
    fn split_layers_agree_with_whole_ones(
        choices in prop::collection::vec(any::<u32>(), 20..300),
        width in 2..5usize,
    ) {
        let case = generator::generate(&choices);
        let options = chip(4, 638_976).finest_split(true);
        let expected = numbers(&results(&case, &case.graph, options.clone()).unwrap());
        let options = options.tensor_parallel(NonZeroUsize::new(width).unwrap());
        for (execution, stages) in [(Execution::Sharded, 1), (Execution::Sharded, 2), (Execution::Pipelined, 2)] {
            let chips = NonZeroUsize::new(stages * width).unwrap();
            let context = format!("{execution:?} {stages}x{width}\n{}", print("ir", &case.graph, Style::default()));
            match results(&case, &case.graph, options.clone().execution(execution).ipus(chips)) {
                Err(error @ Error::Unsupported(_)) if execution == Execution::Pipelined => {
                    assert!(error.to_string().contains("Keep both in one stage"), "{error}\n{context}");
                }
                Err(error) => panic!("{error}\n{context}"),
                Ok(found) => assert!(numbers(&found) == expected, "{context}"),
            }
        }
    }
}
