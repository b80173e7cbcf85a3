//! Modules and launches. The PTX only names the kernels; what runs is their source, compiled for
//! the host and handed over by `libcuda.so` (see native/kernel.h).

use super::abi::{In, Out, Table};
use super::calls::call;
use super::context::{self, Context};
use super::device::THREADS_PER_SM;
use super::error::{Code, Error, Result, ensure, valid};
use super::space::{Kind, space};
use super::stream;
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::{Arc, Mutex, OnceLock};

#[repr(C)]
struct Kernel {
    name: In<c_char>,
    parameter_size: usize,
    thread: usize,
    next: Option<&'static Kernel>,
}

// SAFETY: the list never changes once the library is loaded.
unsafe impl Sync for Kernel {}

#[repr(C)]
struct Launch {
    kernel: &'static Kernel,
    parameter: *const Chunk,
    grid: [u32; 3],
    block: [u32; 3],
    accessible: *const [usize; 2],
    accessible_count: usize,
    fault_address: usize,
}

struct Library {
    version: i32,
    kernels: Kernels,
    run: extern "C" fn(&mut Launch) -> u32,
}

/// The head of the list, which other constructors may still be filling when we get it.
#[repr(transparent)]
struct Kernels(&'static std::sync::atomic::AtomicPtr<Kernel>);

static LIBRARY: OnceLock<Library> = OnceLock::new();

#[unsafe(no_mangle)]
extern "C" fn fake_cuda_attach(
    version: i32,
    kernels: Kernels,
    run: extern "C" fn(&mut Launch) -> u32,
) -> u32 {
    LIBRARY.set(Library { version, kernels, run }).is_err().into()
}

fn library() -> &'static Library {
    LIBRARY.get().expect("the stand-in is loaded through its libcuda.so")
}

pub fn driver_version() -> i32 {
    library().version
}

fn compiled(name: &str) -> Option<&'static Kernel> {
    // SAFETY: it points to a static of the library, which is never unloaded.
    let first = unsafe { library().kernels.0.load(std::sync::atomic::Ordering::Relaxed).as_ref() };
    std::iter::successors(first, |kernel| kernel.next).find(|k| k.name.text().ok() == Some(name))
}

pub struct Module {
    pub context: Arc<Context>,
    ptx: String,
    loaded: Mutex<BTreeMap<String, usize>>,
}

struct Function {
    module: usize,
    kernel: &'static Kernel,
    max_threads: u32,
}

pub static MODULES: Table<Module> = Table::new();
static FUNCTIONS: Table<Function> = Table::new();

/// The first number after `key`.
fn number_after<T: std::str::FromStr>(text: &str, key: &str) -> Option<T> {
    let rest = text.split_once(key)?.1.trim_start();
    rest.split(|c: char| !c.is_ascii_digit() && c != '.').next()?.parse().ok()
}

fn load(out: Out<usize>, image: In<c_char>) -> Result {
    let (context, ptx) = (context::current()?, image.text()?);
    let version: f32 = number_after(ptx, ".version").ok_or(Code::InvalidImage.because("no PTX"))?;
    let newest = match driver_version() {
        ..12080 => 8.4,
        12080..13000 => 8.7,
        13000..13010 => 9.0,
        _ => 9.1,
    };
    ensure(version <= newest, Code::UnsupportedPtxVersion, "the PTX is newer than the driver")?;
    let runs_here = number_after::<u32>(ptx, ".target sm_").is_some_and(|target| target <= 90);
    ensure(runs_here, Code::InvalidPtx, "the target is missing or newer than sm_90")?;
    context.may_drain();
    out.set(MODULES.add(Module { context, ptx: ptx.into(), loaded: Mutex::default() }))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(out: Out<usize>, image: In<c_char>) -> u32 {
    call("cuModuleLoadData", || load(out, image))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadDataEx(
    out: Out<usize>,
    image: In<c_char>,
    _: u32,
    _: usize,
    _: usize,
) -> u32 {
    call("cuModuleLoadDataEx", || load(out, image))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(handle: usize) -> u32 {
    call("cuModuleUnload", || {
        context::current()?.may_drain();
        FUNCTIONS.retain(|function| function.module != handle);
        MODULES.remove(handle).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetFunction(out: Out<usize>, handle: usize, name: In<c_char>) -> u32 {
    call("cuModuleGetFunction", || {
        context::current()?;
        let (module, name) = (MODULES.get(handle)?, name.text()?);
        if let Some(&known) = module.loaded.lock().unwrap().get(name) {
            return out.set(known);
        }
        let entry = module.ptx.split_once(&format!(".entry {name}("));
        let entry = entry.ok_or(Code::NotFound.because("the PTX has no such entry"))?.1;
        let header = entry.split('{').next().unwrap_or_default();
        let kernel =
            compiled(name).ok_or(Code::NotFound.because("no kernels folder has its source"))?;
        let size_agrees =
            number_after::<usize>(header, "[").is_none_or(|n| n == kernel.parameter_size);
        ensure(size_agrees, Code::InvalidPtx, "PTX and source disagree on the parameter's size")?;
        // With lazy loading, this is the call that loads the code.
        module.context.may_drain();
        let max_threads = number_after(header, ".maxntid").unwrap_or(1024);
        let function = FUNCTIONS.add(Function { module: handle, kernel, max_threads });
        module.loaded.lock().unwrap().insert(name.into(), function);
        out.set(function)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncLoad(function: usize) -> u32 {
    call("cuFuncLoad", || FUNCTIONS.get(function).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    out: Out<i32>,
    function: usize,
    threads: i32,
    _: usize,
) -> u32 {
    call("cuOccupancyMaxActiveBlocksPerMultiprocessor", || {
        valid(threads > 0, "the block is empty")?;
        let fits = threads as u32 <= FUNCTIONS.get(function)?.max_threads;
        out.set(if fits { (THREADS_PER_SM / threads).min(32) } else { 0 })
    })
}

/// A piece of a parameter, aligned for any of them.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Chunk([usize; 8]);

fn run(
    kernel: &'static Kernel,
    bytes: &[u8],
    grid: [u32; 3],
    block: [u32; 3],
    context: &Context,
) -> Result {
    let mut parameter = vec![Chunk([0; 8]); bytes.len().div_ceil(size_of::<Chunk>())];
    let (space, mut held, mut is_exact) = (space(), Vec::new(), true);
    for (word, bytes) in parameter.iter_mut().flat_map(|chunk| &mut chunk.0).zip(bytes.chunks(8)) {
        let mut padded = [0; 8];
        padded[..bytes.len()].copy_from_slice(bytes);
        let address = usize::from_ne_bytes(padded);
        *word = space.translate(address);
        let named = space.find(address).filter(|it| !matches!(it.kind, Kind::Mapped(_)));
        is_exact &= named.is_some() || *word == address;
        held.extend(named);
    }
    // A job may have thousands of allocations. All are needed only for a pointer that lies outside
    // its own, or in a range of several.
    if !is_exact {
        held = space.regions().cloned().collect();
    }
    held.retain(|region| region.is_accessible_to(context));
    drop(space);

    let mut ranges: Vec<_> = held.iter().map(|r| [r.backing, r.backing + r.len]).collect();
    ranges.push([parameter.as_ptr() as usize, parameter.as_ptr() as usize + bytes.len()]);
    ranges.sort_unstable();
    let (accessible, accessible_count) = (ranges.as_ptr(), ranges.len());
    let parameter = parameter.as_ptr();
    let mut launch =
        Launch { kernel, parameter, grid, block, accessible, accessible_count, fault_address: 0 };
    let code = (library().run)(&mut launch);
    if code == 0 {
        return Ok(());
    }
    let (name, address) = (kernel.name.text()?, launch.fault_address);
    match held.iter().min_by_key(|r| address.abs_diff(address.clamp(r.backing, r.backing + r.len)))
    {
        Some(near) if address.abs_diff(near.backing) < near.len + (1 << 20) => eprintln!(
            "stand-in CUDA driver: {name} touched offset {} of the {} bytes at {:#x}",
            address.wrapping_sub(near.backing) as isize,
            near.len,
            near.base
        ),
        _ => eprintln!("stand-in CUDA driver: {name} touched memory that its context cannot reach"),
    }
    Err(Error { code, why: "a kernel made an illegal or misaligned access" })
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernel(
    function: usize,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    _shared_bytes: u32,
    stream: usize,
    parameters: In<In<u8>>,
    extra: usize,
) -> u32 {
    call("cuLaunchKernel", || {
        let (stream, function) = (stream::for_work(stream)?, FUNCTIONS.get(function)?);
        let same = MODULES.get(function.module)?.context.id == stream.context.id;
        ensure(same, Code::InvalidHandle, "the kernel and the stream are of different contexts")?;
        ensure(
            extra == 0,
            Code::NotSupported,
            "the stand-in takes parameters only by kernelParams",
        )?;
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let threads = block.into_iter().fold(1, u32::saturating_mul);
        valid((1..=function.max_threads).contains(&threads), "the block is empty or too large")?;
        let fits = grid_x <= i32::MAX as u32 && grid_y.max(grid_z) <= 65535;
        valid(fits && !grid.contains(&0), "the grid is empty or too large")?;
        let kernel = function.kernel;
        let bytes = parameters.get()?.slice(kernel.parameter_size)?.to_vec();
        stream.submit(move |gpu| run(kernel, &bytes, grid, block, &gpu.context))
    })
}
