//! One rank's buffers, and the rules on touching them.

use std::ops::Range;

use super::FaultKind::{ForbiddenWrite, Race, UndefinedRead};
use super::Flaw;
use super::ranges::RangeMap;
use super::symbols::{Run, Symbol};
use crate::{Area, Extent};

/// Bytes of a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Region {
    pub area: Area,
    pub range: Range<usize>,
}

impl Region {
    pub fn new(area: Area, Extent { offset, bytes }: Extent) -> Self {
        Self { area, range: offset..offset + bytes }
    }
}

/// A step's use of a region.
pub(super) struct Access {
    pub region: Region,
    pub writes: bool,
}

#[derive(Default)]
struct Buffer {
    /// The symbol at each offset, and what to add to the offset to get its position.
    contents: RangeMap<(Symbol, usize)>,
    writable: RangeMap<()>,
    touched_by_earlier_lanes: RangeMap<()>,
    written_by_earlier_lanes: RangeMap<()>,
}

#[derive(Default)]
pub(super) struct Memory {
    buffers: [Buffer; 3],
    lane_accesses: Vec<Access>,
}

impl Memory {
    pub fn allow_writes(&mut self, region: &Region) {
        self.buffers[region.area as usize].writable.set(region.range.clone(), ());
    }

    pub fn read(&self, region: &Region) -> Result<Vec<Run>, Flaw> {
        let contents = &self.buffers[region.area as usize].contents;
        let mut runs: Vec<_> = contents
            .backwards(region.range.clone())
            .map(|(part, (symbol, shift))| Run {
                symbol,
                position: part.start.wrapping_add(shift),
                bytes: part.len(),
            })
            .collect();
        if runs.iter().map(|run| run.bytes).sum::<usize>() < region.range.len() {
            return Err(UndefinedRead.because(format!("{region:?} is not all defined")));
        }
        runs.reverse();
        Ok(runs)
    }

    pub fn write(&mut self, region: &Region, runs: &[Run]) {
        let mut offset = region.range.start;
        for run in runs {
            let value = (run.symbol, run.position.wrapping_sub(offset));
            self.buffers[region.area as usize].contents.set(offset..offset + run.bytes, value);
            offset += run.bytes;
        }
    }

    /// Checks the accesses of one round against each other, earlier lanes and the caller's rights.
    pub fn admit(&mut self, mut round: Vec<Access>, lanes_follow: bool) -> Result<(), Flaw> {
        round.retain(|access| !access.region.range.is_empty());
        round.sort_unstable_by_key(|access| access.region.range.start);
        let (mut touched_to, mut written_to) = ([0; 3], [0; 3]);
        for Access { region, writes } in &round {
            let (area, range) = (region.area as usize, region.range.clone());
            let buffer = &self.buffers[area];
            if *writes && !buffer.writable.covers(range.clone()) {
                return Err(ForbiddenWrite.because(format!("{region:?} is no output or scratch")));
            }
            let (busy_to, taken) = match writes {
                true => (touched_to[area], &buffer.touched_by_earlier_lanes),
                false => (written_to[area], &buffer.written_by_earlier_lanes),
            };
            if range.start < busy_to {
                return Err(Race.because(format!("two operands share {region:?}")));
            }
            if taken.overlaps(range.clone()) {
                return Err(Race.because(format!("two lanes share {region:?}")));
            }
            touched_to[area] = touched_to[area].max(range.end);
            if *writes {
                written_to[area] = range.end;
            }
        }
        if lanes_follow {
            self.lane_accesses.extend(round);
        }
        Ok(())
    }

    pub fn end_lane(&mut self) {
        for Access { region, writes } in self.lane_accesses.drain(..) {
            let buffer = &mut self.buffers[region.area as usize];
            buffer.touched_by_earlier_lanes.set(region.range.clone(), ());
            if writes {
                buffer.written_by_earlier_lanes.set(region.range, ());
            }
        }
    }
}
