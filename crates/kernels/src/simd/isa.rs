//! Finds the instruction sets that this CPU has, and runs a kernel on one of them.

use aloft_types::Kernels;

#[cfg(target_arch = "aarch64")]
use super::neon;
use super::{Kernel, Simd, portable};
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};

/// An instruction set that this CPU has.
#[derive(Debug, Clone, Copy)]
pub struct Isa(Detected);

#[derive(Debug, Clone, Copy)]
enum Detected {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable,
}

impl Isa {
    /// Fastest first. The portable ISA is always there.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Detected::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Detected::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Detected::Neon),
            Some(Detected::Portable),
        ];
        detected.into_iter().flatten().map(Self).collect()
    }

    pub fn kernels(self) -> Kernels {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512(_) => Kernels::Avx512Vnni,
            #[cfg(target_arch = "x86_64")]
            Detected::Avx2(_) => Kernels::Avx2,
            #[cfg(target_arch = "aarch64")]
            Detected::Neon(_) => Kernels::Neon,
            Detected::Portable => Kernels::Portable,
        }
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Detected::Avx2(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Detected::Neon(simd) => simd.run(kernel),
            Detected::Portable => portable::Portable.run(kernel),
        }
    }
}
