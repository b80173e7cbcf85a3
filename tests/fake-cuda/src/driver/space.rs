//! The unified address space.
//!
//! Device addresses lie in an arena that the host cannot touch. The bytes live in a second arena,
//! at the same offsets, which stays mapped: a copy that races with a free corrupts data as it would
//! on a GPU, and does not crash the driver.

use super::abi::unique_id;
use super::context::Context;
use super::error::{Code, Result, ensure, invalid, valid};
use super::ipc::Import;
use super::physical::{GARBAGE, GARBAGE_BYTES, Physical};
use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

const ARENA: usize = 64 << 30;
/// A multiple of every host's page size.
pub const PAGE: usize = 64 << 10;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub enum Kind {
    Device(Arc<Physical>),
    Imported(Import),
    Pooled(Arc<Physical>),
    Mapped(Arc<Physical>),
    Managed,
    Pinned {
        is_mapped: bool,
    },
    /// The caller's own memory. The GPU knows it only by its alias.
    Registered {
        alias: usize,
        is_mapped: bool,
    },
    Alias,
}

pub struct Region {
    pub base: usize,
    pub len: usize,
    /// Where the host finds the bytes.
    pub backing: usize,
    pub kind: Kind,
    pub id: usize,
    pub device: usize,
    /// Pools and mapped memory belong to no context.
    pub context: Option<Arc<Context>>,
    /// For mapped memory, a bit for each device that has access.
    pub access: AtomicU64,
    /// `cuMemFreeAsync` has been called. Work that is ahead of it may still use the memory.
    pub is_freed: AtomicBool,
}

impl Kind {
    pub fn physical(&self) -> Option<&Arc<Physical>> {
        match self {
            Self::Device(memory) | Self::Pooled(memory) | Self::Mapped(memory) => Some(memory),
            Self::Imported(import) => Some(&import.memory),
            _ => None,
        }
    }
}

impl Region {
    pub fn new(
        base: usize,
        len: usize,
        backing: usize,
        kind: Kind,
        context: &Arc<Context>,
    ) -> Self {
        let (device, context) = (context.device, Some(context.clone()));
        let (id, access, is_freed) = (unique_id(), 0.into(), false.into());
        Self { base, len, backing, kind, id, device, context, access, is_freed }
    }

    /// Memory of the driver's that the host may touch too.
    pub fn on_host(len: usize, kind: Kind, context: &Arc<Context>) -> Result<Self> {
        let base = anonymous(None, len, READ_WRITE)?;
        // SAFETY: within the new mapping.
        unsafe { (base as *mut u8).write_bytes(GARBAGE, len.min(GARBAGE_BYTES)) };
        Ok(Self::new(base, len, base, kind, context))
    }

    pub fn end(&self) -> usize {
        self.base + self.len
    }

    pub fn is_on_device(&self) -> bool {
        self.kind.physical().is_some()
    }

    /// Whether kernels and stream memory operations of `context` may use these addresses.
    pub fn is_accessible_to(&self, context: &Context) -> bool {
        let owner = self.context.as_ref().map_or(0, |owner| owner.id);
        match &self.kind {
            Kind::Device(_) => {
                owner == context.id || context.peers.lock().unwrap().contains(&owner)
            }
            Kind::Imported(_) => owner == context.id,
            Kind::Pooled(_) => self.device == context.device,
            Kind::Mapped(_) => self.access.load(SeqCst) & 1 << context.device != 0,
            Kind::Managed | Kind::Pinned { .. } | Kind::Alias => true,
            Kind::Registered { .. } => false,
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if matches!(self.kind, Kind::Managed | Kind::Pinned { .. }) {
            // SAFETY: `on_host` made this mapping, and running work holds the region.
            unsafe { libc::munmap(self.base as *mut _, self.len) };
        }
    }
}

fn map(at: Option<usize>, len: usize, protection: i32, flags: i32, fd: i32) -> Result<usize> {
    let flags = flags | at.map_or(0, |_| libc::MAP_FIXED);
    // SAFETY: fixed addresses lie in the backing arena, to which no reference points.
    let address = unsafe { libc::mmap(at.unwrap_or(0) as *mut _, len, protection, flags, fd, 0) };
    ensure(address != libc::MAP_FAILED, Code::OutOfMemory, "mmap failed")?;
    Ok(address as usize)
}

fn anonymous(at: Option<usize>, len: usize, protection: i32) -> Result<usize> {
    map(at, len, protection, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1)
}

/// The lower halves of its addresses start high, so that two small 32-bit kernel arguments never
/// look like a device pointer.
fn arena() -> usize {
    let start = anonymous(None, ARENA + (8 << 30), libc::PROT_NONE).ok();
    start.expect("address space for device memory").next_multiple_of(1 << 32) + 0x9000_0000
}

pub struct Space {
    start: usize,
    backing: usize,
    high_water: usize,
    regions: BTreeMap<usize, Arc<Region>>,
    /// The lengths of all parts of the arena that are in use.
    taken: BTreeMap<usize, usize>,
    /// The lengths of those that `cuMemAddressReserve` took.
    pub reservations: BTreeMap<usize, usize>,
}

pub fn space() -> MutexGuard<'static, Space> {
    static SPACE: LazyLock<Mutex<Space>> = LazyLock::new(|| {
        let (start, backing) = (arena(), arena());
        let (regions, taken, reservations) = Default::default();
        Mutex::new(Space { start, backing, high_water: start, regions, taken, reservations })
    });
    SPACE.lock().unwrap()
}

/// Bytes that the driver may touch while it holds this.
pub struct Span {
    pub backing: usize,
    /// `None` for pageable memory.
    pub region: Option<Arc<Region>>,
}

impl Space {
    /// First fit, so a freed address comes back at once. A gap follows, to catch overruns.
    pub fn take(&mut self, len: usize, alignment: usize) -> Result<usize> {
        ensure(len < ARENA && alignment < ARENA, Code::OutOfMemory, "larger than the arena")?;
        let len = len.next_multiple_of(PAGE) + PAGE;
        let mut base = self.start.next_multiple_of(alignment);
        for (&start, &taken) in &self.taken {
            if base + len <= start {
                break;
            }
            base = base.max((start + taken).next_multiple_of(alignment));
        }
        ensure(base + len <= self.start + ARENA, Code::OutOfMemory, "the arena is full")?;
        self.taken.insert(base, len);
        self.high_water = self.high_water.max(base + len);
        Ok(base)
    }

    pub fn give_back(&mut self, base: usize) {
        self.taken.remove(&base);
    }

    pub fn insert(&mut self, region: Region) -> usize {
        let base = region.base;
        self.regions.insert(base, Arc::new(region));
        base
    }

    /// Gives device memory an address: `at`, or a free one.
    pub fn place(
        &mut self,
        at: Option<usize>,
        kind: Kind,
        context: Option<Arc<Context>>,
    ) -> Result<usize> {
        let memory = kind.physical().expect("device memory");
        let (len, device) = (memory.identity.len, memory.identity.device);
        let base = at.map_or_else(|| self.take(len, PAGE), Ok)?;
        let backing = base - self.start + self.backing;
        map(Some(backing), len, READ_WRITE, libc::MAP_SHARED, memory.file.as_raw_fd())?;
        let (id, access, is_freed) = (unique_id(), 0.into(), false.into());
        Ok(self.insert(Region { base, len, backing, kind, id, device, context, access, is_freed }))
    }

    pub fn remove(&mut self, base: usize) {
        let Some(region) = self.regions.remove(&base) else { return };
        if region.is_on_device() {
            let _ = anonymous(Some(region.backing), region.len, READ_WRITE);
        }
        match region.kind {
            Kind::Mapped(_) => {}
            Kind::Registered { alias, .. } => self.remove(alias),
            _ => self.give_back(base - base % PAGE),
        }
    }

    pub fn remove_all_of(&mut self, context: &Context) {
        let owned =
            self.regions().filter(|r| r.context.as_ref().is_some_and(|c| c.id == context.id));
        let bases: Vec<usize> = owned.map(|region| region.base).collect();
        bases.into_iter().for_each(|base| self.remove(base));
    }

    pub fn regions(&self) -> impl Iterator<Item = &Arc<Region>> {
        self.regions.values()
    }

    pub fn find(&self, address: usize) -> Option<Arc<Region>> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        (address < region.end()).then(|| region.clone())
    }

    pub fn starting_at(&self, base: usize) -> Result<Arc<Region>> {
        self.regions.get(&base).cloned().ok_or(invalid("no allocation starts at this address"))
    }

    pub fn overlaps(&self, base: usize, len: usize) -> bool {
        self.regions.range(..base + len).next_back().is_some_and(|(_, last)| last.end() > base)
    }

    pub fn reservation_of(&self, address: usize) -> Option<(usize, usize)> {
        let (&base, &len) = self.reservations.range(..=address).next_back()?;
        (address < base + len).then_some((base, len))
    }

    /// Checks that a copy may use these bytes.
    pub fn resolve(&self, address: usize, len: usize) -> Result<Span> {
        let Some(first) = self.find(address) else {
            let in_arena = (self.start..self.start + ARENA).contains(&address);
            valid(!in_arena && address >= 4096, "the address is not allocated")?;
            return Ok(Span { backing: address, region: None });
        };
        let mut region = first.clone();
        loop {
            let is_mapped = matches!(region.kind, Kind::Mapped(_));
            valid(!is_mapped || region.access.load(SeqCst) != 0, "cuMemSetAccess is missing")?;
            if len <= region.end() - address {
                return Ok(Span {
                    backing: first.backing + (address - first.base),
                    region: Some(first),
                });
            }
            let next = self.find(region.end()).filter(|_| is_mapped);
            region = next.ok_or(invalid("the range runs past the end of its allocation"))?;
        }
    }

    /// Turns a word of a kernel's parameter into a host address if it looks like a device address.
    pub fn translate(&self, word: usize) -> usize {
        if !(self.start..=self.high_water).contains(&word) {
            return word;
        }
        match self.find(word).or_else(|| self.find(word - 1)) {
            Some(region) => region.backing + (word - region.base),
            None => word - self.start + self.backing,
        }
    }
}
