//! Halo exchange for stencils and spatially parallel convolutions.
//!
//! ```
//! use ucc::halo::{HaloExchange, Tiling};
//!
//! // One row of four cells, in two tiles, with one cell of halo to the left and right.
//! let tiling = Tiling::new([1, 4], [1, 2], [0, 1], 1)?;
//! let tiles = ucc::run_threads(2, |context| {
//!     let world = context.world();
//!     let mut tile = [[0, 1, 2, 0], [0, 3, 4, 0]][world.rank()];
//!     let mut halo = HaloExchange::new(world, &tiling, None)?;
//!     halo.pack(&tile)?;
//!     halo.start()?;
//!     // ... compute what needs no halo ...
//!     halo.unpack(&mut tile)?;
//!     Ok(tile)
//! })?;
//! assert_eq!(tiles, [[0, 1, 2, 3], [2, 3, 4, 0]]);
//! # Ok::<(), ucc::Error>(())
//! ```

mod strips;
mod tiling;

use std::fmt;

pub use tiling::{Rect, Tiling};

use crate::cuda::Gpu;
use crate::{Buffer, BufferMut, Element, Error, Memory, Result};
use crate::{Persistent, RecvFrom, SendTo, Team};
use strips::{Copier, Packed, Strip, Way};
use tiling::Border;

type Transfers<T> = Vec<(RecvFrom<Packed<T>>, SendTo<Packed<T>>)>;

/// Fills the halo of a rank's tile from the other ranks' tiles, any number of times.
///
/// It keeps a buffer for each neighbour, so a tile is borrowed only to pack and to unpack, and may
/// be another one each time. Halo cells outside the image are left alone: the boundary condition is
/// the caller's. On a GPU, work that writes the tile must have ended before [`pack`](Self::pack).
pub struct HaloExchange<T: Element> {
    transfers: Persistent<Transfers<T>>,
    borders: Vec<Border>,
    copier: Copier,
    shape: [usize; 3],
    stage: Stage,
    /// Its own, so that no other sends or exchanges can be taken for this one's.
    _team: Team,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Idle,
    Packed,
    Started,
}

impl<T: Element> HaloExchange<T> {
    /// Prepares the exchange of tiles on `gpu`, or without one on the host. All ranks of the team
    /// call it, with the same tiling.
    pub fn new(team: &Team, tiling: &Tiling, gpu: Option<&Gpu>) -> Result<Self> {
        let (tiles, ranks) = (tiling.ranks(), team.size());
        if tiles != ranks {
            return Err(Error::invalid(format!(
                "the tiling has {tiles} tiles, and the team {ranks} ranks"
            )));
        }
        let (team, borders) = (team.duplicate()?, tiling.borders(team.rank()));
        let strip = |part: &Rect| strips::allocate(gpu, tiling.planes() * part.area());
        let pair = |Border { peer, sent, received }: &Border| {
            Ok((RecvFrom::new(strip(received)?, *peer, 0), SendTo::new(strip(sent)?, *peer, 0)))
        };
        let transfers = team.persistent(borders.iter().map(pair).collect::<Result<Vec<_>>>()?)?;
        let (copier, shape) = (Copier::new(gpu)?, tiling.padded_shape(team.rank()));
        Ok(Self { transfers, borders, copier, shape, stage: Stage::Idle, _team: team })
    }

    /// Packs, starts and unpacks.
    pub fn exchange(&mut self, tile: &mut (impl BufferMut<Element = T> + ?Sized)) -> Result<()> {
        self.pack(tile)?;
        self.start()?;
        self.unpack(tile)
    }

    /// Copies out of `tile` what the neighbours need. It has the [`Tiling::padded_shape`].
    pub fn pack(&mut self, tile: &(impl Buffer<Element = T> + ?Sized)) -> Result<()> {
        if self.stage == Stage::Started {
            return Err(Error::invalid(
                "a halo exchange must be unpacked before it is packed again",
            ));
        }
        let (memory, cells) = (tile.memory(), tile.elements());
        self.copy(Way::Pack, memory, cells.cast_mut())?;
        self.stage = Stage::Packed;
        Ok(())
    }

    /// Starts to send what was packed and to receive the halo, and returns at once.
    pub fn start(&mut self) -> Result<()> {
        if self.stage != Stage::Packed {
            return Err(Error::invalid("a halo exchange must be packed before each start"));
        }
        self.transfers.start()?;
        self.stage = Stage::Started;
        Ok(())
    }

    /// Makes progress once, and says whether the halo has arrived.
    pub fn test(&mut self) -> Result<bool> {
        self.require_start()?;
        self.transfers.test()
    }

    /// Waits until the halo has arrived.
    pub fn wait(&mut self) -> Result<()> {
        self.require_start()?;
        self.transfers.wait().map(drop)
    }

    /// Waits for the halo, and copies it into `tile`.
    pub fn unpack(&mut self, tile: &mut (impl BufferMut<Element = T> + ?Sized)) -> Result<()> {
        self.wait()?;
        let (memory, cells) = (tile.memory(), tile.elements_mut());
        self.copy(Way::Unpack, memory, cells)?;
        self.stage = Stage::Idle;
        Ok(())
    }

    /// The bytes that this rank receives in one exchange.
    pub fn received_bytes(&self) -> usize {
        let cells: usize = self.borders.iter().map(|border| border.received.area()).sum();
        cells * self.shape[0] * size_of::<T>()
    }

    fn require_start(&self) -> Result<()> {
        match self.stage {
            Stage::Started => Ok(()),
            _ => Err(Error::invalid("the halo exchange has not been started")),
        }
    }

    /// `tile` is borrowed by the caller, and mutably to unpack.
    fn copy(&mut self, way: Way, memory: Memory, tile: *mut [T]) -> Result<()> {
        let [planes, rows, columns] = self.shape;
        if tile.len() != planes * rows * columns {
            let length = tile.len();
            return Err(Error::invalid(format!(
                "the tile has {length} elements, but with its halo it is {planes} x {rows} x {columns}"
            )));
        }
        let own = if matches!(self.copier, Copier::Host) { Memory::Host } else { Memory::Device };
        if memory != own {
            return Err(Error::invalid(format!(
                "the exchange is for {own:?} memory, the tile {memory:?}"
            )));
        }
        let pairs = self.borders.iter().zip(self.transfers.get_mut()?);
        let strips = pairs.map(|(border, (receive, send))| match way {
            Way::Pack => Strip { part: &border.sent, packed: send.buffer.elements_mut().cast() },
            Way::Unpack => {
                Strip { part: &border.received, packed: receive.buffer.elements_mut().cast() }
            }
        });
        // SAFETY: the tile's size and memory were just checked, the borders lie within its shape,
        // and each buffer was made for its border and is not in a transfer.
        unsafe { self.copier.copy(way, tile.cast::<T>(), self.shape, strips) }
    }
}

impl<T: Element> fmt::Debug for HaloExchange<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut exchange = formatter.debug_struct("HaloExchange");
        exchange.field("shape", &self.shape).field("stage", &self.stage).finish_non_exhaustive()
    }
}
