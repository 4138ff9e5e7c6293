//! A GPU driver that runs the real `.cu` sources on the CPU, with the launches that the real Rust computes.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Arc, LazyLock};

use aloft_kernels::gpu::{Driver, Gpu, Launch, Replay, address};
use candle_core::{DType, Device, Result, Tensor};
use libloading::Library;
use parking_lot::Mutex;

/// Set for a test that is already under the sanitizer.
const LIBRARY_VARIABLE: &str = "ALOFT_EMULATOR";
/// New memory is filled with what is not a number, as a card's may be.
const SANITIZER_OPTIONS: &str =
    "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=1073741824:malloc_context_size=0:quarantine_size_mb=16";

type Entry = unsafe extern "C" fn(*const c_char, *const [u32; 3], u32, u32, *const u32, usize, bool);
type Work = Box<dyn Fn() -> Result<()> + Send>;

static LIBRARY: LazyLock<Mutex<Library>> = LazyLock::new(|| {
    // SAFETY: it is the emulator, which only lists its kernels as it loads.
    Mutex::new(unsafe { Library::new(std::env::var(LIBRARY_VARIABLE).unwrap()) }.unwrap())
});

#[derive(Clone)]
pub struct Emulator {
    pub half: DType,
    pub multiprocessors: usize,
    /// Alters each launch, to stand for a faulty card.
    pub fault: fn(&mut Launch),
    /// The names of what the host has launched. A graph is one.
    pub launched: Arc<Mutex<Vec<&'static str>>>,
    pub recording: Arc<Mutex<Option<Vec<Work>>>>,
}

impl Emulator {
    pub fn new(half: DType) -> Self {
        Self { half, multiprocessors: 2, fault: |_| (), launched: Arc::default(), recording: Arc::default() }
    }

    pub fn gpu(&self) -> Gpu {
        Gpu::new(self.clone(), Device::Cpu, self.half, self.multiprocessors)
    }

    fn submit(&self, name: &'static str, work: impl Fn() -> Result<()> + Send + 'static) -> Result<()> {
        if let Some(recording) = &mut *self.recording.lock() {
            recording.push(Box::new(work));
            return Ok(());
        }
        self.launched.lock().push(name);
        work()
    }
}

impl Driver for Emulator {
    fn launch(&self, mut launch: Launch) -> Result<()> {
        (self.fault)(&mut launch);
        let is_bf16 = self.half == DType::BF16;
        self.submit(launch.kernel, move || {
            let (library, Launch { kernel, grid, threads, shared_bytes, arguments, .. }) = (LIBRARY.lock(), &launch);
            let (name, size) = (CString::new(*kernel).unwrap(), size_of_val(&arguments[..]));
            // SAFETY: that is its signature, and the launch keeps its tensors alive.
            unsafe {
                let entry = library.get::<Entry>("launch").unwrap();
                entry(name.as_ptr(), grid, *threads, *shared_bytes, arguments.as_ptr(), size, is_bf16);
            }
            Ok(())
        })
    }

    fn multiply(&self, output: &Tensor, input: &Tensor, weights: &Tensor) -> Result<()> {
        let (output, input, weights) = (output.clone(), input.clone(), weights.clone());
        self.submit("cublas", move || {
            let product = input.to_dtype(DType::F32)?.matmul(&weights.to_dtype(DType::F32)?.t()?)?;
            for (index, row) in product.to_vec2::<f32>()?.iter().enumerate() {
                let start = (address(&output)? as *mut f32).wrapping_add(index * output.stride()[0]);
                // SAFETY: it is a row of the output, which nothing else is using.
                unsafe { start.copy_from_nonoverlapping(row.as_ptr(), row.len()) };
            }
            Ok(())
        })
    }

    fn record(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay> {
        *self.recording.lock() = Some(Vec::new());
        let (outcome, steps, launched) = (work(), self.recording.lock().take().unwrap(), Arc::clone(&self.launched));
        outcome?;
        Ok(Box::new(move || {
            launched.lock().push("graph");
            steps.iter().try_for_each(|step| step())
        }))
    }
}

/// Runs `test` in a copy of this process that has AddressSanitizer, which then knows the bounds of every tensor.
/// It returns what the copy printed, or in the copy `None`.
pub fn try_sanitized(test: impl FnOnce()) -> Option<Output> {
    if std::env::var_os(LIBRARY_VARIABLE).is_some() {
        test();
        return None;
    }
    let runtime = String::from_utf8(run(Command::new("g++").arg("-print-file-name=libasan.so"))).unwrap();
    let mut copy = Command::new(std::env::current_exe().unwrap());
    copy.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env("RAYON_NUM_THREADS", "1");
    copy.env(LIBRARY_VARIABLE, build()).env("LD_PRELOAD", runtime.trim()).env("ASAN_OPTIONS", SANITIZER_OPTIONS);
    Some(copy.output().unwrap())
}

pub fn sanitized(test: impl FnOnce()) {
    if let Some(Output { stdout, stderr, .. }) = try_sanitized(test) {
        let printed = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
        assert!(printed.contains("test result: ok. 1 passed"), "{printed}");
    }
}

/// Once for each version of the sources.
fn build() -> PathBuf {
    let crate_folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (kernels, own) = (crate_folder.join("../kernels/cuda"), crate_folder.join("tests/models/emulator"));
    let mut sources: Vec<_> = [&kernels, &own]
        .into_iter()
        .flat_map(|folder| fs::read_dir(folder).unwrap())
        .map(|entry| entry.unwrap().path())
        .collect();
    sources.sort();
    let mut hasher = DefaultHasher::new();
    sources.iter().for_each(|source| fs::read(source).unwrap().hash(&mut hasher));
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("emulator-{:x}.so", hasher.finish()));

    let lock = File::create(library.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !library.exists() {
        let compiler = || {
            let mut compiler = Command::new("g++");
            compiler.args([
                "-std=c++20",
                "-g1",
                "-fPIC",
                "-fno-semantic-interposition",
                "-fno-strict-aliasing",
                "-fcf-protection=none",
            ]);
            compiler.args(["-Wall", "-Werror", "-Wno-unknown-pragmas", "-U_FORTIFY_SOURCE"]);
            compiler
        };
        let (object, partial) = (library.with_extension("o"), library.with_extension("partial"));
        // A fiber's stack cannot be watched, so its arrays have their bounds checked instead.
        let sanitizers = [
            "-fsanitize=address,alignment,bounds,shift,integer-divide-by-zero",
            "-fsanitize-undefined-trap-on-error",
            "--param=asan-stack=0",
        ];
        run(compiler()
            .args(sanitizers)
            .args(["-O1", "-c", "-include"])
            .arg(own.join("device.hpp"))
            .args(["-x", "c++"])
            .arg(kernels.join("all.cu"))
            .arg("-o")
            .arg(&object));
        run(compiler()
            .args(["-O3", "-march=native", "-shared"])
            .arg(own.join("emulator.cpp"))
            .arg(&object)
            .arg("-o")
            .arg(&partial));
        fs::rename(partial, &library).unwrap();
    }
    library
}

fn run(command: &mut Command) -> Vec<u8> {
    let output = command.output().expect("the GPU emulator needs g++ 12 or later");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}
