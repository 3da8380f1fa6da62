//! What a node's metadata tells about the Python that made it.
//!
//! The module stack is `key,path,class` for each module, joined by `;`. The stack trace is as Python
//! prints it. Both have the innermost last.

use poptile_graph::Location;

use super::schema::{Argument, Node};
use crate::source::{path_within_torch, user_line};

struct Frame<'a> {
    path: &'a str,
    line: &'a str,
    function: &'a str,
    code: &'a str,
}

impl Node {
    pub(super) fn location(&self) -> Location {
        let innermost = self.metadata.nn_module_stack.rsplit(';').next().unwrap_or_default();
        let scope = innermost.rsplit(',').nth(1).unwrap_or_default();
        let frames = self.frames().into_iter().rev().map(|frame| (frame.path, frame.line));
        Location::new(scope, &user_line(frames).unwrap_or_default())
    }

    /// Whether decomposing has taken it out of a block that sets the grad mode.
    pub(super) fn has_lost_grad_mode(&self) -> bool {
        self.metadata.torch_fn.starts_with("wrap_with_set_grad_enabled")
    }

    /// Whether it is a part of an `autograd.Function`.
    pub(super) fn is_in_function(&self) -> bool {
        let frames = self.frames();
        let runs_functions = |frame: &Frame| match path_within_torch(frame.path) {
            Some("utils/checkpoint.py") => frame.function == "forward",
            within => within == Some("_functorch/autograd_function.py"),
        };
        frames.iter().any(runs_functions) || self.is_own_view() || self.has_stray_forward(&frames)
    }

    /// Autograd calls `x.view_as(x)` when a function returns its input.
    fn is_own_view(&self) -> bool {
        match &self.inputs.iter().map(|input| &input.arg).collect::<Vec<_>>()[..] {
            [Argument::Tensor(x), Argument::Tensor(other)] => {
                self.target == "torch.ops.aten.view_as.default" && x.name == other.name
            }
            // Decomposed, it is a view that remembers what it was.
            _ => {
                self.metadata.torch_fn.starts_with("view_as")
                    && self.frames().last().is_some_and(|frame| frame.code.contains(".apply("))
            }
        }
    }

    /// An export that is not strict keeps only the frames named `forward`. A function shows as one
    /// more of those than there are modules.
    fn has_stray_forward(&self, frames: &[Frame]) -> bool {
        let callers = [""].into_iter().chain(frames.iter().map(|frame| frame.code));
        let forwards = frames.iter().zip(callers).filter(|(frame, _)| frame.function == "forward");
        let classes = self.metadata.nn_module_stack.split(';').filter_map(|x| x.rsplit(',').next());
        let is_applied = forwards.clone().any(|(_, caller)| caller.contains(".apply("));
        if is_applied && forwards.clone().count() > classes.clone().count() {
            return true;
        }
        // Without `apply` in sight, those with another explanation do not count: PyTorch's own, one
        // that is called by name, and a wrapper that passes keywords on, which a function never has.
        let unexplained = forwards.filter(|(frame, caller)| {
            path_within_torch(frame.path).is_none()
                && !frame.path.starts_with("<eval_with_key>")
                && !caller.contains(".forward(")
                && !frame.code.contains("(*args, **kwargs)")
        });
        unexplained.count() > classes.filter(|class| !class.starts_with("torch.")).count()
    }

    fn frames(&self) -> Vec<Frame<'_>> {
        let entries = self.metadata.stack_trace.split("File \"").skip(1);
        let frames = entries.filter_map(|entry| {
            let (head, code) = entry.split_once('\n').unwrap_or((entry, ""));
            let (path, rest) = head.rsplit_once("\", line ")?;
            let (line, function) = rest.split_once(", in ").unwrap_or((rest, ""));
            Some(Frame { path, line, function, code })
        });
        frames.collect()
    }
}
