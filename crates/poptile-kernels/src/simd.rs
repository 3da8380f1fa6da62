//! Compiling a loop once for each instruction set.

use pulp::{Arch, Simd, WithSimd};

/// Runs `body` with the vector instructions of `arch` enabled. Only code that is inlined gets them,
/// so the closure, and what it calls, must be `#[inline(always)]`.
///
/// `Arch::dispatch` takes closures too, but calls one that could be `Fn` through a shim that is not
/// inlined, and so silently runs it on the baseline instruction set. The bound here rules that out.
#[inline(always)]
pub fn vectorized<R>(arch: Arch, body: impl FnOnce() -> R) -> R {
    struct Body<F>(F);

    impl<R, F: FnOnce() -> R> WithSimd for Body<F> {
        type Output = R;

        #[inline(always)]
        fn with_simd<S: Simd>(self, _: S) -> R {
            (self.0)()
        }
    }

    arch.dispatch(Body(body))
}
