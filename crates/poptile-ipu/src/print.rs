//! The text of the `tiles` stage. `docs/stages.md` explains how to read it.

use std::fmt::{self, Display, Formatter, Write};

use poptile_graph::text::{Name, Style, join};
use poptile_graph::{Dims, Mapping, MappingAxis};
use poptile_kernels::{Group, Kernel};

use crate::{
    AxisCut, CollectiveCall, Compute, Contents, Delivery, Hop, HostCall, Link, Message, Pass,
    Place, Port, Program, Remote, RemoteSlot, Rounds, Slot, Step, StepKind, System, Transfer,
    Variable, VariableId,
};

impl System {
    /// The stage's text. A temporary variable is declared before the step that first writes it.
    pub fn text(&self, style: Style) -> String {
        let mut text = format!("tiles on {} {{\n", self.title());
        for (ipu, chip) in self.chips.iter().enumerate() {
            if self.chips.len() == 1 {
                chip.print(self, style, 0, &mut text);
            } else {
                let _ = writeln!(text, "  ipu {ipu} {{");
                chip.print(self, style, 1, &mut text);
                text += "  }\n";
            }
        }
        text + "}\n"
    }

    /// `mk2`, `4 x mk2` or `2 replicas of 4 x mk2`.
    pub(crate) fn title(&self) -> String {
        let count = |count: usize, word: &str| (count > 1).then(|| format!("{count} {word} "));
        let counts = [count(self.replicas, "replicas of"), count(self.chips.len(), "x")];
        format!("{}{}", join(counts.into_iter().flatten(), ""), Name(&self.target().name))
    }
}

impl Program {
    fn print(&self, system: &System, style: Style, indent: usize, text: &mut String) {
        let mut line = |line: &str| {
            let _ = writeln!(text, "{}{line}", "  ".repeat(indent + 1));
        };
        for Remote { name, ty, slots, is_weight } in &self.remotes {
            let ring = if *slots > 1 { format!(" x {slots}") } else { String::new() };
            let keyword = if *is_weight { "weight" } else { "var" };
            line(&format!("{keyword} remote.{}: {ty}{ring}", Name(name)));
        }
        let mut declared: Vec<_> = self.variables.iter().map(Variable::is_resident).collect();
        for variable in self.variables.iter().filter(|variable| variable.is_resident()) {
            line(&placed(variable, style));
        }
        self.print_steps(&self.steps, system, style, &mut declared, &mut line);
    }

    fn print_steps(
        &self,
        steps: &[Step],
        system: &System,
        style: Style,
        declared: &mut [bool],
        line: &mut dyn FnMut(&str),
    ) {
        for Step { kind, location } in steps {
            for id in kind.writes() {
                if !std::mem::replace(&mut declared[id.0], true) {
                    line(&placed(&self[id], style));
                }
            }
            let fused = match kind {
                StepKind::Compute(Compute { kernel: Kernel::Map(map), .. }) => {
                    Some(map.locations())
                }
                _ => None,
            };
            let mark = style.mark([location].into_iter().chain(fused.into_iter().flatten()));
            line(&(self.head(system, kind, &style.place(location)) + &mark));
            let details = match kind {
                StepKind::Exchange(all) => all.iter().flat_map(|d| self.delivery(d)).collect(),
                StepKind::HostCall(call) => self.host_call(call).collect(),
                StepKind::Link(link) => self.link(link).collect(),
                StepKind::Pass(pass) => pass.hops.iter().map(|hop| self.hop(hop)).collect(),
                _ => Vec::new(),
            };
            details.iter().for_each(|text| line(&format!("  {text}{mark}")));
            let mut bodies = kind.bodies().peekable();
            while let Some(body) = bodies.next() {
                let mut indented = |text: &str| line(&format!("  {text}"));
                self.print_steps(body, system, style, declared, &mut indented);
                line(&format!("}}{}{mark}", if bodies.peek().is_some() { " else {" } else { "" }));
            }
        }
    }

    fn head(&self, system: &System, kind: &StepKind, place: &str) -> String {
        match kind {
            StepKind::Exchange(_) => format!("exchange{place}"),
            StepKind::Compute(compute @ Compute { kernel, split, output, is_fused, .. }) => {
                format!(
                    "{} {} {} {kernel}({}) over {} in {}{place}",
                    if *is_fused { "then" } else { "compute" },
                    self.name(*output),
                    if compute.accumulation().is_some() { "+=" } else { "=" },
                    join(compute.operands().iter().map(|&id| self.name(id)), ", "),
                    Dims(&split.extents),
                    Dims(&split.block),
                )
            }
            StepKind::Take(slot) => {
                format!("copy {} = {}{place}", self.name(slot.item), self.slot(slot))
            }
            StepKind::Put(slot) => {
                format!("copy {} = {}{place}", self.slot(slot), self.name(slot.item))
            }
            StepKind::StreamIn { input, to, mapping } => {
                format!(
                    "stream {}",
                    copy(self.side(*to), host(&system.inputs[*input], mapping), mapping)
                )
            }
            StepKind::StreamOut { output, transfer: Transfer { from, mapping } } => {
                format!(
                    "stream {}",
                    copy(host(&system.outputs[*output], mapping), self.side(*from), mapping)
                )
            }
            StepKind::Load { from, to, mapping } => {
                format!("load {}{place}", copy(self.side(*to), self.remote(*from), mapping))
            }
            StepKind::Store { to, transfer: Transfer { from, mapping } } => {
                format!("store {}{place}", copy(self.remote(*to), self.side(*from), mapping))
            }
            StepKind::Prefetch(id) | StepKind::Drain(id) => {
                format!("{} {}{place}", kind.name(), self.name(*id))
            }
            StepKind::Link(_) => "link".to_owned(),
            StepKind::Collective(CollectiveCall { op, group, ty, from, to }) => {
                let operand = ("operand".to_owned(), ty.elements());
                let operand = copy(operand, self.side(from.from), &from.mapping);
                let group = within(*group, system);
                format!("collective {} = {}({operand}){group}{place}", self.name(*to), op.name())
            }
            StepKind::Pass(Pass { group, .. }) => format!("pass{}{place}", within(*group, system)),
            StepKind::When { rounds, .. } => format!("{rounds} {{"),
            StepKind::HostCall(call) => format!("call host.{}{place}", Name(&call.function)),
            StepKind::Repeat { count, .. } => format!("repeat {count}{place} {{"),
            StepKind::While { condition, .. } => {
                format!("while {}{place} {{", self.name(*condition))
            }
            StepKind::Call { function, .. } => format!("call {}{place} {{", Name(function)),
            StepKind::Entry { name, .. } => format!("entry {} {{", Name(name)),
            StepKind::If { condition, .. } => format!("if {}{place} {{", self.name(*condition)),
            StepKind::Check { condition, message } => {
                format!("fail if {}: {message:?}{place}", self.name(*condition))
            }
        }
    }

    fn name(&self, id: VariableId) -> String {
        format!("%{}", Name(&self[id].name))
    }

    fn slot(&self, slot: &Slot) -> String {
        let position = match slot.place {
            Place::Forwards => "round".to_owned(),
            Place::Backwards => "last - round".to_owned(),
            Place::Ring { delay } => ring(delay, self[slot.sequence].ty.shape[0]),
            Place::Peer { ahead, per_round, .. } => {
                let ahead = if ahead == 0 { String::new() } else { format!("{ahead:+}") };
                format!(
                    "replica{ahead}{}",
                    ["-round", "", "+round"][(per_round.signum() + 1) as usize]
                )
            }
        };
        format!("{}[{position}]", self.name(slot.sequence))
    }

    fn remote(&self, RemoteSlot { remote, delay }: RemoteSlot) -> Side {
        let Remote { name, ty, slots, .. } = &self.remotes[remote];
        let slot = if *slots > 1 { format!("[{}]", ring(delay, *slots)) } else { String::new() };
        (format!("remote.{}{slot}", Name(name)), ty.elements())
    }

    fn link(&self, Link { sends, receives }: &Link) -> impl Iterator<Item = String> {
        let sent = sends.iter().map(|Message { peer, ty, end }| {
            copy((format!("ipu{peer}"), ty.elements()), self.side(end.from), &end.mapping)
        });
        sent.chain(receives.iter().map(|got| format!("{} = ipu{}", self.name(got.end), got.peer)))
    }

    fn hop(&self, Hop { is_forward, from, to }: &Hop) -> String {
        let (name, elements) = self.side(*to);
        let neighbour = if *is_forward { "next" } else { "previous" };
        copy((format!("{neighbour}.{name}"), elements), self.side(from.from), &from.mapping)
    }

    fn host_call(
        &self,
        HostCall { arguments, results, .. }: &HostCall,
    ) -> impl Iterator<Item = String> {
        let sent = arguments.iter().enumerate().filter_map(|(i, (ty, transfer))| {
            let Transfer { from, mapping } = transfer.as_ref()?;
            Some(copy((format!("argument{i}"), ty.elements()), self.side(*from), mapping))
        });
        let received = results.iter().enumerate();
        sent.chain(
            received.filter_map(|(i, (_, to))| Some(format!("{} = result{i}", self.name((*to)?)))),
        )
    }

    fn side(&self, id: VariableId) -> Side {
        (self.name(id), self[id].ty.elements())
    }

    fn delivery(&self, Delivery { to, fill, transfers }: &Delivery) -> Vec<String> {
        let fill = fill
            .map(|value| format!("{} = {}", self.name(*to), value.shortest(self[*to].ty.dtype)));
        let copies = transfers.iter().map(|t| copy(self.side(*to), self.side(t.from), &t.mapping));
        fill.into_iter().chain(copies).collect()
    }
}

/// One end of a copy: its name, and how many elements it has.
type Side = (String, usize);

/// The groups that a step works in, unless all replicas are one.
fn within(group: Group, system: &System) -> String {
    if group.size == system.replicas { String::new() } else { format!(" in {group}") }
}

fn ring(delay: usize, length: usize) -> String {
    if delay == 0 { format!("round % {length}") } else { format!("(round - {delay}) % {length}") }
}

fn host(port: &Port, part: &Mapping) -> Side {
    let next = if part.elements() < port.ty.elements() { ".next" } else { "" };
    (format!("host.{}{next}", Name(&port.name)), part.elements())
}

/// `%a = %b` for a whole copy, or else `%a[8i+j] = %b[3+i+4j] for i<4, j<8`.
fn copy((to, written): Side, (from, available): Side, mapping: &Mapping) -> String {
    let axes = mapping.merged_axes();
    let is_run = matches!(axes[..], [] | [MappingAxis { from: 1, to: 1, .. }]);
    if is_run && [written, available] == [mapping.elements(); 2] {
        return format!("{to} = {from}");
    }
    let letter =
        |axis: usize| ('i'..='z').nth(axis).map_or_else(|| format!("i{axis}"), String::from);
    let formula = |start: usize, stride: fn(&MappingAxis) -> isize| {
        let terms = axes.iter().enumerate().map(|(axis, steps)| match stride(steps) {
            0 => String::new(),
            1 => format!("+{}", letter(axis)),
            -1 => format!("-{}", letter(axis)),
            by => format!("{by:+}{}", letter(axis)),
        });
        let formula = format!("{start}{}", join(terms, ""));
        formula.strip_prefix("0+").unwrap_or(&formula).to_owned()
    };
    let bounds =
        axes.iter().enumerate().map(|(axis, steps)| format!("{}<{}", letter(axis), steps.size));
    format!(
        "{to}[{}] = {from}[{}]{}{}",
        formula(mapping.to, |axis| axis.to as isize),
        formula(mapping.from, |axis| axis.from),
        if axes.is_empty() { "" } else { " for " },
        join(bounds, ", "),
    )
}

fn placed(variable: &Variable, style: Style) -> String {
    let mark = style.mark([&variable.location]);
    format!("{} at {}{mark}", variable.declaration(), variable.address)
}

impl Variable {
    /// Its name, type and layout, as the texts of a plan and of a tile program give them.
    pub fn declaration(&self) -> String {
        let Variable { name, ty, layout, .. } = self;
        let keyword = match self.contents {
            Contents::Temporary => "var",
            Contents::Weight(..) => "weight",
            Contents::Constant(..) => "constant",
        };
        let list = |field: fn(&AxisCut) -> usize| {
            Dims(&layout.cuts.iter().map(field).collect::<Vec<_>>()).to_string()
        };
        let mut text = format!("{keyword} %{}: {ty}", Name(name));
        if layout.block() != ty.shape {
            text += &format!(" in {}", list(|cut| cut.extent));
        }
        if layout.cuts.iter().any(|cut| cut.step != cut.extent) {
            text += &format!(" every {}", list(|cut| cut.step));
        }
        if !layout.order.iter().filter(|&&axis| layout.cuts[axis].extent > 1).is_sorted() {
            text += &format!(" order {}", Dims(&layout.order));
        }
        text += &format!(" on {:?}", layout.tile_range());
        if layout.cuts.iter().any(|cut| cut.parts > 1) {
            text += &format!(" by {}", list(|cut| cut.tile_stride));
        }
        text
    }
}

impl Display for Rounds {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "rounds {}..{}", self.first, self.last() + 1)?;
        if self.step == 1 { Ok(()) } else { write!(f, " by {}", self.step) }
    }
}
