//! Picking the source line of an op from a Python stack.

/// A frame's file and line.
pub(crate) type Frame<'a> = (&'a str, &'a str);

/// `file.py:line` of the innermost frame outside PyTorch, or else of the innermost frame. Folders
/// are left out, so that nothing depends on where the model was exported.
pub(crate) fn user_line<'a>(innermost_first: impl Iterator<Item = Frame<'a>>) -> Option<String> {
    let mut innermost = None;
    for frame in innermost_first {
        match path_within_torch(frame.0) {
            None => return Some(display(frame)),
            // Beyond the tracer lies the script that called it, which is no part of the model.
            Some(path) if path.starts_with("jit") => break,
            Some(_) => innermost = innermost.or(Some(frame)),
        }
    }
    innermost.map(display)
}

/// Whether the model called the op within a function under `@torch.no_grad()` or its like.
pub(crate) fn is_decorated<'a>(innermost_first: impl Iterator<Item = Frame<'a>>) -> bool {
    let paths = innermost_first.filter_map(|(path, _)| path_within_torch(path));
    paths.take_while(|path| !path.starts_with("jit")).any(|path| path.ends_with("_contextlib.py"))
}

pub(crate) fn path_within_torch(path: &str) -> Option<&str> {
    ["-packages/torch/", "-packages\\torch\\", "pytorch/torch/"]
        .iter()
        .find_map(|marker| Some(path.rsplit_once(marker)?.1))
}

fn display((path, line): Frame) -> String {
    format!("{}:{line}", path.rsplit(['/', '\\']).next().unwrap_or(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINEAR: Frame = ("/env/site-packages/torch/nn/modules/linear.py", "134");

    #[test]
    fn the_users_frame_is_preferred() {
        let frames = [LINEAR, ("C:\\torch\\net.py", "7"), ("main.py", "1")];
        assert_eq!(user_line(frames.into_iter()).unwrap(), "net.py:7");
    }

    #[test]
    fn the_caller_of_the_tracer_is_not_the_model() {
        let frames = [LINEAR, ("/env/site-packages/torch/jit/_trace.py", "9"), ("main.py", "1")];
        assert_eq!(user_line(frames.into_iter()).unwrap(), "linear.py:134");
    }
}
