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

/// Asks the host to bring so many bytes into its cache. They need not be readable.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch(start: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..bytes + start.addr() % 64).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        #[allow(unsafe_code, reason = "the compiler has no portable hint")]
        // SAFETY: SSE is part of x86-64, and a prefetch never faults.
        unsafe {
            _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(offset).cast());
        }
    }
}
