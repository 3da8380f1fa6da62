//! The description in a file of format 2, as JSON. It differs from format 1 in that loops, branches
//! and calls hold their steps, in having more dtypes, scalar ops and a wide sum, and in its links,
//! rings of replicas, IO tiles and loops that end on a value.
//!
//! Like those of format 1, these types never change.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use poptile_graph::{self as graph, Result, ensure, invalid};
use poptile_ipu::{self as ipu, StepKind as Kind};
use {poptile_ir as ir, poptile_kernels as kernels};

use self::ops::{Kernel, Optimized};
use super::convert::{Load, Store, by_name, conversions, enums, structs};
use super::format_1::{
    Collective, Delivery, FloatControl, Layout, LiveReceive, LiveSend, Location, Mapping, Partials,
    RemoteSlot, Rounds, SlicedChain, Split, StageCut, Texts, Training, Transfer, check_depth,
    declare_ops,
};

declare_ops! {
    op [While]
    unary [Rsqrt, Sigmoid, Swish, GeluErf, GeluTanh]
    binary [
        ReluGradient, SigmoidGradient, TanhGradient, SwishGradient, GeluErfGradient,
        GeluTanhGradient
    ]
    reduce [WideSum,]
}

structs! {
    Description = super::Description {
        written_by: String, settings: Settings, weights: Vec<Port>, values: Table,
        attachments: Table, tensor_names: Vec<String>, texts: BTreeMap<String, Texts>,
        programs: Programs,
    }
    Placed = super::container::Placed { ty: TensorType, offset: Option<usize> }
    Port { name: String, ty: TensorType }
    Settings = crate::settings::Settings {
        floats: FloatControl, training: Option<Training>, iterations: NonZeroUsize,
        precision: Option<DType>, keep_f32: Vec<String>, keep_f16: Vec<String>, partials: Partials,
        stochastic_rounding: bool, seed: u64, automatic_ipus: Option<NonZeroUsize>,
    }
    Programs = super::Programs {
        choices: Choices, state: Table, optimized: Optimized, system: System,
    }
    Choices = crate::stages::Choices {
        declared: [Vec<TensorType>; 2], fit: Option<Fit>, cuts: Vec<StageCut>, is_pipelined: bool,
        batches: usize, pieces: BTreeMap<String, Pieces>,
    }
    Pieces = poptile_passes::Pieces { axis: usize, edges: Vec<usize> }
    Fit = crate::Fit {
        memory_proportion: f64, sliced: Vec<SlicedChain>, recomputed_ops: usize,
        streams_optimizer_state: bool, extra_cycles: i64,
    }
    System = ipu::System {
        inputs: Vec<Port>, input_group: Group, has_synthetic_data: bool, outputs: Vec<Port>,
        updated_inputs: Vec<usize>, replicas: usize, sharded: Vec<Port>,
        weight_groups: BTreeMap<String, Group>, chips: Vec<Program>,
    }
    Program = ipu::Program {
        target: Target, io_tiles: usize, variables: Vec<Variable>, remotes: Vec<Remote>,
        steps: Bodies,
    }
    #[serde(deny_unknown_fields)]
    Target {
        name: String, tiles: usize, bytes_per_tile: usize, clock_ghz: f64,
        f32_macs_per_cycle: usize, f16_macs_per_cycle: usize, f16_partials_macs_per_cycle: usize,
        f8_macs_per_cycle: usize,
        workers: usize, weight_bytes_per_cycle: usize, pass_start_cycles: usize,
        run_start_cycles: usize, vertex_start_cycles: usize, sync_cycles: usize,
        exchange_bytes_per_cycle: usize, message_cycles: usize, tiles_per_shared_bus: usize,
        io_clock_ghz: f64, host_bytes_per_cycle: usize, link_bytes_per_cycle: usize,
        rung_width: usize, torus_chips: usize, link_sync_cycles: usize, link_latency_cycles: usize,
        link_hop_cycles: usize, streaming_bytes: usize, streaming_bytes_per_cycle: usize,
        stack_bytes: usize, codelet_bytes: usize, vertex_bytes: usize, message_bytes: usize,
    }
    Variable = ipu::Variable {
        name: String, ty: TensorType, layout: Layout, address: usize, contents: Contents,
        location: Location,
    }
    Remote = ipu::Remote { name: String, ty: TensorType, slots: usize, is_weight: bool }
    Link = ipu::Link { sends: Vec<Send>, receives: Vec<Receive> }
    Send = LiveSend { peer: usize, ty: TensorType, end: Transfer }
    Receive = LiveReceive { peer: usize, ty: TensorType, end: usize }
    HostCall = ipu::HostCall {
        function: String, arguments: Vec<(TensorType, Option<Transfer>)>,
        results: Vec<(TensorType, Option<usize>)>,
    }
    Group = kernels::Group { size: usize, stride: usize }
    Slot = ipu::Slot { sequence: usize, item: usize, place: Place }
    Gathering = ipu::CollectiveCall {
        op: Collective, group: Group, ty: TensorType, from: Transfer, to: usize,
    }
    Pass = ipu::Pass { group: Group, hops: Vec<Hop> }
    Hop = ipu::Hop { is_forward: bool, from: Transfer, to: usize }
    Step { kind: StepKind, location: Location }
    Compute = ipu::Compute {
        kernel: Kernel, split: Split, inputs: Vec<usize>, output: usize, is_fused: bool,
    }
}

enums! {
    #[serde(rename_all = "lowercase")]
    DType = graph::DType {
        Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64, C64, C128, F8E4M3FN,
        F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, U4, I4, ..others
    }
    Contents = ipu::Contents {
        Temporary, Weight(port: Port, mapping: Mapping), Constant(value: Tensor, mapping: Mapping),
    }
    ChipOp = ir::ChipOp {
        Phase { index: usize, ipu: usize }, PipelineStage { index: usize, ipu: usize },
        IpuCopy { ipu: usize }, Stash { stages: usize, off_chip: bool }, Restore, Offload,
        Collective { op: Collective, replicas: Group }, Meet, Entry { index: usize },
    }
    Place = ipu::Place {
        Forwards, Backwards, Ring { delay: usize },
        Peer { group: Group, ahead: isize, per_round: isize },
    }
    /// A step refers to its bodies by their positions in [`Bodies`].
    StepKind = ipu::StepKind {
        Exchange(deliveries: Vec<Delivery>), Compute(compute: Compute), Take(slot: Slot),
        Put(slot: Slot), StreamIn { input: usize, to: usize, mapping: Mapping },
        StreamOut { output: usize, transfer: Transfer },
        Load { from: RemoteSlot, to: usize, mapping: Mapping },
        Store { to: RemoteSlot, transfer: Transfer }, Link(link: Link), Collective(call: Gathering),
        Pass(pass: Pass), Prefetch(to: usize), Drain(from: usize),
        HostCall(call: HostCall), Check { condition: usize, message: String }, ..others
    } + {
        Repeat { count: usize, body: usize }, When { rounds: Rounds, body: usize },
        While { condition: usize, body: usize }, If { condition: usize, then: usize, otherwise: usize },
        Call { function: String, body: usize }, Entry { name: String, body: usize },
    }
}

type Table = BTreeMap<String, Placed>;
type TensorType = (DType, Vec<usize>);
/// With its bytes in base 64.
type Tensor = (TensorType, String);

/// The last holds the outermost steps. The list is flat because JSON readers limit nesting.
type Bodies = Vec<Vec<Step>>;

conversions! {
    Port = ipu::Port:
        |Port { name, ty }| Ok(ipu::Port::new(name, ty.load()?)),
        |port| Ok(Port { name: port.name.clone(), ty: Store::store(&port.ty)? });
    Target = ipu::Target: |target| by_name(&target), |target| by_name(target);
    Bodies = Vec<ipu::Step>:
        |bodies| {
            let last = bodies.len().saturating_sub(1);
            let mut bodies: Vec<_> = bodies.into_iter().map(Some).collect();
            let steps = nest(&mut bodies, last, 0)?;
            ensure!(bodies.iter().all(Option::is_none), "a body belongs to no step");
            Ok(steps)
        },
        |steps| {
            let mut bodies = Vec::new();
            flatten(steps, &mut bodies).map(|_| bodies)
        };
}

/// Appends the bodies within `steps` and then `steps` itself, and gives the position of that.
fn flatten(steps: &[ipu::Step], bodies: &mut Bodies) -> Result<usize> {
    use StepKind::{Call, Entry, If, Repeat, When, While};
    let mut add = |body| flatten(body, bodies);
    let mut stored = Vec::new();
    for ipu::Step { kind, location } in steps {
        let kind = match kind {
            Kind::Repeat { count, body } => Repeat { count: *count, body: add(body)? },
            Kind::While { condition, body } => While { condition: condition.0, body: add(body)? },
            Kind::When { rounds, body } => When { rounds: Store::store(rounds)?, body: add(body)? },
            Kind::Call { function, body } => Call { function: function.clone(), body: add(body)? },
            Kind::Entry { name, body } => Entry { name: name.clone(), body: add(body)? },
            Kind::If { condition, then, otherwise } => {
                If { condition: condition.0, then: add(then)?, otherwise: add(otherwise)? }
            }
            _ => Store::store(kind)?,
        };
        stored.push(Step { kind, location: Store::store(location)? });
    }
    bodies.push(stored);
    Ok(bodies.len() - 1)
}

/// Takes the body at position `at` out of `bodies`, with those within it.
fn nest(bodies: &mut [Option<Vec<Step>>], at: usize, depth: usize) -> Result<Vec<ipu::Step>> {
    use StepKind::{Call, Entry, If, Repeat, When, While};
    check_depth(depth)?;
    let steps = bodies.get_mut(at).and_then(Option::take);
    let steps = steps.ok_or_else(|| invalid!("body {at} is missing, or used twice"))?;
    let mut take = |at| nest(bodies, at, depth + 1);
    let step = |Step { kind, location }| {
        let kind = match kind {
            Repeat { count, body } => Kind::Repeat { count, body: take(body)? },
            While { condition, body } => {
                Kind::While { condition: condition.load()?, body: take(body)? }
            }
            When { rounds, body } => Kind::When { rounds: rounds.load()?, body: take(body)? },
            Call { function, body } => Kind::Call { function, body: take(body)? },
            Entry { name, body } => Kind::Entry { name, body: take(body)? },
            If { condition, then, otherwise } => {
                let condition = condition.load()?;
                Kind::If { condition, then: take(then)?, otherwise: take(otherwise)? }
            }
            _ => kind.load()?,
        };
        Ok(ipu::Step { kind, location: location.load()? })
    };
    steps.into_iter().map(step).collect()
}
