//! Gives each of a call's regions as one run of bytes, by packing it if need be.
//!
//! That is each rank's own affair, so ranks may differ in their datatypes.

use std::ops::Range;

use ucc::Memory;
use ucc::raw::{Direction, Transfer};

use crate::communicator::Communicator;
use crate::datatype::{Region, Way};
use crate::outcome::Served;
use crate::scratch::Scratch;

/// The tag of the copies between a device and the host.
const COPY_TAG: u32 = u32::MAX;
const COPIES_AT_ONCE: usize = 1024;

/// What a call does with a region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// It reads it or may leave part of it alone, and writes the rest.
    Update,
}

pub struct Staging<'a> {
    comm: &'a Communicator,
    /// Each packed form, with the region that it goes back to.
    held: Vec<(Scratch, Option<Region>)>,
}

impl<'a> Staging<'a> {
    #[inline(always)]
    pub fn new(comm: &'a Communicator) -> Self {
        Self { comm, held: Vec::new() }
    }

    /// The first byte of the region, or of a packed form of it.
    ///
    /// # Safety
    /// The region is valid for this access until [`finish`](Self::finish).
    #[inline(always)]
    pub unsafe fn run_of(&mut self, region: &Region, access: Access) -> Served<*mut u8> {
        // SAFETY: the caller's contract.
        region.run().map_or_else(|| unsafe { self.packed(region, access) }, Ok)
    }

    /// As [`run_of`](Self::run_of), and in host memory.
    pub unsafe fn host_run_of(&mut self, region: &Region, access: Access) -> Served<*mut u8> {
        match region.run() {
            Some(run) if !self.is_on_device(region)? => Ok(run),
            // SAFETY: the caller's contract.
            _ => unsafe { self.packed(region, access) },
        }
    }

    /// As [`run_of`](Self::run_of), and never in the region itself.
    #[inline(never)]
    pub unsafe fn packed(&mut self, region: &Region, access: Access) -> Served<*mut u8> {
        let mut scratch = Scratch::new(region.bytes())?;
        let packed = scratch.start();
        if access != Access::Write {
            // SAFETY: the caller's contract.
            unsafe { self.convert(Way::Pack, region, packed) }?;
        }
        self.held.push((scratch, (access != Access::Read).then_some(*region)));
        Ok(packed)
    }

    /// Packs or unpacks one region straight into the other, if just one needs that and the other is
    /// in host memory. Says whether it has.
    ///
    /// # Safety
    /// Both are valid, and apart.
    pub unsafe fn convert_between(&self, from: &Region, to: &Region) -> Served<bool> {
        let (way, spread, dense, run) = match (from.run(), to.run()) {
            (None, Some(run)) => (Way::Pack, from, to, run),
            (Some(run), None) => (Way::Unpack, to, from, run),
            _ => return Ok(false),
        };
        if from.bytes() != to.bytes() || self.is_on_device(dense)? {
            return Ok(false);
        }
        // SAFETY: the caller's contract.
        unsafe { self.convert(way, spread, run) }.map(|()| true)
    }

    /// Unpacks what the call has written.
    #[inline(always)]
    pub fn finish(self) -> Served {
        if self.held.is_empty() { Ok(()) } else { self.unpack_all() }
    }

    #[inline(never)]
    fn unpack_all(mut self) -> Served {
        // Backwards, so that the next call like this one takes each buffer for the same region.
        while let Some((mut scratch, region)) = self.held.pop() {
            if let Some(region) = region {
                // SAFETY: the contract of `run_of`.
                unsafe { self.convert(Way::Unpack, &region, scratch.start()) }?;
            }
        }
        Ok(())
    }

    /// Copies between a region, on the host or a device, and its packed form on the host.
    ///
    /// # Safety
    /// Both are valid, and apart.
    pub unsafe fn convert(&self, way: Way, region: &Region, packed: *mut u8) -> Served {
        // SAFETY: the caller's contract.
        unsafe {
            match self.is_on_device(region)? {
                _ if region.bytes() == 0 => Ok(()),
                false => self.comm.services.datatypes.convert(way, region, packed),
                true => self.convert_on_device(way, region, packed),
            }
        }
    }

    fn is_on_device(&self, region: &Region) -> Served<bool> {
        let lowest = || region.address.wrapping_offset(region.bounds().start);
        Ok(region.bytes() > 0 && self.comm.team.context().is_on_device(lowest())?)
    }

    /// MPI may be unable to reach a device, so it packs and unpacks a twin on the host.
    #[cold]
    unsafe fn convert_on_device(&self, way: Way, region: &Region, packed: *mut u8) -> Served {
        let (datatypes, bounds) = (&self.comm.services.datatypes, region.bounds());
        let (device, span) = (region.address.wrapping_offset(bounds.start), bounds.len());
        // SAFETY: the contract of `convert`, and the twin has the region's bounds.
        unsafe {
            match (region.run(), way) {
                (Some(_), Way::Pack) => return self.copy(device, packed, &[0..span; 1]),
                (Some(_), Way::Unpack) => return self.copy(packed, device, &[0..span; 1]),
                (None, _) => {}
            }
            let (twin, _memory) = region.twin()?;
            let host = twin.address.wrapping_offset(bounds.start);
            if way == Way::Pack {
                self.copy(device, host, &[0..span; 1])?;
                return datatypes.convert(way, &twin, packed);
            }
            // A kernel may be writing the gaps. Unpacking ones over zeros shows where they are.
            let mut ones = Scratch::new(region.bytes())?;
            ones.start().write_bytes(1, region.bytes());
            host.write_bytes(0, span);
            datatypes.convert(way, &twin, ones.start())?;
            let runs = runs_of_ones(std::slice::from_raw_parts(host, span));
            datatypes.convert(way, &twin, packed)?;
            runs.chunks(COPIES_AT_ONCE).try_for_each(|runs| self.copy(host, device, runs))
        }
    }

    /// Copies these ranges of any memory, as messages from this rank to itself.
    unsafe fn copy(&self, from: *mut u8, to: *mut u8, runs: &[Range<usize>]) -> Served {
        let rank = self.comm.team.rank();
        let pair = |run: &Range<usize>| {
            [(Direction::Recv, to), (Direction::Send, from)].map(|(direction, base)| {
                let first = base.wrapping_add(run.start);
                Transfer::new(direction, rank, COPY_TAG, first, run.len(), Memory::Unknown)
            })
        };
        // SAFETY: the contract of `convert`.
        unsafe { self.comm.run_transfers(&Vec::from_iter(runs.iter().flat_map(pair))) }
    }
}

fn runs_of_ones(bytes: &[u8]) -> Vec<Range<usize>> {
    let runs = bytes.chunk_by(u8::eq).filter(|run| run[0] == 1);
    let start_of = |run: &[u8]| run.as_ptr().addr() - bytes.as_ptr().addr();
    runs.map(|run| start_of(run)..start_of(run) + run.len()).collect()
}
