//! Cuts an image into tiles, and finds what neighbours need of each other.

use std::ops::Range;

use crate::{Error, Result};

/// Rows and columns of an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rect {
    /// The rows.
    pub rows: Range<usize>,
    /// The columns.
    pub columns: Range<usize>,
}

impl Rect {
    /// The number of cells.
    pub fn area(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    fn intersection(&self, other: &Self) -> Self {
        let both = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start)..a.end.min(b.end);
        Self { rows: both(&self.rows, &other.rows), columns: both(&self.columns, &other.columns) }
    }
}

/// An image cut into a grid of tiles, which go to the ranks row by row.
///
/// Each pair of numbers is rows, then columns. Where the grid does not divide the image, the first
/// tiles are one longer. A halo may be 0 in one direction, or wider than a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    image: [usize; 2],
    grid: [usize; 2],
    halo: [usize; 2],
    planes: usize,
}

/// What a rank and one neighbour swap, as parts of the rank's padded tile.
pub(super) struct Border {
    pub peer: usize,
    pub sent: Rect,
    pub received: Rect,
}

impl Tiling {
    /// Tiles `planes` images alike, such as the channels of each sample of a batch.
    pub fn new(
        image: [usize; 2],
        grid: [usize; 2],
        halo: [usize; 2],
        planes: usize,
    ) -> Result<Self> {
        let ([rows, columns], [down, across]) = (image, grid);
        let padded = |axis: usize| halo[axis].checked_mul(2)?.checked_add(image[axis]);
        let cells = || padded(0)?.checked_mul(padded(1)?)?.checked_mul(planes);
        let problem = if down == 0 || across == 0 || planes == 0 {
            "a tiling needs at least one tile and one plane".to_owned()
        } else if down > rows || across > columns {
            format!("an image of {rows} x {columns} is too small for {down} x {across} tiles")
        } else if cells().is_none_or(|cells| cells > isize::MAX as usize) {
            format!("{planes} planes of {rows} x {columns} with halos are beyond any memory")
        } else {
            return Ok(Self { image, grid, halo, planes });
        };
        Err(Error::invalid(problem))
    }

    /// The number of tiles.
    pub fn ranks(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// The number of planes.
    pub fn planes(&self) -> usize {
        self.planes
    }

    /// The part of the image that `rank` owns.
    ///
    /// # Panics
    /// If there is no such tile.
    pub fn tile(&self, rank: usize) -> Rect {
        assert!(rank < self.ranks(), "rank {rank} has no tile among {}", self.ranks());
        let part = |axis: usize, index: usize| {
            let (length, parts) = (self.image[axis], self.grid[axis]);
            let start = |index: usize| index * (length / parts) + index.min(length % parts);
            start(index)..start(index + 1)
        };
        Rect { rows: part(0, rank / self.grid[1]), columns: part(1, rank % self.grid[1]) }
    }

    /// The shape of `rank`'s tile with a halo on every side: planes, rows and columns. Its buffer
    /// holds them in that order, with no gaps.
    pub fn padded_shape(&self, rank: usize) -> [usize; 3] {
        let Rect { rows, columns } = self.tile(rank);
        [self.planes, rows.len() + 2 * self.halo[0], columns.len() + 2 * self.halo[1]]
    }

    /// The tile and its halo, as far as the image has them.
    fn reach(&self, rank: usize) -> Rect {
        let grow = |own: Range<usize>, halo| own.start.saturating_sub(halo)..own.end + halo;
        let Rect { rows, columns } = self.tile(rank);
        Rect { rows: grow(rows, self.halo[0]), columns: grow(columns, self.halo[1]) }
    }

    pub(super) fn borders(&self, rank: usize) -> Vec<Border> {
        let (tile, reach) = (self.tile(rank), self.reach(rank));
        let shift = |cells: Range<usize>, halo, own: &Range<usize>| {
            cells.start + halo - own.start..cells.end + halo - own.start
        };
        let local = |part: Rect| Rect {
            rows: shift(part.rows, self.halo[0], &tile.rows),
            columns: shift(part.columns, self.halo[1], &tile.columns),
        };
        let border = |peer| {
            let received = reach.intersection(&self.tile(peer));
            (received.area() > 0).then(|| {
                let sent = local(tile.intersection(&self.reach(peer)));
                Border { peer, sent, received: local(received) }
            })
        };
        (0..self.ranks()).filter(|&peer| peer != rank).filter_map(border).collect()
    }
}
