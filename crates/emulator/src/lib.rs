//! A GPU driver that runs the real `.cu` sources on the CPU, with the launches that the real Rust computes.

#![allow(unsafe_code)]

mod compile;

use std::ffi::{CStr, CString, c_char};
use std::process::{Command, Output};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use aloft_kernels::gpu::{Download, Driver, Features, Gpu, Launch, Replay, address};
use candle_core::{DType, Device, Result, Tensor, bail};
use libloading::Library;
use parking_lot::Mutex;

/// Set for a test that is already under the sanitizer.
const LIBRARY_VARIABLE: &str = "ALOFT_EMULATOR";
/// New memory is filled with what is not a number, as a GPU's may be.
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
    pub features: Features,
    /// Alters each launch, to stand for a faulty GPU.
    pub fault: fn(&mut Launch),
    /// While it is set, graphs fail to launch.
    pub refuses_graphs: Arc<AtomicBool>,
    /// What the host has asked for, in order: kernels by name, `cublas`, `record`, `graph`, `wait` and `trim`.
    pub launched: Arc<Mutex<Vec<&'static str>>>,
    pub recording: Arc<Mutex<Option<Vec<Work>>>>,
}

impl Emulator {
    /// With bf16 it is like an H100, and with f16 like a T4, though with far fewer multiprocessors.
    pub fn new(half: DType) -> Self {
        let is_hopper = half == DType::BF16;
        let shared_bytes = if is_hopper { 227 << 10 } else { 64 << 10 };
        Self::with(Features { half, multiprocessors: 2, shared_bytes, has_copies: is_hopper, has_wgmma: is_hopper })
    }

    pub fn with(features: Features) -> Self {
        let (refuses_graphs, launched, recording) = Default::default();
        Self { features, fault: |_| (), refuses_graphs, launched, recording }
    }

    /// Empties [`Self::launched`].
    pub fn take_launched(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.launched.lock())
    }

    pub fn gpu(&self) -> Gpu {
        Gpu::new(self.clone(), Device::Cpu, self.features)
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
        assert!(launch.shared_bytes as usize <= self.features.shared_bytes, "{} is too large", launch.kernel);
        let is_bf16 = self.features.half == DType::BF16;
        self.submit(launch.kernel, move || {
            let (library, Launch { kernel, grid, threads, shared_bytes, arguments, .. }) = (LIBRARY.lock(), &launch);
            let name = CString::new(*kernel).unwrap();
            let size = size_of_val(&arguments[..]);
            // SAFETY: that is its signature, and the launch keeps its tensors alive.
            unsafe {
                let entry = library.get::<Entry>("launch").unwrap();
                entry(name.as_ptr(), grid, *threads, *shared_bytes, arguments.as_ptr(), size, is_bf16);
            }
            Ok(())
        })
    }

    fn multiply(&self, output: &Tensor, input: &Tensor, weights: &Tensor) -> Result<()> {
        let output = output.clone();
        let input = input.clone();
        let weights = weights.clone();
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
        self.launched.lock().push("record");
        *self.recording.lock() = Some(Vec::new());
        let (outcome, steps, emulator) = (work(), self.recording.lock().take().unwrap(), self.clone());
        outcome?;
        Ok(Box::new(move || {
            if emulator.refuses_graphs.load(Relaxed) {
                bail!("the emulator was told to refuse graphs");
            }
            emulator.launched.lock().push("graph");
            steps.iter().try_for_each(|step| step())
        }))
    }

    fn upload(&self, words: &[u32]) -> Result<Tensor> {
        Tensor::new(words, &Device::Cpu)
    }

    fn download(&self, words: &Tensor) -> Result<Download> {
        let (words, launched) = (words.clone(), Arc::clone(&self.launched));
        Ok(Box::new(move || {
            launched.lock().push("wait");
            words.flatten_all()?.to_vec1()
        }))
    }

    fn trim(&self) -> Result<()> {
        self.submit("trim", || Ok(()))
    }
}

/// Runs `test` in a copy of this process that has AddressSanitizer, which then knows the bounds of every tensor.
/// It returns what the copy printed, or in the copy `None`.
pub fn try_sanitized(test: impl FnOnce()) -> Option<Output> {
    if std::env::var_os(LIBRARY_VARIABLE).is_some() {
        test();
        return None;
    }
    let mut copy = Command::new(std::env::current_exe().unwrap());
    copy.args(["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"])
        .env("RAYON_NUM_THREADS", "1");
    Some(sanitize(&mut copy).env(LIBRARY_VARIABLE, compile::library()).output().unwrap())
}

pub fn sanitized(test: impl FnOnce()) {
    if let Some(Output { stdout, stderr, .. }) = try_sanitized(test) {
        let printed = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
        assert!(printed.contains("test result: ok. 1 passed"), "{printed}");
    }
}

/// Of every kernel in the sources. It is for a test that is under the sanitizer.
pub fn kernel_names() -> Vec<String> {
    let library = LIBRARY.lock();
    // SAFETY: that is its signature, and it gives a string that lives as long as the library, or null past the last.
    unsafe {
        let name_of = library.get::<unsafe extern "C" fn(usize) -> *const c_char>("kernel_name").unwrap();
        let names = (0..).map(|index| name_of(index)).take_while(|name| !name.is_null());
        names.map(|name| CStr::from_ptr(name).to_string_lossy().into_owned()).collect()
    }
}

/// The kernels' stand-alone harness, to be run in the emulator.
pub fn harness() -> Command {
    let mut command = Command::new(compile::harness());
    sanitize(&mut command);
    command
}

fn sanitize(command: &mut Command) -> &mut Command {
    command.env("LD_PRELOAD", compile::sanitizer_runtime()).env("ASAN_OPTIONS", SANITIZER_OPTIONS)
}
