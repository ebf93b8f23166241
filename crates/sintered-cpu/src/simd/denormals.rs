//! Flushes denormal floats to zero while a kernel runs. Optimiser moments decay into that range, where some processors
//! take a hundred times as long for each operation.
//!
//! Rust assumes the default floating-point mode, so this is a documented exception to the rule that safe calls have no
//! undefined behaviour. What it can change is whether a denormal in a kernel counts as zero; no index or pointer here
//! depends on that.

/// Restores this thread's floating-point mode when dropped.
pub(crate) struct FlushDenormals(Mode);

impl FlushDenormals {
    #[inline]
    pub fn begin() -> Self {
        let saved = read();
        write(saved | FLUSH);
        Self(saved)
    }
}

impl Drop for FlushDenormals {
    #[inline]
    fn drop(&mut self) {
        write(self.0);
    }
}

use register::{FLUSH, Mode, read, write};

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Mode = u32;
    /// The flush-to-zero and denormals-are-zero bits of MXCSR.
    pub const FLUSH: Mode = 1 << 15 | 1 << 6;

    #[inline]
    pub fn read() -> Mode {
        let mut mode = 0;
        // SAFETY: stores four bytes to `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    #[inline]
    pub fn write(mode: Mode) {
        // SAFETY: `mode` was read from the register, and differs at most in the bits that the module's note covers.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Mode = u64;
    /// The flush-to-zero bit of FPCR.
    pub const FLUSH: Mode = 1 << 24;

    #[inline]
    pub fn read() -> Mode {
        let mode;
        // SAFETY: only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    #[inline]
    pub fn write(mode: Mode) {
        // SAFETY: `mode` was read from the register, and differs at most in the bit that the module's note covers.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Mode = u8;
    pub const FLUSH: Mode = 0;

    pub fn read() -> Mode {
        0
    }

    pub fn write(_: Mode) {}
}
