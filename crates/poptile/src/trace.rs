//! Tracing Rust models that are written with `tch`. It needs the feature `tch`, and libtorch.
//!
//! ```
//! use poptile::{Model, Options};
//! use tch::{Device, Kind, Tensor, nn};
//!
//! let store = nn::VarStore::new(Device::Cpu);
//! let layer = nn::linear(store.root() / "fc", 4, 2, Default::default());
//! let x = Tensor::randn([3, 4], (Kind::Float, Device::Cpu));
//!
//! let model = Model::trace_module(&layer, &store, &x)?;
//! let mut session = model.compile(&Options::new())?.session()?;
//! let outputs = session.run(&[poptile::trace::from_tch(&x)?.view()])?;
//! assert!(poptile::trace::to_tch(&outputs[0])?.allclose(&x.apply(&layer), 1e-5, 1e-6, false));
//! # Ok::<(), poptile::Error>(())
//! ```

use std::time::Instant;

pub use poptile_trace::{from_tch, to_tch};
use tch::nn::{ModuleT, VarStore};

use crate::model::Source;
use crate::{Model, Result};

impl Model {
    /// Traces `forward` on example `inputs`, which fix the shapes and dtypes. The variables of
    /// `store` become the model's weights, under their names. Neither they nor the inputs change.
    ///
    /// A trace sees ops on tensors and nothing else:
    /// - A value read from a tensor into Rust would be frozen. So `forward` is traced again with
    ///   other values, and refused if the graph differs. A branch that both runs take the same way
    ///   is not found.
    /// - Making a tensor from Rust data within `forward` is refused; make it before.
    /// - Tensors that `forward` closes over, and that are not in `store`, are captured by value.
    /// - There are no source lines. An op's scope is the path of the variable that it reads.
    /// - `tch::no_grad` within `forward` leaves no mark, so training on an output whose gradient it
    ///   changes is refused; use `detach`.
    ///
    /// For [`Options::training`](crate::Options::training), call the module with `train` set and
    /// return a loss. Dropout then draws on the device, and batch norm updates its statistics
    /// there. Variables that need no gradient are not trained.
    pub fn trace(
        forward: impl Fn(&[tch::Tensor]) -> Vec<tch::Tensor>,
        store: &VarStore,
        inputs: &[tch::Tensor],
    ) -> Result<Model> {
        let start = Instant::now();
        let captured = poptile_trace::trace(forward, store, inputs)?;
        Ok(Model::new(Source::Captured(Box::new(captured)), start))
    }

    /// [`Model::trace`] of a module of one input, in eval mode. Every `nn::Module` is a `ModuleT`.
    pub fn trace_module(
        module: &impl ModuleT,
        store: &VarStore,
        input: &tch::Tensor,
    ) -> Result<Model> {
        let start = Instant::now();
        let captured = poptile_trace::trace_module(module, store, input)?;
        Ok(Model::new(Source::Captured(Box::new(captured)), start))
    }
}
