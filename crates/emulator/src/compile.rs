//! Compiles the kernels for the CPU, once for each version of their sources.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

/// A fiber's stack cannot be watched, so its arrays have their bounds checked instead.
const SANITIZERS: [&str; 3] = [
    "-fsanitize=address,alignment,bounds,shift,integer-divide-by-zero",
    "-fsanitize-undefined-trap-on-error",
    "--param=asan-stack=0",
];

/// Every kernel and the emulator, as a shared library.
pub fn library() -> PathBuf {
    build("all.cu", &["-shared"])
}

/// The kernels' stand-alone harness, as a program that launches them in the emulator.
pub fn harness() -> PathBuf {
    build("harness/main.cu", &["-lasan"])
}

pub fn sanitizer_runtime() -> String {
    String::from_utf8(run(Command::new("g++").arg("-print-file-name=libasan.so"))).unwrap().trim().into()
}

fn build(source: &str, link_flags: &[&str]) -> PathBuf {
    let crate_folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let kernels = crate_folder.join("../kernels/cuda");
    let own = crate_folder.join("cpp");
    let source = kernels.join(source);
    let version = version_of(&[&kernels, source.parent().unwrap(), &own]);
    let output = std::env::current_exe().unwrap().with_file_name(format!("emulator-{version:x}.bin"));

    let lock = File::create(output.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !output.exists() {
        let object = output.with_extension("o");
        let partial = output.with_extension("partial");
        let mut compile = compiler();
        compile.args(SANITIZERS).args(["-O1", "-c", "-include"]).arg(own.join("device.hpp"));
        run(compile.args(["-x", "c++"]).arg(source).arg("-o").arg(&object));
        let mut link = compiler();
        link.args(["-O3", "-march=native"]).arg(own.join("emulator.cpp")).arg(&object).args(link_flags);
        run(link.arg("-o").arg(&partial));
        fs::remove_file(object).and_then(|()| fs::rename(partial, &output)).unwrap();
    }
    output
}

fn version_of(folders: &[&Path]) -> u64 {
    let entries = folders.iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()).collect();
    files.sort();
    let mut hasher = DefaultHasher::new();
    for file in &files {
        fs::read(file).unwrap().hash(&mut hasher);
    }
    hasher.finish()
}

fn compiler() -> Command {
    let mut compiler = Command::new("g++");
    compiler.args(["-std=c++20", "-g1", "-fPIC", "-fno-semantic-interposition", "-fno-strict-aliasing"]);
    compiler.args(["-fcf-protection=none", "-Wall", "-Werror", "-Wno-unknown-pragmas", "-U_FORTIFY_SOURCE"]);
    compiler
}

fn run(command: &mut Command) -> Vec<u8> {
    let output = command.output().expect("the GPU emulator needs g++ 12 or later");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}
