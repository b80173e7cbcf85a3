//! Arrays in any kind of memory, and whether they fit.

use std::borrow::Cow;
use std::ptr::slice_from_raw_parts_mut;

use ucc::cuda::{self, DeviceBuffer};
use ucc::{Element, SharedBuffer};

use crate::allocators::Allocation;
use crate::error::{Error, Result, refuse};
use crate::rank::{MemoryKind, Rank};

#[derive(Clone, Copy)]
#[repr(C, align(4096))]
struct Page([u8; 4096]);

enum Storage<T: Element> {
    Host { _pages: Vec<Page> },
    Malloc { _elements: Vec<T> },
    Shared { _buffer: SharedBuffer<T> },
    Device(DeviceBuffer<T>),
    PoolOrVirtual(Allocation),
}

/// Elements in the memory that the run uses. They never move, and every safe call takes them.
pub struct Array<T: Element> {
    base: *mut T,
    len: usize,
    storage: Storage<T>,
}

// SAFETY: `base` points into `storage`, which the array owns and which may change threads.
unsafe impl<T: Element> Send for Array<T> {}

impl<T: Element> Array<T> {
    /// Allocates `len` zeros. Host memory starts at a page, so that times do not depend on the heap.
    pub fn zeroed(rank: &Rank, len: usize) -> Result<Self> {
        let (base, storage) = match (rank.memory, &rank.gpu) {
            (kind @ (MemoryKind::Pool | MemoryKind::Virtual), Some(gpu)) => {
                let bytes = len.saturating_mul(size_of::<T>());
                let memory = Allocation::new(gpu, bytes, kind == MemoryKind::Pool)?;
                (memory.address as *mut T, Storage::PoolOrVirtual(memory))
            }
            (kind, Some(gpu)) => {
                let is_managed = kind == MemoryKind::Managed;
                let kind =
                    if is_managed { cuda::MemoryKind::Managed } else { cuda::MemoryKind::Device };
                let mut buffer = DeviceBuffer::zeroed_in(gpu, kind, len)?;
                (buffer.as_mut_ptr(), Storage::Device(buffer))
            }
            (MemoryKind::Shared, None) => {
                let mut buffer = SharedBuffer::zeroed(len)?;
                (buffer.as_mut_ptr(), Storage::Shared { _buffer: buffer })
            }
            (_, None) => {
                let bytes = len.saturating_mul(size_of::<T>());
                let (count, mut pages) = (bytes.div_ceil(size_of::<Page>()), Vec::new());
                pages.try_reserve_exact(count).map_err(|_| {
                    Error::Refused(format!("cannot allocate {} of host memory", amount(bytes)))
                })?;
                pages.resize(count, Page([0; _]));
                (pages.as_mut_ptr().cast(), Storage::Host { _pages: pages })
            }
        };
        Ok(Self { base, len, storage })
    }

    /// Allocates `len` zeros of host memory wherever `malloc` puts them, as a C program would.
    pub fn from_malloc(len: usize) -> Self {
        let mut elements = vec![<T as bytemuck::Zeroable>::zeroed(); len];
        Self { base: elements.as_mut_ptr(), len, storage: Storage::Malloc { _elements: elements } }
    }

    /// Allocates a copy of `values`.
    pub fn from_slice(rank: &Rank, values: &[T]) -> Result<Self> {
        let mut array = Self::zeroed(rank, values.len())?;
        array.upload(0, values).map(|()| array)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    fn is_on_gpu(&self) -> bool {
        matches!(self.storage, Storage::Device(_) | Storage::PoolOrVirtual(_))
    }

    /// The elements of an array that is in host memory.
    pub fn on_host(&self) -> &[T] {
        assert!(!self.is_on_gpu(), "the array is on a GPU");
        // SAFETY: the elements are set, and only a mutable borrow of the array writes them.
        unsafe { std::slice::from_raw_parts(self.base, self.len) }
    }

    /// As [`on_host`](Self::on_host), for writing.
    pub fn on_host_mut(&mut self) -> &mut [T] {
        assert!(!self.is_on_gpu(), "the array is on a GPU");
        // SAFETY: the elements are set, and the array is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.base, self.len) }
    }

    /// The elements for the host to read: lent if they are there, and else copied.
    pub fn to_host(&self) -> Result<Cow<'_, [T]>> {
        if !self.is_on_gpu() {
            return Ok(Cow::Borrowed(self.on_host()));
        }
        let mut values = vec![<T as bytemuck::Zeroable>::zeroed(); self.len];
        self.download(0, &mut values).map(|()| Cow::Owned(values))
    }

    /// The address of the first element, for kernels and raw calls.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.base
    }

    /// Overwrites the elements from index `at` on with `values`.
    pub fn upload(&mut self, at: usize, values: &[T]) -> Result {
        assert!(at <= self.len && values.len() <= self.len - at, "the values do not fit");
        match &mut self.storage {
            Storage::Device(buffer) => buffer.upload(at, values)?,
            // SAFETY: the range is inside the array, which is borrowed mutably.
            Storage::PoolOrVirtual(memory) => unsafe {
                let to = self.base.wrapping_add(at).cast();
                memory.copy(to, values.as_ptr().cast(), size_of_val(values))?;
            },
            _ => self.on_host_mut()[at..][..values.len()].copy_from_slice(values),
        }
        Ok(())
    }

    /// Fills `values` with the elements from index `at` on.
    pub fn download(&self, at: usize, values: &mut [T]) -> Result {
        assert!(at <= self.len && values.len() <= self.len - at, "the array is too short");
        match &self.storage {
            Storage::Device(buffer) => buffer.download(at, values)?,
            // SAFETY: the range is inside the array, whose elements are all set.
            Storage::PoolOrVirtual(memory) => unsafe {
                let from = self.base.wrapping_add(at).cast();
                memory.copy(values.as_mut_ptr().cast(), from, size_of_val(values))?;
            },
            _ => values.copy_from_slice(&self.on_host()[at..][..values.len()]),
        }
        Ok(())
    }
}

// SAFETY: the array owns its elements, and its methods write them only through `&mut`.
unsafe impl<T: Element> ucc::Buffer for Array<T> {
    type Element = T;

    fn memory(&self) -> ucc::Memory {
        if self.is_on_gpu() { ucc::Memory::Device } else { ucc::Memory::Host }
    }

    fn elements(&self) -> *const [T] {
        slice_from_raw_parts_mut(self.base, self.len)
    }
}

// SAFETY: the array is the only way to its elements.
unsafe impl<T: Element> ucc::BufferMut for Array<T> {
    fn elements_mut(&mut self) -> *mut [T] {
        slice_from_raw_parts_mut(self.base, self.len)
    }
}

/// Refuses a run in which the ranks that share a memory need more than is free in it. All ranks call
/// it, each with its own need, before any allocates: the kernel would rather kill than refuse.
pub fn ensure_room(rank: &Rank, bytes: usize, advice: &str) -> Result {
    let (free, sharers, place) = match &rank.gpu {
        Some(gpu) => (gpu.free_and_total_bytes()?.0, &rank.gpu_mates, "GPU"),
        None => (free_host_memory(), &rank.node_mates, "host"),
    };
    // Managed memory spills to the host.
    let spill = if rank.memory == MemoryKind::Managed { free_host_memory() } else { 0 };
    let free = free.saturating_add(spill);
    let needs = rank.gather(bytes)?;
    let need = sharers.iter().fold(0usize, |sum, &sharer| sum.saturating_add(needs[sharer]));
    if need > free {
        let (ranks, need, free) = (sharers.len(), amount(need), amount(free));
        refuse!("{ranks} rank(s) need {need} of {place} memory, but {free} is free; {advice}");
    }
    Ok(())
}

/// What the machine has free, or the container's limit if that is less.
fn free_host_memory() -> usize {
    let number = |path: &str, label: &str| {
        let text = std::fs::read_to_string(path).ok()?;
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next()?.parse::<usize>().ok()
    };
    let limits = [
        number("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10),
        number("/sys/fs/cgroup/memory.max", ""),
        number("/sys/fs/cgroup/memory/memory.limit_in_bytes", ""),
    ];
    limits.into_iter().flatten().min().unwrap_or(usize::MAX)
}

/// A number of bytes as people read it, such as `1.5 GiB`.
pub fn amount(bytes: usize) -> String {
    let power = bytes.max(1).ilog2() / 10;
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
    let number = format!("{:.1}", bytes as f64 / (1usize << (10 * power)) as f64);
    format!("{} {unit}", number.trim_end_matches(".0"))
}

#[test]
fn amounts_take_the_largest_unit_that_fits() {
    let amounts = [0, 100, 1024, 3 << 29, usize::MAX].map(amount);
    assert_eq!(amounts, ["0 B", "100 B", "1 KiB", "1.5 GiB", "16 EiB"]);
}
