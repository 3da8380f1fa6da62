//! Which stage each op of a model belongs to, and which chip each stage runs on.
//!
//! The user says so with the attributes `ipu` and `stage`, which hold until an op has others.

use std::collections::{BTreeMap, BTreeSet};

use poptile_graph::text::join;
use poptile_graph::{Error, Location, Result, Rewriter, ensure, invalid};
use poptile_ir::chips::{IPU, SPAN, STAGE, labelled, stage_of};
use poptile_ir::{CoreOp, Graph, Node, Op};

use crate::options::{Execution, Options};

/// The most chips of one replica.
pub(crate) const MAX_CHIPS: usize = 256;

/// For each node that spans several stages, the stage and the relative size of each share of it.
pub type Spans = BTreeMap<usize, Vec<(usize, usize)>>;

/// The stages of the forward pass, and the chips of each.
///
/// A stage has `width` chips in a row. So an op's label is `stage * width + rank`, where the rank says
/// which of those it runs on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    /// The chip of each, or the number of its row of chips.
    pub ipus: Vec<usize>,
    /// How many chips share each stage.
    pub width: usize,
    /// The products and lookups whose weights are cut between stages.
    pub spans: Spans,
    /// The stage of each of the model's nodes.
    pub of_nodes: Vec<usize>,
    /// Whether they all run at once, each on another batch.
    pub is_pipelined: bool,
    /// The phase of each, if the user has given phases on several chips.
    pub phases: Vec<usize>,
}

impl Partition {
    /// The stages that the user has given. In a pipeline they are in order of number; otherwise
    /// each run of ops on one chip is a stage.
    pub fn given(model: &Graph, is_pipelined: bool) -> Result<Partition> {
        Partition::of_blocks(model, is_pipelined, false)
    }

    /// If the blocks are phased, a stage also ends where the number of its phase changes.
    fn of_blocks(model: &Graph, is_pipelined: bool, is_phased: bool) -> Result<Partition> {
        let (mut current, mut requests) = ((0, 0), Vec::new());
        for node in model.nodes() {
            current =
                requested(&node.location).map_err(|e| e.at(&node.origin()))?.unwrap_or(current);
            ensure_one_block(node)?;
            requests.push(current);
        }
        let (ipus, spans, of_nodes, phases) = Default::default();
        let mut stages = Partition { ipus, width: 1, spans, of_nodes, is_pipelined, phases };
        let placed = || model.nodes().iter().zip(&requests).filter(|(node, _)| is_placed(node));
        if is_pipelined {
            let mut chips = BTreeMap::new();
            for (node, &(stage, ipu)) in placed() {
                let other = *chips.entry(stage).or_insert(ipu);
                if other != ipu {
                    let error = invalid!("stage {stage} is on both IPU {other} and IPU {ipu}");
                    return Err(error.at(&node.origin()));
                }
            }
            let dense = |(stage, _): &(usize, usize)| chips.range(..=stage).count().max(1) - 1;
            stages.of_nodes = requests.iter().map(dense).collect();
            stages.ipus = chips.into_values().collect();
            stages.ensure_forwards(model)?;
        } else {
            for (node, (phase, ipu)) in model.nodes().iter().zip(requests) {
                let phase = is_phased.then_some(phase);
                let is_same =
                    stages.ipus.last() == Some(&ipu) && stages.phases.last() == phase.as_ref();
                if is_placed(node) && !is_same {
                    stages.ipus.push(ipu);
                    stages.phases.extend(phase);
                }
                stages.of_nodes.push(stages.ipus.len().max(1) - 1);
            }
        }
        stages.ipus.resize(stages.ipus.len().max(1), 0);
        Ok(stages)
    }

    /// The user's stages, as a pipeline unless the options or too few batches rule that out.
    pub(crate) fn for_options(model: &Graph, options: &Options) -> Result<Partition> {
        let is_phased = options.execution == Some(Execution::Phased)
            && Partition::given(model, false)?.is_spread();
        Partition::preferred(options, |overlaps| Partition::of_blocks(model, overlaps, is_phased))
    }

    /// The same choice for any `stages`, which are told whether to be a pipeline.
    pub(crate) fn preferred(
        options: &Options,
        stages: impl Fn(bool) -> Result<Self>,
    ) -> Result<Self> {
        let stages =
            |is_pipelined| Ok(Partition { width: options.width(), ..stages(is_pipelined)? });
        let sharded: Partition = stages(false)?;
        ensure!(sharded.chips() <= MAX_CHIPS, "a replica has at most {MAX_CHIPS} chips");
        match (stages(true).and_then(|it| it.filled(options)), options.execution) {
            (_, Some(Execution::Sharded | Execution::Phased)) | (Err(_), None) => Ok(sharded),
            (pipelined, _) => pipelined,
        }
    }

    /// This pipeline, if a call has the batches to fill it.
    fn filled(self, options: &Options) -> Result<Partition> {
        let (count, training) = (self.ipus.len(), options.purpose.training.as_ref());
        let (what, batches, depth) = match training {
            // The last stage's backward pass follows its forward pass at once.
            Some(it) => ("steps of gradient accumulation", it.accumulation(), 2 * count - 1),
            None => ("device iterations", options.iterations().get(), count),
        };
        ensure!(
            depth <= batches,
            "a pipeline of {count} stages needs at least {depth} {what}, but has {batches}. Give it \
             more, or shard the model"
        );
        Ok(self)
    }

    /// One stage on each chip. Each but the first starts at one of the nodes `cuts`.
    pub fn cut_at(model: &Graph, cuts: &[usize], is_pipelined: bool) -> Partition {
        let stage = |at: usize| cuts.partition_point(|&cut| cut <= at);
        let of_nodes = (0..model.nodes().len()).map(stage).collect();
        let (ipus, (spans, phases)) = ((0..=cuts.len()).collect(), Default::default());
        Partition { ipus, width: 1, spans, of_nodes, is_pipelined, phases }
    }

    /// `model` with each op's stage as its label, if there is any choice.
    pub fn label(&self, model: &Graph) -> Result<Graph> {
        let is_labelled = |at: usize| self.is_spread() && is_placed(&model.nodes()[at]);
        let graph = labelled(model, &|at| is_labelled(at).then(|| self.of_nodes[at] * self.width))?;
        if self.spans.is_empty() {
            return Ok(graph);
        }
        let mut rewriter = Rewriter::new(&graph)?;
        for (at, mut node) in graph.nodes().iter().cloned().enumerate() {
            if let Some(span) = self.spans.get(&at) {
                let shares = span.iter().flat_map(|&(stage, share)| {
                    (0..self.width)
                        .map(move |rank| format!("{}:{share}", stage * self.width + rank))
                });
                let others = node.location.attributes().to_vec().into_iter();
                let attributes = others.chain([(SPAN.to_owned(), join(shares, ","))]);
                node.location = node.location.with_attributes(attributes);
            }
            rewriter.copy(&node, |region| Ok(region.clone()))?;
        }
        rewriter.finish()
    }

    /// How many chips they need.
    pub fn chips(&self) -> usize {
        self.ipus.iter().max().map_or(1, |last| last + 1).saturating_mul(self.width)
    }

    /// The chip of the ops with this label.
    pub(crate) fn chip_of(&self, label: usize) -> usize {
        self.ipus[label / self.width] * self.width + label % self.width
    }

    /// Whether there is more to them than one stage on the first chip.
    pub fn is_spread(&self) -> bool {
        self.ipus != [0] || self.width > 1
    }

    /// Whether any op may be split over chips.
    pub(crate) fn splits_ops(&self) -> bool {
        self.width > 1 || !self.spans.is_empty()
    }

    /// Whether batches overlap.
    pub fn overlaps(&self) -> bool {
        self.is_pipelined && self.ipus.len() > 1
    }

    /// The label of each node of a labelled graph. One without a label goes where its operands are.
    pub(crate) fn of_each(&self, graph: &Graph) -> Vec<usize> {
        let mut all = Vec::new();
        for node in graph.nodes() {
            let earlier = node.operands.iter().filter_map(|&value| graph.producer_index(value));
            let label = stage_of(&node.location).filter(|_| self.is_spread());
            all.push(label.or_else(|| earlier.map(|at| all[at]).max()).unwrap_or(0));
        }
        all
    }

    /// For how many batches a stage stashes what its backward pass reads. The last needs no stash.
    pub(crate) fn stashes(&self, label: usize) -> usize {
        let later = self.ipus.len() - 1 - label / self.width;
        if self.overlaps() && later > 0 { 2 * later + 1 } else { 0 }
    }

    /// Whether two labelled nodes run on different chips or at different times, so that no loop can
    /// hold both. In a pipeline, only the last stage runs its backward pass with its forward pass.
    pub(crate) fn separates(&self, a: &Node, b: &Node) -> bool {
        let turn = |node: &Node| {
            let stage = stage_of(&node.location)?;
            let waits = self.overlaps() && stage / self.width + 1 < self.ipus.len();
            Some((stage, waits && node.location.is_gradient()))
        };
        self.is_spread() && turn(a).zip(turn(b)).is_some_and(|(a, b)| a != b)
    }

    fn ensure_forwards(&self, model: &Graph) -> Result<()> {
        for (node, &stage) in model.nodes().iter().zip(&self.of_nodes) {
            let producers = node.operands.iter().filter_map(|&value| model.producer_index(value));
            let mut producers = producers.filter(|&at| is_placed(&model.nodes()[at]));
            if let Some(at) = producers.find(|&at| self.of_nodes[at] > stage && is_placed(node)) {
                let error = invalid!(
                    "it is in stage {stage} of the pipeline, but reads the result of {} in stage {}. \
                     To come back to a chip, give the block a later stage, as \
                     AutoStage.AutoIncrement does, or shard the model",
                    model.nodes()[at].origin(),
                    self.of_nodes[at]
                );
                return Err(error.at(&node.origin()));
            }
        }
        Ok(())
    }
}

/// The label and the relative size of each piece of an op that spans stages.
pub(crate) fn span_of(location: &Location) -> Option<Vec<(usize, usize)>> {
    let piece = |text: &str| {
        let (label, share) = text.split_once(':')?;
        label.parse().ok().zip(share.parse().ok())
    };
    location.attribute(SPAN)?.split(',').map(piece).collect()
}

/// Whether a node computes anything. Only such a node starts or ends a stage.
pub fn does_work(node: &Node) -> bool {
    !node.results.is_empty() && !matches!(node.op, Op::Constant(_) | Op::Core(CoreOp::View(_)))
}

/// Whether a node's stage means anything. The others go where their values are.
fn is_placed(node: &Node) -> bool {
    !matches!(node.op, Op::Constant(_) | Op::VarUpdate | Op::Objective)
}

/// The stage and the chip that the user has given. Each defaults to the other.
fn requested(location: &Location) -> Result<Option<(usize, usize)>> {
    let number = |key: &str| {
        let parse = |text: &str| text.parse().map_err(|_| invalid!("`{key}` cannot be {text:?}"));
        location.attribute(key).map(parse).transpose()
    };
    let (stage, ipu) = (number(STAGE)?, number(IPU)?);
    let Some((stage, ipu)) = stage.or(ipu).zip(ipu.or(stage)) else { return Ok(None) };
    ensure!(ipu < MAX_CHIPS, "there is no IPU {ipu}; a replica has at most {MAX_CHIPS}");
    Ok(Some((stage, ipu)))
}

fn ensure_one_block(node: &Node) -> Result<()> {
    let (mut pending, mut blocks) = (vec![node], BTreeSet::new());
    let is_whole = matches!(node.op, Op::Repeat(_) | Op::While | Op::If);
    while let Some(inner) = pending.pop().filter(|_| is_whole) {
        blocks.extend(requested(&inner.location)?);
        pending.extend(inner.regions.iter().flat_map(Graph::nodes));
    }
    let why = "a loop or a branch runs on one chip, so no block can begin within it";
    if blocks.len() > 1 { Err(Error::unsupported(why).at(&node.origin())) } else { Ok(()) }
}
