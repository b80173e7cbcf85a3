//! Tells what a call's addresses are, and finds room for what has to be staged.

use std::sync::Arc;

use super::pieces::Pieces;
use super::pool::Loan;
use super::station::{Fleet, Station};
use super::steps::End;
use super::words::{Words, WordsName};
use crate::device::{Allocation, Descriptor, Region, Space, Transfer};
use crate::{Error, ErrorKind, Result, Staging, logging};

/// Staged bytes keep their place within this many, so that copies stay aligned alike.
const ALIGNMENT: usize = 256;

/// What kind of memory an address is in, for one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Own,
    /// Another rank's, mapped.
    Peer,
    /// This rank's, on another device.
    Foreign,
    /// The library's pinned memory.
    Staging,
    /// The caller's host memory.
    Host,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub address: usize,
    pub kind: Kind,
}

impl Place {
    pub fn plus(self, offset: usize) -> Self {
        Self { address: self.address + offset, ..self }
    }

    pub fn suits_kernels(self) -> bool {
        matches!(self.kind, Kind::Own | Kind::Peer | Kind::Staging)
    }

    pub fn suits_host(self) -> bool {
        matches!(self.kind, Kind::Staging | Kind::Host)
    }
}

/// Tells a peer how to read memory in place.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Export {
    descriptor: Descriptor,
    /// Where another process claims it, if it is from the pool.
    readers: WordsName,
}

/// Room that one round uses and the next uses again.
#[derive(Default)]
pub(super) struct Arena {
    /// Each with the bytes that are taken.
    loans: Vec<(Loan, usize)>,
}

impl Arena {
    pub fn reset(&mut self) {
        self.loans.iter_mut().for_each(|(_, taken)| *taken = 0);
    }

    pub fn clear(&mut self) {
        self.loans.clear();
    }
}

/// What one start of a call draws on.
pub(super) struct Supplies {
    pub fleet: Arc<Fleet>,
    pub station: Arc<Station>,
    /// Whether freeing, which waits for the whole device, is safe on this thread now.
    pub may_block: bool,
    /// The allocations met so far.
    pub known: Vec<Allocation>,
    pub staging: Staging,
    scratch: Option<Loan>,
    /// The readers of those that are from the pool, by their ids.
    borrowed: Vec<(u64, WordsName)>,
}

impl Supplies {
    pub fn new(fleet: Arc<Fleet>, station: Arc<Station>, may_block: bool) -> Self {
        Self {
            fleet,
            station,
            may_block,
            known: Vec::new(),
            staging: Staging::default(),
            scratch: None,
            borrowed: Vec::new(),
        }
    }

    /// Borrows the plan's scratch, and gives its address.
    pub fn lend_scratch(&mut self, bytes: usize) -> Result<*mut u8> {
        if bytes == 0 {
            return Ok(std::ptr::null_mut());
        }
        let loan = self.borrow(Space::Device, bytes)?;
        Ok(self.scratch.insert(loan).address() as *mut u8)
    }

    fn borrow(&mut self, space: Space, bytes: usize) -> Result<Loan> {
        let loan = self.station.borrow(&self.fleet, space, bytes, self.may_block)?;
        self.known.push(loan.allocation);
        self.borrowed.push((loan.allocation.id, loan.readers()));
        Ok(loan)
    }

    /// Finds a peer's words, if this process can.
    pub fn open_words(&self, name: &WordsName) -> Option<Words> {
        self.fleet.words.lock().open(name)
    }

    pub fn allocation(&mut self, address: usize) -> Result<Option<Allocation>> {
        if let Some(known) = self.known.iter().find(|known| known.contains(address)) {
            return Ok(Some(*known));
        }
        Ok(self.fleet.driver.locate(address)?.inspect(|found| self.known.push(*found)))
    }

    pub fn place(&mut self, address: usize, bytes: usize) -> Result<Place> {
        let kind = match self.allocation(address)? {
            Some(found) if found.space == Space::Device => {
                check_bounds(&found, address, bytes)?;
                if found.device == self.station.id { Kind::Own } else { Kind::Foreign }
            }
            _ => Kind::Host,
        };
        Ok(Place { address, kind })
    }

    /// The place of a message that the host can send or receive where it is.
    pub fn place_on_host(&mut self, end: &End) -> Result<Option<Place>> {
        Ok(match end.address {
            _ if end.bytes == 0 => Some(Place { address: 0, kind: Kind::Host }),
            Some(address) => Some(self.place(address, end.bytes)?).filter(|at| at.suits_host()),
            None => None,
        })
    }

    /// Takes room for `bytes`, aligned as `like` is.
    pub fn room(
        &mut self,
        arena: &mut Arena,
        space: Space,
        bytes: usize,
        like: usize,
    ) -> Result<Place> {
        let skew = like % ALIGNMENT;
        let size = (skew + bytes).next_multiple_of(ALIGNMENT);
        let fits = |(loan, taken): &(Loan, usize)| {
            loan.allocation.space == space && loan.allocation.bytes - taken >= size
        };
        let index = arena.loans.iter().position(fits).unwrap_or(arena.loans.len());
        if index == arena.loans.len() {
            arena.loans.push((self.borrow(space, size)?, 0));
        }
        let (loan, taken) = &mut arena.loans[index];
        let address = loan.address() + *taken + skew;
        *taken += size;
        self.staging.on_device |= space == Space::Device;
        self.staging.through_host |= space == Space::Pinned;
        Ok(Place { address, kind: if space == Space::Device { Kind::Own } else { Kind::Staging } })
    }

    /// Maps what `rank` has described, unless it has to come through the host.
    pub fn import(&self, export: &Export, bytes: usize, rank: usize) -> Option<Region> {
        let is_pooled = export.readers != WordsName::default();
        let readers = if is_pooled { Some(self.open_words(&export.readers)?) } else { None };
        let region = self.station.import(&export.descriptor, bytes, readers, self.may_block);
        region
            .inspect_err(|error| {
                logging::defer!(Debug, "rank {rank}'s device memory is staged: {error}")
            })
            .ok()
    }

    /// Describes memory that a peer can read in place.
    pub fn export(&mut self, address: usize, same_process: bool) -> Option<Export> {
        let allocation = self.allocation(address).ok()??;
        let descriptor = self.station.device.export(&allocation, address, same_process)?;
        let pooled = self.borrowed.iter().find(|(id, _)| !same_process && *id == allocation.id);
        Some(Export { descriptor, readers: pooled.map(|it| it.1).unwrap_or_default() })
    }

    /// Whether a send has to be staged, and is more than one piece.
    pub fn needs_ring(
        &mut self,
        (address, bytes): (usize, usize),
        pieces: Pieces,
        same_process: bool,
    ) -> bool {
        bytes > pieces.bytes && self.export(address, same_process).is_none()
    }

    /// Describes bytes for a peer to read. If they cannot be shared, it describes a copy of them,
    /// which it adds to `copies`, and says so.
    pub fn share(
        &mut self,
        arena: &mut Arena,
        (address, bytes): (usize, usize),
        same_process: bool,
        copies: &mut Vec<Transfer>,
    ) -> Option<(Export, bool)> {
        if let Some(export) = self.export(address, same_process) {
            return Some((export, false));
        }
        if let Some(copy) = copies.iter().find(|copy| (copy.from, copy.bytes) == (address, bytes)) {
            return Some((self.export(copy.to, same_process)?, true));
        }
        let to = self.room(arena, Space::Device, bytes, address).ok()?.address;
        let export = self.export(to, same_process)?;
        copies.push(Transfer { to, from: address, bytes, local: true });
        Some((export, true))
    }
}

/// An overrun would fault the device, and every other user of it with this call.
fn check_bounds(allocation: &Allocation, address: usize, bytes: usize) -> Result<()> {
    let room = allocation.bytes.saturating_sub(address.wrapping_sub(allocation.start));
    // Other kinds of memory can be made of several allocations side by side.
    if allocation.shareable && bytes > room {
        let message = format!(
            "{bytes} bytes at {address:#x} overrun their allocation, which has {room} from there"
        );
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(())
}
