//! Compiles the kernels in `cuda/`, when the `cuda` feature is on.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// Machine code runs on the later GPUs of its own generation. The driver compiles the PTX for newer generations.
/// Only the target `90a` has `wgmma`.
const MODULES: [(&str, &[&str]); 2] = [
    (
        "bf16",
        &[
            "-DALOFT_BF16",
            "-gencode=arch=compute_80,code=sm_80",
            "-gencode=arch=compute_90a,code=sm_90a",
            "-gencode=arch=compute_90,code=compute_90",
        ],
    ),
    ("f16", &["-gencode=arch=compute_75,code=sm_75"]),
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=cuda");
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for (name, flags) in MODULES {
        let mut nvcc = Command::new("nvcc");
        nvcc.args(["--fatbin", "-std=c++17", "-O3", "--threads=0", "cuda/all.cu"]).args(flags);
        let status = nvcc.arg("-o").arg(folder.join(name)).status();
        let status = status.unwrap_or_else(|error| panic!("the `cuda` feature needs nvcc on the PATH: {error}"));
        assert!(status.success(), "nvcc could not compile the {name} kernels");
    }
}
