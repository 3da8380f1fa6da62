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
    for line in lines(start, bytes) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        #[allow(unsafe_code, reason = "the compiler has no portable hint")]
        // SAFETY: SSE is part of x86-64, and a prefetch never faults.
        unsafe {
            _mm_prefetch::<_MM_HINT_T1>(line.cast());
        }
    }
}

/// As [`prefetch`], and also takes the bytes out of the caches of other cores if the host can.
#[inline(always)]
pub fn prefetch_to_write(start: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code, reason = "the intrinsic needs a target feature that is not stable")]
    {
        use std::arch::{asm, x86_64::__cpuid};
        use std::sync::LazyLock;

        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 processor has this leaf.
        static HAS_IT: LazyLock<bool> =
            LazyLock::new(|| unsafe { __cpuid(0x8000_0001) }.ecx & 1 << 8 != 0);
        if *HAS_IT {
            for line in lines(start, bytes) {
                // SAFETY: the host has the instruction, which changes no memory and never faults.
                unsafe { asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly)) };
            }
            return;
        }
    }
    prefetch(start, bytes);
}

/// An address in each cache line of so many bytes.
#[inline(always)]
#[cfg(target_arch = "x86_64")]
fn lines(start: *const u8, bytes: usize) -> impl Iterator<Item = *const u8> {
    (0..(bytes + start.addr() % 64).div_ceil(64)).map(move |line| start.wrapping_add(64 * line))
}
