//! Looking at a compile: its page, its trace, its snapshots, and single passes.

mod diff;
mod passes;
mod snapshot;

use std::sync::Arc;
use std::time::Instant;

use poptile_graph::text::Style;
use poptile_graph::{OutOfMemory, Result};
use poptile_ipu::{Profile, System};
use poptile_report::Compile;

pub use self::passes::PassResult;
pub use self::snapshot::{SnapshotMode, SnapshotOptions, SnapshotOutcome};
use crate::pipeline::Goal;
use crate::stages::Stages;
use crate::{Executable, Model, Options, Report, Session, Stage};

/// A compile to look at. Unlike an [`Executable`], it need not fit. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Review {
    name: String,
    stages: Arc<Stages>,
    style: Style,
    report: Arc<Report>,
    /// That of a call, in place of the one in `stages`.
    profile: Option<Arc<Profile>>,
}

impl Model {
    /// Compiles the model to look at. If it does not fit, the review is of the plan that came
    /// nearest.
    pub fn review(&self, options: &Options) -> Result<Review> {
        let start = Instant::now();
        let stages = options.in_pool(|| Stages::up_to(Goal::Draft, self, options))?;
        let report = Report::new(&stages, self.load_time + start.elapsed());
        Ok(Review::new(Arc::new(stages), options.hosting.style, report))
    }

    /// One of the graph stages, up to `optimized`, in Graphviz's DOT language.
    pub fn dot(&self, stage: Stage, options: &Options) -> Result<String> {
        options
            .in_pool(|| Stages::up_to(stage.into(), self, options))?
            .dot(stage, options.hosting.style)
    }
}

impl Executable {
    /// This compile, to look at.
    pub fn review(&self) -> Review {
        Review::new(self.0.parts.stages.clone(), self.0.parts.hosting.style, self.report())
    }
}

impl Session {
    /// The executable's review, with this session's [report](Session::report). Its timeline and its
    /// `profile` stage count the same rounds as that does.
    pub fn review(&self) -> Review {
        let profile = self.latest_profile().map(Arc::new);
        let report = Arc::new(self.report_with(profile.as_deref()));
        Review { report, profile, ..self.executable().review() }
    }
}

impl Review {
    fn new(stages: Arc<Stages>, style: Style, report: Report) -> Review {
        Review { name: "model".to_owned(), stages, style, report: Arc::new(report), profile: None }
    }

    /// What the page calls it.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Review {
        Review { name: name.into(), ..self }
    }

    /// Whether the texts of the stages have each op's file and line.
    #[must_use]
    pub fn source_lines(self, enabled: bool) -> Review {
        Review { style: Style { sources: enabled, ..self.style }, ..self }
    }

    /// Cycles and memory.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Why it does not fit, if it does not.
    pub fn refusal(&self) -> Option<&OutOfMemory> {
        self.stages.refusal()
    }

    /// The graph of the `ir` stage, which a saved executable lacks.
    pub(crate) fn ir(&self) -> Option<&poptile_ir::Graph> {
        self.stages.ir.as_ref()
    }

    /// The text of a stage.
    pub fn stage(&self, stage: Stage) -> String {
        self.text(stage, self.style)
    }

    /// One of the graph stages in Graphviz's DOT language.
    pub fn dot(&self, stage: Stage) -> Result<String> {
        self.stages.dot(stage, self.style)
    }

    /// A page that explains the compile. It is one file, and needs no network.
    pub fn html(&self) -> String {
        poptile_report::page(&[self.for_page()])
    }

    /// The same page with a second compile, and the differences between the two.
    pub fn html_against(&self, other: &Review) -> String {
        poptile_report::page(&[self.for_page(), other.for_page()])
    }

    /// The timeline of one call in Chrome's trace format, which Perfetto opens.
    pub fn trace(&self) -> String {
        let (system, profile) = self.lowered();
        poptile_report::trace(system, profile)
    }

    fn lowered(&self) -> (&System, &Profile) {
        let (system, profile) = self.stages.lowered();
        (system, self.profile.as_deref().unwrap_or(profile))
    }

    fn text(&self, stage: Stage, style: Style) -> String {
        match &self.profile {
            Some(profile) if stage == Stage::Profile => profile.text(self.lowered().0, style),
            _ => self.stages.text(stage, style),
        }
    }

    fn for_page(&self) -> Compile<'_> {
        let (system, profile) = self.lowered();
        let stages = Stage::ALL.iter().filter(|&&stage| self.stages.has(stage));
        let style = Style { sources: false, marks: true };
        let remedies = self.refusal().map(OutOfMemory::advice).unwrap_or_default();
        Compile {
            name: &self.name,
            report: serde_json::to_value(&*self.report)
                .expect("a report has no map with other keys than text"),
            remedies,
            system,
            profile,
            stages: stages.map(|&stage| (stage.name(), self.text(stage, style))).collect(),
        }
    }
}
