//! The description in a file of format 1, as JSON.
//!
//! These types never change: not a name, a field or a variant. Only their conversions follow the
//! compiler. A later format declares the types that differ, and takes the others from here.

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::num::NonZeroUsize;
use std::vec::IntoIter;

use base64::prelude::{BASE64_STANDARD, Engine};
use poptile_graph::{self as graph, Result, ensure, invalid};
use serde::{Deserialize, Serialize};
use {poptile_ipu as ipu, poptile_ir as ir, poptile_kernels as kernels};

use self::ops::{Kernel, Optimized};
use super::convert::{Load, Store, by_name, conversions, enums, structs};

structs! {
    Description -> super::Description {
        written_by: String, settings: Settings, weights: Vec<Port>, values: Table,
        attachments: Table, tensor_names: Vec<String>, texts: BTreeMap<String, Texts>,
        programs: Programs,
    }
    Programs -> super::Programs {
        choices: Choices, state: Table, optimized: Optimized, system: System,
    }
    Placed = super::container::Placed { ty: TensorType, offset: Option<usize> }
    Texts = crate::stages::Texts { marked: String, with_sources: String }
    Choices {
        declared: [Vec<TensorType>; 2], fit: Option<Fit>, cuts: Vec<StageCut>, is_pipelined: bool,
        batches: usize,
    }
    Fit {
        memory_proportion: f64, sliced: Vec<SlicedChain>, recomputed_ops: usize, extra_cycles: i64,
    }
    SlicedChain = crate::SlicedChain { op: String, scope: String, slices: usize }
    StageCut = crate::Cut { ipu: usize, first: String, last: String }
    Port { name: String, ty: TensorType }
    #[derive(Default)]
    #[serde(default)]
    Location {
        #[serde(skip_serializing_if = "String::is_empty")] scope: String,
        #[serde(skip_serializing_if = "String::is_empty")] source: String,
        #[serde(skip_serializing_if = "Option::is_none")] op: Option<String>,
        #[serde(skip_serializing_if = "Vec::is_empty")] attributes: Vec<(String, String)>,
        #[serde(skip_serializing_if = "std::ops::Not::not")] is_gradient: bool,
    }

    // Settings.
    Settings {
        floats: FloatControl, training: Option<Training>, iterations: NonZeroUsize,
        precision: Option<DType>, keep_f32: Vec<String>, partials: Partials,
        stochastic_rounding: bool, seed: u64, automatic_ipus: Option<NonZeroUsize>,
    }
    FloatControl = ir::FloatControl { overflow: Overflow, traps: bool }
    #[serde(deny_unknown_fields)]
    Training {
        optimizer: Option<Optimizer>, groups: Vec<(Vec<String>, Option<Optimizer>)>,
        objective: Option<usize>, accumulation: usize, sum_gradients: bool, accumulator_type: DType,
        loss_scaling: f64, #[serde(default)] automatic_loss_scaling: bool,
        max_grad_norm: Option<f64>,
    }
    #[serde(deny_unknown_fields)]
    Target {
        name: String, tiles: usize, bytes_per_tile: usize, clock_ghz: f64,
        f32_macs_per_cycle: usize, f16_macs_per_cycle: usize, f16_partials_macs_per_cycle: usize,
        workers: usize, weight_bytes_per_cycle: usize, pass_start_cycles: usize,
        run_start_cycles: usize, vertex_start_cycles: usize, sync_cycles: usize,
        exchange_bytes_per_cycle: usize, message_cycles: usize, tiles_per_shared_bus: usize,
        host_bytes_per_cycle: usize, link_bytes_per_cycle: usize, link_latency_cycles: usize,
        link_hop_cycles: usize, streaming_bytes: usize, streaming_bytes_per_cycle: usize,
        stack_bytes: usize, codelet_bytes: usize, vertex_bytes: usize, message_bytes: usize,
    }

    // Graphs.
    Loop = ir::Loop { count: usize, scanned: usize, stacked: usize, reverse: bool }
    Range = graph::Range { start: usize, size: usize, step: usize }
    Window = kernels::Window { sizes: Vec<usize>, strides: Vec<usize>, dilations: Vec<usize> }

    // Tile programs.
    System {
        inputs: Vec<Port>, outputs: Vec<Port>, updated_inputs: Vec<usize>, replicas: usize,
        sharded: Vec<Port>, chips: Vec<Program>,
    }
    Program {
        target: Target, variables: Vec<Variable>, remotes: Vec<Remote>, steps: Vec<Step>,
    }
    Variable = ipu::Variable {
        name: String, ty: TensorType, layout: Layout, address: usize, contents: Contents,
        location: Location,
    }
    Layout = ipu::Layout { first_tile: usize, tiles: usize, cuts: Vec<Cut>, order: Vec<usize> }
    Cut = ipu::AxisCut { parts: usize, step: usize, extent: usize, tile_stride: usize }
    Remote = ipu::Remote { name: String, ty: TensorType, slots: usize, is_weight: bool }
    Step { action: Action, location: Location }
    Delivery = ipu::Delivery { to: usize, fill: Option<Scalar>, transfers: Vec<Transfer> }
    Transfer = ipu::Transfer { from: usize, mapping: Mapping }
    Mapping = graph::Mapping { from: usize, to: usize, axes: Vec<MappingAxis> }
    MappingAxis = graph::MappingAxis { size: usize, from: isize, to: usize }
    Compute = ipu::Compute {
        kernel: Kernel, split: Split, inputs: Vec<usize>, output: usize, is_fused: bool,
    }
    Split = ipu::Split {
        first_tile: usize, extents: Vec<usize>, block: Vec<usize>, order: Vec<usize>,
    }
    Slot = ipu::Slot { sequence: usize, item: usize, place: Place }
    RemoteSlot = ipu::RemoteSlot { remote: usize, delay: usize }
    Link = ipu::Link { sends: Vec<Send>, receives: Vec<Receive> }
    Send = LiveSend { peer: usize, ty: TensorType, end: Transfer }
    Receive = LiveReceive { peer: usize, ty: TensorType, end: usize }
    Gathering { op: Collective, ty: TensorType, from: Transfer, to: usize }
    HostCall = ipu::HostCall {
        function: String, arguments: Vec<(TensorType, Option<Transfer>)>,
        results: Vec<(TensorType, Option<usize>)>,
    }
    Rounds = ipu::Rounds { first: usize, step: usize, count: usize }
}

enums! {
    #[serde(rename_all = "lowercase")]
    DType = graph::DType {
        Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64, C64, C128, ..others
    }
    /// A float is its bits, since JSON has no infinities and no NaN.
    Scalar = graph::Scalar { Bool(value: bool), Int(value: i64), Float(bits: u64), }
    Overflow = ir::Overflow { Saturate, Nan, Ieee, ..others }
    Partials = ir::Partials { F32, F16, ..others }

    // Graphs.
    InputKind = graph::InputKind { Data, Parameter, Buffer, Prepared, }
    ViewOp = graph::ViewOp {
        Reshape(shape: Vec<usize>), Transpose(order: Vec<usize>), Slice(ranges: Vec<Range>),
        Broadcast(shape: Vec<usize>), Reverse(axes: Vec<usize>),
    }
    ChipOp = ir::ChipOp {
        Phase { index: usize, ipu: usize }, PipelineStage { index: usize, ipu: usize },
        IpuCopy { ipu: usize }, Stash { stages: usize, off_chip: bool }, Restore, Offload,
        Collective { op: Collective, replicas: usize }, ..others
    }
    Collective = kernels::Collective { AllReduce, ReduceScatter, AllGather, OwnShard, FromFirst, }

    // Tile programs.
    Contents = ipu::Contents {
        Temporary, Weight(port: Port, mapping: Mapping), Constant(value: Tensor, mapping: Mapping),
    }
    /// `Repeat`, `When`, `If` and `Call` open a bracket, which `End` closes.
    Action = ipu::StepKind {
        Exchange(deliveries: Vec<Delivery>), Compute(compute: Compute), Take(slot: Slot),
        Put(slot: Slot), StreamIn { input: usize, to: usize, mapping: Mapping },
        StreamOut { output: usize, transfer: Transfer },
        Load { from: RemoteSlot, to: usize, mapping: Mapping },
        Store { to: RemoteSlot, transfer: Transfer }, Link(link: Link),
        HostCall(call: HostCall),
        Check { condition: usize, message: String }, ..others
    } + {
        Repeat { count: usize }, When(Rounds), If { condition: usize }, Else,
        Call { function: String }, End, Collective(Gathering),
    }
    Place = ipu::Place { Forwards, Backwards, Ring { delay: usize }, ..others }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[rustfmt::skip]
pub(crate) enum Optimizer {
    Sgd {
        lr: f64, momentum: f64, dampening: f64, nesterov: bool, weight_decay: f64,
        velocity_scaling: f64, velocity_type: DType,
    },
    Adam {
        lr: f64, betas: [f64; 2], eps: f64, weight_decay: f64, decoupled_weight_decay: bool,
        amsgrad: bool, bias_correction: bool, moment_types: [DType; 2],
    },
    RmsProp {
        lr: f64, alpha: f64, eps: f64, weight_decay: f64, momentum: f64, centered: bool,
        tf_variant: bool, moment_types: [DType; 2],
    },
    Lamb {
        lr: f64, betas: [f64; 2], eps: f64, weight_decay: f64, bias_correction: bool,
        max_weight_norm: f64, moment_types: [DType; 2],
    },
}

pub(super) type Table = BTreeMap<String, Placed>;
pub(super) type TensorType = (DType, Vec<usize>);
/// With its bytes in base 64.
pub(super) type Tensor = (TensorType, String);
pub(super) type Pads = Vec<[usize; 2]>;

pub(super) type LiveSend = ipu::Message<ipu::Transfer>;
pub(super) type LiveReceive = ipu::Message<ipu::VariableId>;

// What is read goes through the constructors that a compile uses, so it has their invariants.
conversions! {
    u64 = f64: |bits| Ok(f64::from_bits(bits)), |value| Ok(value.to_bits());
    usize = ipu::VariableId: |at| Ok(ipu::VariableId(at)), |id| Ok(id.0);
    Pads = ir::Pads: |pads| Ok(ir::Pads(pads)), |pads| Ok(pads.0.clone());
    usize = kernels::Group: |size| Ok(kernels::Group::consecutive(size)), |group| Ok(group.size);
    Training = crate::Training: |training| by_name(&training), |training| by_name(training);
    Port = ipu::Port:
        |Port { name, ty }| Ok(ipu::Port::new(name, ty.load()?)),
        |port| Ok(Port { name: port.name.clone(), ty: Store::store(&port.ty)? });
    Location = graph::Location:
        |Location { scope, source, op, attributes, is_gradient }| {
            let place = graph::Location::new(&scope, &source).with_attributes(attributes);
            let place = if is_gradient { place.of_gradient() } else { place };
            Ok(op.map(|op| place.within(&op)).unwrap_or(place))
        },
        |place| Ok(Location {
            scope: place.scope().to_owned(),
            source: place.source().unwrap_or_default().to_owned(),
            op: place.op().map(str::to_owned),
            attributes: place.attributes().to_vec(),
            is_gradient: place.is_gradient(),
        });
}

// A later format has more dtypes, and the same tuples around them.
impl<D: Load<graph::DType>> Load<graph::TensorType> for (D, Vec<usize>) {
    fn load(self) -> Result<graph::TensorType> {
        let ty = graph::TensorType::new(self.0.load()?, self.1);
        ty.check_limits().map(|()| ty)
    }
}

impl<D: Store<graph::DType>> Store<graph::TensorType> for (D, Vec<usize>) {
    fn store(ty: &graph::TensorType) -> Result<Self> {
        Ok((Store::store(&ty.dtype)?, ty.shape.clone()))
    }
}

impl<D: Load<graph::DType>> Load<graph::Tensor> for ((D, Vec<usize>), String) {
    fn load(self) -> Result<graph::Tensor> {
        let ((dtype, shape), text) = self;
        let bytes = BASE64_STANDARD.decode(text).map_err(|why| invalid!("{why}"))?;
        graph::Tensor::from_bytes(dtype.load()?, &shape, &bytes)
    }
}

impl<D: Store<graph::DType>> Store<graph::Tensor> for ((D, Vec<usize>), String) {
    fn store(tensor: &graph::Tensor) -> Result<Self> {
        Ok((Store::store(tensor.ty())?, BASE64_STANDARD.encode(tensor.as_bytes())))
    }
}

impl Load<crate::settings::Settings> for Settings {
    fn load(self) -> Result<crate::settings::Settings> {
        Ok(crate::settings::Settings {
            floats: self.floats.load()?,
            training: self.training.load()?,
            iterations: self.iterations,
            precision: self.precision.load()?,
            keep_f32: self.keep_f32,
            keep_f16: Vec::new(),
            partials: self.partials.load()?,
            stochastic_rounding: self.stochastic_rounding,
            seed: self.seed,
            automatic_ipus: self.automatic_ipus,
        })
    }
}

/// How deep steps may nest. A graph's regions nest 64 deep at most, and a call adds a few loops.
pub(super) fn check_depth(depth: usize) -> Result<()> {
    ensure!(depth <= 128, "loops and branches nest more than 128 deep");
    Ok(())
}

impl Load<crate::stages::Choices> for Choices {
    fn load(self) -> Result<crate::stages::Choices> {
        let Choices { declared, fit, cuts, is_pipelined, batches } = self;
        let (declared, fit, cuts) = (declared.load()?, fit.load()?, cuts.load()?);
        let pieces = BTreeMap::new();
        Ok(crate::stages::Choices { declared, fit, cuts, is_pipelined, batches, pieces })
    }
}

impl Load<crate::Fit> for Fit {
    fn load(self) -> Result<crate::Fit> {
        let Fit { memory_proportion, sliced, recomputed_ops, extra_cycles } = self;
        let (sliced, streams_optimizer_state) = (sliced.load()?, false);
        Ok(crate::Fit {
            memory_proportion,
            sliced,
            recomputed_ops,
            streams_optimizer_state,
            extra_cycles,
        })
    }
}

impl Load<ipu::Target> for Target {
    /// It has one clock for everything. The keys that it lacks are those of the default chip.
    fn load(self) -> Result<ipu::Target> {
        let mut keys: serde_json::Map<_, _> = by_name(&ipu::Target::default())?;
        keys.extend(by_name::<serde_json::Map<_, _>>(&self)?);
        keys["io_clock_ghz"] = self.clock_ghz.into();
        by_name(&keys)
    }
}

impl Load<ipu::System> for System {
    fn load(self) -> Result<ipu::System> {
        let System { inputs, outputs, updated_inputs, replicas, sharded, chips } = self;
        let program = |Program { target, variables, remotes, steps }| {
            Ok(ipu::Program {
                target: target.load()?,
                io_tiles: 0,
                variables: variables.load()?,
                remotes: remotes.load()?,
                steps: nest(&mut steps.into_iter(), replicas, 0, None)?,
            })
        };
        Ok(ipu::System {
            inputs: inputs.load()?,
            input_group: kernels::Group::ALONE,
            has_synthetic_data: false,
            outputs: outputs.load()?,
            updated_inputs,
            replicas,
            sharded: sharded.load()?,
            weight_groups: BTreeMap::new(),
            chips: chips.into_iter().map(program).collect::<Result<_>>()?,
        })
    }
}

/// Reads steps up to the bracket `closer`, or up to the program's end if there is none.
pub(super) fn nest(
    steps: &mut IntoIter<Step>,
    replicas: usize,
    depth: usize,
    closer: Option<Action>,
) -> Result<Vec<ipu::Step>> {
    use Action::{Call, Collective, Else, End, If, Repeat, When};
    use ipu::StepKind as Kind;
    check_depth(depth)?;
    let mut body = Vec::new();
    while let Some(Step { action, location }) = steps.next() {
        let mut until = |closer| nest(steps, replicas, depth + 1, Some(closer));
        let kind = match action {
            Repeat { count } => Kind::Repeat { count, body: until(End)? },
            When(rounds) => Kind::When { rounds: rounds.load()?, body: until(End)? },
            Call { function } => Kind::Call { function, body: until(End)? },
            If { condition } => Kind::If {
                condition: condition.load()?,
                then: until(Else)?,
                otherwise: until(End)?,
            },
            Collective(Gathering { op, ty, from, to }) => Kind::Collective(ipu::CollectiveCall {
                op: op.load()?,
                group: kernels::Group::consecutive(replicas),
                ty: ty.load()?,
                from: from.load()?,
                to: to.load()?,
            }),
            Else | End => {
                let matches = closer.is_some_and(|x| discriminant(&x) == discriminant(&action));
                ensure!(matches, "an `Else` or `End` closes nothing");
                return Ok(body);
            }
            _ => action.load()?,
        };
        body.push(ipu::Step { kind, location: location.load()? });
    }
    ensure!(closer.is_none(), "a loop or branch has no end");
    Ok(body)
}

/// Declares the module `ops`, with the types that hold scalar ops and reductions: those of this
/// format, and a later format's further variants.
#[rustfmt::skip]
macro_rules! declare_ops {
    (op [$($op:ident),*] unary [$($unary:ident),*] binary [$($binary:ident),*] reduce [$($reduce:tt)*]) => { pub(super) mod ops {
        use std::sync::Arc;

        use poptile_graph::{self as graph, Result, ValueId, invalid};
        use {poptile_ir as ir, poptile_kernels as kernels};

        use super::{ChipOp, DType, Tensor, TensorType};
        use $crate::ptile::convert::{Load, Store, conversions, enums, structs};
        use $crate::ptile::format_1::{
            InputKind, Location, Loop, Pads, Partials, Range, Scalar, ViewOp, Window,
        };

        structs! {
            Optimized = poptile_passes::Optimized { prepare: Graph, main: Graph }
            /// A graph or one of its regions. Values are numbered: the inputs, and then the results.
            Block {
                inputs: Vec<(String, InputKind, TensorType)>, nodes: Vec<Node>,
                outputs: Vec<(Option<String>, usize)>,
            }
            /// Its regions are the positions of earlier blocks.
            Node { op: Op, operands: Vec<usize>, regions: Vec<usize>, location: Location }
        }

        enums! {
            Op = ir::Op {
                Constant(value: Tensor), Core(op: CoreOp), Chip(op: ChipOp), Repeat(rounds: Loop), If,
                Call { function: String }, Check { message: String }, Accumulate { count: usize },
                VarUpdate, HostCall { function: String, results: Vec<TensorType> }, $($op,)* ..others
            }
            CoreOp = ir::CoreOp {
                Elementwise(op: ScalarOp), Map(program: MapProgram),
                Reduce { op: ReduceOp, axes: Vec<usize> }, Dot,
                Convolve { strides: Vec<usize>, dilations: Vec<usize>, pads: Pads, groups: usize },
                ReduceWindow { op: ReduceOp, window: Window, pads: Pads }, Lookup,
                Scatter { op: ReduceOp, rows: usize }, Scan { op: ReduceOp, axis: usize },
                Sort { axis: usize }, Iota { size: usize }, View(op: ViewOp), Concat { axis: usize },
                Pad { pads: Pads, value: Scalar }, UpdateSlice { ranges: Vec<Range> }, Checkpoint,
            }
            Kernel = kernels::Kernel {
                Map(program: MapProgram), Reduce(op: ReduceOp, axes: Vec<usize>),
                Window(op: ReduceOp, window: Window), Contract(window: Window, partials: Partials),
                Gather(rows: usize), Scatter(op: ReduceOp, rows: usize), Scan(op: ReduceOp), Sort, Iota,
            }
            ReduceOp = kernels::ReduceOp { Sum, Prod, Max, Min, Merge, $($reduce)* }
            Instruction = kernels::Instruction {
                Load(operand: usize), Constant(value: Scalar),
                Apply { op: ScalarOp, operands: Vec<usize>, location: Location },
            }
            ScalarOp = kernels::ScalarOp {
                Unary(op: UnaryOp), Binary(op: BinaryOp), Where, Cast(to: DType), Bitcast(to: DType),
            }
            UnaryOp = kernels::UnaryOp {
                Neg, Abs, Sign, Not, Floor, Ceil, Round, Trunc, Sqrt, Exp, Expm1, Log, Log1p, Log2, Log10,
                Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh, Erf, Erfc, Lgamma,
                $($unary,)* ..others
            }
            BinaryOp = kernels::BinaryOp {
                Add, Sub, Mul, Div, Rem, Pow, Atan2, Hypot, Gcd, ShiftLeft, ShiftRight, Threefry, Max, Min,
                And, Or, Xor, Equal, NotEqual, Less, LessOrEqual, Greater, GreaterOrEqual,
                $($binary,)* ..others
            }
        }

        type MapProgram = Vec<(Instruction, DType)>;
        /// It ends with the graph's own block, so reading it needs no recursion.
        type Graph = Vec<Block>;

        conversions! {
            MapProgram = Arc<kernels::MapProgram>:
                |instructions| kernels::MapProgram::from_instructions(instructions.load()?).map(Arc::new),
                |program| program.instructions().iter().map(Store::store).collect();
            Graph = ir::Graph:
                |blocks| rebuild(blocks),
                |graph| {
                    let mut blocks = Vec::new();
                    flatten(graph, &mut blocks).map(|_| blocks)
                };
        }

        /// Appends the blocks of `graph`, and gives the position of its own.
        fn flatten(graph: &ir::Graph, blocks: &mut Vec<Block>) -> Result<usize> {
            let mut numbers = vec![0; graph.value_count()];
            let results = graph.nodes().iter().flat_map(|node| &node.results);
            for (number, value) in graph.inputs().iter().map(|x| &x.value).chain(results).enumerate() {
                numbers[value.index()] = number;
            }
            let input = |x: &graph::Input| {
                Ok((x.name.clone(), Store::store(&x.kind)?, Store::store(graph.ty(x.value))?))
            };
            let node = |node: &ir::Node| {
                Ok(Node {
                    op: Store::store(&node.op)?,
                    operands: node.operands.iter().map(|value| numbers[value.index()]).collect(),
                    regions: node.regions.iter().map(|x| flatten(x, blocks)).collect::<Result<_>>()?,
                    location: Store::store(&node.location)?,
                })
            };
            let block = Block {
                inputs: graph.inputs().iter().map(input).collect::<Result<_>>()?,
                nodes: graph.nodes().iter().map(node).collect::<Result<_>>()?,
                outputs: graph
                    .outputs()
                    .iter()
                    .map(|x| (x.name.clone(), numbers[x.value.index()]))
                    .collect(),
            };
            blocks.push(block);
            Ok(blocks.len() - 1)
        }

        fn rebuild(blocks: Vec<Block>) -> Result<ir::Graph> {
            let mut built: Vec<Option<ir::Graph>> = Vec::new();
            for Block { inputs, nodes, outputs } in blocks {
                let (mut graph, mut values) = (ir::Graph::default(), Vec::new());
                let find = |values: &[ValueId], number: usize| {
                    values.get(number).copied().ok_or_else(|| invalid!("value {number} is not defined"))
                };
                for (name, kind, ty) in inputs {
                    values.push(graph.add_input(&name, kind.load()?, ty.load()?)?);
                }
                for Node { op, operands, regions, location } in nodes {
                    let operands = operands.iter().map(|&number| find(&values, number));
                    let operands = operands.collect::<Result<Vec<_>>>()?;
                    let regions: Option<_> = regions.iter().map(|&at| built.get_mut(at)?.take()).collect();
                    let regions = regions.ok_or_else(|| invalid!("a region is missing, or used twice"))?;
                    values.extend(graph.add_node(op.load()?, &operands, regions, location.load()?)?);
                }
                for (name, number) in outputs {
                    graph.add_output(name, find(&values, number)?);
                }
                built.push(Some(graph));
            }
            built.pop().flatten().ok_or_else(|| invalid!("a graph has no block"))
        }
    } };
}
pub(super) use declare_ops;

declare_ops!(op [] unary [] binary [] reduce [..others]);
