//! The rank's GPU as the workloads use it: one stream, and the kernels of workloads.cu.

use ucc::cuda::Stream;
use ucc::internals::{self, Module};
use ucc::{Buffer, BufferMut};

use crate::error::Result;
use crate::rank::Rank;

const THREADS: usize = 256;

/// Moves communication on, and says whether there is more to do.
pub type Progress<'a> = &'a mut dyn FnMut() -> Result<bool>;

/// A kernel whose threads stride over its items.
pub struct Kernel {
    kernel: internals::Kernel,
    stream: Stream,
    most_blocks: usize,
}

impl Kernel {
    /// The named kernels, if the rank has a GPU.
    pub fn load<const N: usize>(rank: &Rank, names: [&str; N]) -> Result<[Option<Self>; N]> {
        let mut kernels = [const { None }; N];
        if let Some(gpu) = &rank.gpu {
            let module = Module::from_ptx(gpu, include_str!("../../kernels/workloads.ptx"))?;
            let most_blocks = 16 * gpu.multiprocessors()?;
            for (slot, name) in kernels.iter_mut().zip(names) {
                let (kernel, stream) = (module.kernel(name)?, Stream::new(gpu)?);
                *slot = Some(Self { kernel, stream, most_blocks });
            }
        }
        Ok(kernels)
    }

    /// Launches once for each number of items and parameter, and calls `progress` until all have
    /// ended or it has no more to do. It returns only when the GPU is done.
    ///
    /// # Safety
    /// `P` is the kernel's parameter, and the memory that each names is the caller's to use so.
    pub unsafe fn run<P>(
        &self,
        launches: impl IntoIterator<Item = (usize, P)>,
        progress: Progress,
    ) -> Result {
        let launch = || {
            for (items, parameter) in launches.into_iter().filter(|(items, _)| *items > 0) {
                let blocks = items.div_ceil(THREADS).min(self.most_blocks) as u32;
                // SAFETY: the caller's contract, which holds until the stream is drained below.
                unsafe {
                    self.kernel.launch(self.stream.raw(), blocks, THREADS as u32, &parameter)?
                };
            }
            while progress()? && !self.stream.is_idle()? {}
            Ok(())
        };
        let launched = launch();
        self.stream.synchronize()?;
        launched
    }
}

/// For work that nothing overlaps.
pub fn nothing_else() -> Result<bool> {
    Ok(false)
}

/// Copies between equally long buffers: by `stream`, or without one on the host.
pub fn copy(
    stream: Option<&Stream>,
    to: &mut impl BufferMut<Element = f32>,
    from: &impl Buffer<Element = f32>,
) -> Result {
    let is_on_host = [to.memory(), from.memory()] == [ucc::Memory::Host; 2];
    let (to, from) = (to.elements_mut(), from.elements());
    assert!(to.len() == from.len() && (is_on_host || stream.is_some()));
    let (bytes, to, from) = (to.len() * size_of::<f32>(), to.cast::<u8>(), from.cast::<u8>());
    // SAFETY: both are borrowed until the copy is done, and the host touches only its own memory.
    unsafe {
        match stream {
            Some(stream) => stream.copy(to, from, bytes).and(stream.synchronize())?,
            None => to.copy_from_nonoverlapping(from, bytes),
        }
    }
    Ok(())
}
