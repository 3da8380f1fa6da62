//! The command line's grammar.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::OsStringValueParser;
use clap::{ArgGroup, Args, Parser, Subcommand};
use poptile::{Execution, Ipus, Mode, Overflow, Partials, Stage, TensorKind};

/// The end of a help page, with a line for each call.
macro_rules! examples {
    ($($line:literal),* $(,)?) => { concat!("Examples:", $("\n  poptile ", $line),*) };
}

/// Compiles a PyTorch model for an IPU's tiles, and runs it on a simulated IPU.
#[derive(Parser)]
#[command(name = "poptile", version, args_override_self = true, after_help = examples![
    "run model.pt2",
    "report model.pt2 -o report.html",
    "snapshot model.pt2 --dir snapshots",
    "show model.pt2 --stage tiles --target mk1",
])]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Compile a model, run it, and report cycles and memory
    #[command(after_help = examples![
        "run model.pt2",
        "run model.pt --input x.npy --out results --json",
        "run model.onnx --input x.npy --ipus 4 --device-iterations 8",
    ])]
    Run(Run),
    /// Compile a model, and save it with its weights as an executable
    #[command(after_help = examples!["compile model.pt2 -o model.ptile", "run model.ptile --input x.npy"])]
    Compile(Compile),
    /// Write a page that explains a compile, whether or not the model fits
    #[command(after_help = examples![
        "report model.pt2 -o report.html --trace trace.json",
        "report model.pt2 -o chips.html -- --target mine.toml",
        "report old.pt2 -o change.html --against new.pt2",
    ])]
    Report(Report),
    /// Compare fit, throughput and latency over batch sizes, chips and precisions
    #[command(after_help = examples![
        "sweep model.pt2 --batch-sizes 2,8,32 --precisions f32,f16 -o sweep.svg",
        "sweep model.pt2 --ipus 1,2,4 --targets mk2,bow --device-iterations 8 --json",
    ])]
    Sweep(Sweep),
    /// Compare each stage with its snapshot, and show what a change costs
    #[command(after_help = examples![
        "snapshot model.pt2 --dir snapshots",
        "snapshot model.pt2 --dir snapshots --accept",
        "snapshot model.pt2 --dir snapshots --check --stages ir --max-cycles 500000",
    ])]
    Snapshot(Snapshot),
    /// Print one stage of the compilation, or what one pass did
    #[command(after_help = examples![
        "show model.pt2 --stage ir",
        "show model.pt2 --after fold_batch_norm --diff",
        "show model.pt2 --stage optimized --dot | dot -Tsvg > graph.svg",
    ])]
    Show(Show),
    /// Compare a run with the same in f64, op by op, to find where accuracy is lost
    #[command(after_help = examples!["check model.pt2 --precision f16"])]
    Check(Check),
    /// Write a model as a standard ONNX file
    #[command(after_help = examples!["export model.pt2 -o model.onnx"])]
    Export(Export),
    /// Print a chip as a file that you can edit and give to --target
    #[command(after_help = examples!["target mk2 > mine.toml"])]
    Target {
        /// The chip
        #[arg(value_name = "mk1|mk2|bow|c600|FILE.toml", default_value = "mk2")]
        chip: PathBuf,
    },
    /// Print the script that completes this command in a shell
    #[command(after_help = examples!["completions bash > ~/.local/share/bash-completion/completions/poptile"])]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
#[command(next_help_heading = "Compiling")]
pub struct Common<H: Args = Hardware> {
    /// A .pt file from torch.jit, a .pt2 file from torch.export, an ONNX file, stage text, or
    /// a .ptile executable
    #[arg(help_heading = None)]
    pub model: PathBuf,

    /// Inputs' values, from .npy, .npz or .safetensors. Unnamed ones are taken in order; with none,
    /// the file's samples are used
    #[arg(long, value_name = "[NAME=]FILE.npy")]
    pub input: Vec<String>,

    /// An input's type, where its value is not needed
    #[arg(long, value_name = "[NAME=]1x3x224x224[:DTYPE]")]
    pub shape: Vec<String>,

    /// Weights for a model whose file has none, or in place of some of its own
    #[arg(long, value_name = "FILE.safetensors")]
    pub weights: Option<PathBuf>,

    #[command(flatten)]
    pub hardware: H,

    /// Keep what is compiled in this folder, and reuse it
    #[arg(long, value_name = "DIR", env = "POPTORCH_CACHE_DIR", value_parser = OsStringValueParser::new())]
    pub cache_dir: Option<OsString>,

    #[command(flatten)]
    pub tuning: Tuning,
}

// The options of which `sweep` takes lists instead.
#[derive(Args)]
pub struct Hardware {
    /// The chip [default: mk2]
    #[arg(long, value_name = "mk1|mk2|bow|c600|FILE.toml")]
    pub target: Option<PathBuf>,

    /// Cut the model over this many chips, or over the fewest on which it fits [default: 1]
    #[arg(long, value_name = "N|auto")]
    pub ipus: Option<Ipus>,

    /// Run an f32 model in f16, with f32 inputs and outputs. With f8, products take 8-bit floats
    #[arg(long, value_parser = ["f16", "f8", "f8e4m3fnuz", "f8e5m2fnuz"])]
    pub precision: Option<String>,
}

#[derive(Args)]
pub struct Grid {
    /// The sizes of one batch, which is axis 0 of the inputs [default: the inputs' own]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    pub batch_sizes: Vec<NonZeroUsize>,

    /// The numbers of chips to cut the model over; auto is the fewest on which it fits [default: 1]
    #[arg(long, value_name = "N|auto,...", value_delimiter = ',')]
    pub ipus: Vec<Ipus>,

    /// What the model's f32 ops run in [default: f32]
    #[arg(
        id = "precision",
        long = "precisions",
        alias = "precision",
        value_name = "TYPE,...",
        value_delimiter = ',',
        value_parser = ["f32", "f16", "f8", "f8e4m3fnuz", "f8e5m2fnuz"]
    )]
    pub precisions: Vec<String>,

    /// The chips [default: mk2]
    #[arg(
        long,
        alias = "target",
        value_name = "mk1|mk2|bow|c600|FILE.toml,...",
        value_delimiter = ','
    )]
    pub targets: Vec<PathBuf>,
}

// The options that a saved executable cannot be asked about.
#[derive(Args, PartialEq)]
pub struct Tuning {
    /// Split each layer over this many chips. Without --ipus, those are all the chips
    #[arg(long, value_name = "N", default_value = "1")]
    pub tensor_parallel: NonZeroUsize,

    /// How the chips take turns; pipelined if there are enough device iterations
    #[arg(long, value_name = "pipelined|sharded")]
    pub execution: Option<Execution>,

    /// Run this many batches in each call. Input files hold them all, joined on axis 0
    #[arg(long, value_name = "N", default_value = "1")]
    pub device_iterations: NonZeroUsize,

    /// Run this many copies of the chips, each on batches of its own
    #[arg(long, value_name = "N", default_value = "1")]
    pub replicas: NonZeroUsize,

    /// Keep these in streaming memory, and load them for each op
    #[arg(long, value_name = "weights|activations", value_delimiter = ',')]
    pub off_chip: Vec<TensorKind>,

    /// Set this many tiles aside, so that streams and loads run beside computing
    #[arg(long, value_name = "N", default_value = "0")]
    pub io_tiles: usize,

    /// Leave the host's streams out of the cycles, and run on made-up inputs
    #[arg(long)]
    pub synthetic_data: bool,

    /// An op, by its name in the ir stage, or a module, by its path, that stays in f32
    #[arg(long, value_name = "NAME", requires = "precision")]
    pub keep_f32: Vec<String>,

    /// Likewise one whose products stay in f16, with --precision f8
    #[arg(long, value_name = "NAME", requires = "precision")]
    pub keep_f16: Vec<String>,

    /// What too large an f16 result becomes: 65504, NaN or infinity
    #[arg(long, value_name = "saturate|nan|ieee", default_value = "saturate")]
    pub overflow: Overflow,

    /// Stop at an invalid operation, a division by zero or an overflow
    #[arg(long)]
    pub traps: bool,

    /// Round f16 results up or down at random, without bias
    #[arg(long)]
    pub stochastic_rounding: bool,

    /// The type of the running sums of f16 products
    #[arg(long, value_name = "f32|f16", default_value = "f32")]
    pub partials: Partials,

    /// The share of a tile for one op's temporary memory; searched for by default
    #[arg(long, value_name = "0..1")]
    pub available_memory_proportion: Option<f64>,

    /// A pass to leave out
    #[arg(long, value_name = "PASS")]
    pub skip_pass: Vec<String>,

    /// Cut every op over as many tiles as it can use, to test a small model's exchanges
    #[arg(long)]
    pub finest_split: bool,
}

impl Tuning {
    /// Whether none of them is given.
    pub fn is_default(&self) -> bool {
        #[derive(Parser)]
        struct Alone {
            #[arg(long)]
            precision: bool,
            #[command(flatten)]
            tuning: Tuning,
        }
        *self == Alone::parse_from([""]).tuning
    }
}

#[derive(Args)]
pub struct Compile {
    /// The file to write
    #[arg(short, long, value_name = "FILE.ptile")]
    pub out: PathBuf,

    /// Print the report alone, as JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Run {
    /// tiles simulates; strict also poisons dead memory; evaluate computes on whole tensors
    #[arg(long, value_name = "tiles|strict|evaluate", default_value = "tiles")]
    pub mode: Mode,

    /// Write the outputs of the last call there, as 0.npy, 1.npy, ...
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,

    /// Call the model this many times, and report the median time
    #[arg(long, value_name = "N", default_value = "1")]
    pub repeat: NonZeroUsize,

    /// Print the report alone, as JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Export {
    /// The file to write
    #[arg(short, long, value_name = "FILE.onnx")]
    pub out: PathBuf,

    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Report {
    /// The page to write
    #[arg(short, long, value_name = "FILE.html")]
    pub out: PathBuf,

    /// Also write the timeline in Chrome's trace format, for Perfetto
    #[arg(long, value_name = "FILE.json")]
    pub trace: Option<PathBuf>,

    /// Compare with a compile of this model
    #[arg(long, value_name = "MODEL")]
    pub against: Option<PathBuf>,

    #[command(flatten)]
    pub common: Common,

    /// Compare with a compile that also has these options
    #[arg(last = true, help_heading = "Comparing", value_name = "OPTIONS")]
    pub changes: Vec<OsString>,
}

#[derive(Args)]
pub struct Sweep {
    /// Write the plot, or the JSON. It may be repeated
    #[arg(short, long, value_name = "FILE.svg|FILE.json")]
    pub out: Vec<PathBuf>,

    /// Print JSON in place of the table
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub common: Common<Grid>,
}

#[derive(Args)]
pub struct Snapshot {
    /// The folder of this model's snapshots. Missing ones are written
    #[arg(long, value_name = "DIR")]
    pub dir: PathBuf,

    /// Make the snapshots match the model
    #[arg(long, conflicts_with = "check")]
    pub accept: bool,

    /// Write nothing, and fail if a snapshot is missing, as CI should
    #[arg(long)]
    pub check: bool,

    /// The stages to compare [default: all]
    #[arg(long, value_name = "STAGE,...", value_delimiter = ',')]
    pub stages: Vec<Stage>,

    /// Fail if a call takes more cycles
    #[arg(long, value_name = "N")]
    pub max_cycles: Option<u64>,

    /// Fail if the fullest tile needs more bytes
    #[arg(long, value_name = "N")]
    pub max_tile_bytes: Option<usize>,

    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
#[command(group = ArgGroup::new("what").args(["stage", "after"]).required(true))]
pub struct Show {
    /// The stage to print
    #[arg(long, value_name = "aten|functional|ir|optimized|tiles|profile")]
    pub stage: Option<Stage>,

    /// Stop after this pass, and print its graph. A wrong name lists them
    #[arg(long, value_name = "PASS")]
    pub after: Option<String>,

    /// Print only what that pass changed
    #[arg(long, conflicts_with_all = ["stage", "dot"])]
    pub diff: bool,

    /// Print a graph in Graphviz's DOT language
    #[arg(long)]
    pub dot: bool,

    /// Add each op's file and line
    #[arg(long)]
    pub source_lines: bool,

    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Check {
    /// Your own value for an output, to compare with too. They are taken in order
    #[arg(long, value_name = "FILE.npy")]
    pub expect: Vec<PathBuf>,

    /// The greatest error of an output, as a share of its largest value [default: 1e-4, or 1/32
    /// with f16]
    #[arg(long, value_name = "X", value_parser = tolerance)]
    pub tolerance: Option<f64>,

    /// Print the findings as JSON
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub common: Common,
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| *number >= 0.0).ok_or("give a number that is 0 or more")
}
