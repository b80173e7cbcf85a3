//! A collective call with made-up data, and what it must produce.
//!
//! The reference follows the definition of each collective and shares no code with the library.
//! Every input is a function of the seed, so a rank works out the others' without asking.

use ucc::Collective::{self, *};
use ucc::{Datatype, Memory, Result, Team, raw};

/// Elements before and after each buffer, which no call may change.
const GUARD: usize = 17;

/// One call, the same on every rank. Reductions are wrapping sums.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// The operation.
    pub collective: Collective,
    /// Elements in a block. Vector collectives get from none to twice as many, with gaps between.
    pub count: usize,
    /// An integer type of up to 8 bytes.
    pub datatype: Datatype,
    /// The root, modulo the team's size.
    pub root: usize,
    /// Whether the call is in place, where that has a meaning.
    pub in_place: bool,
    /// What the data, and the counts of vector collectives, are made from.
    pub seed: u64,
}

/// One buffer of a prepared call.
#[derive(Clone, Default)]
pub struct Side {
    /// The buffer with its guards, to be given to the call. It is empty if the rank has no such side.
    pub bytes: Vec<u8>,
    expected: Vec<u8>,
    count: usize,
    /// Counts and displacements, if the call takes them for this side.
    blocks: Option<(Vec<usize>, Vec<usize>)>,
}

/// One rank's buffers for a [`Case`].
pub struct Prepared {
    case: Case,
    rank: usize,
    size: usize,
    /// What is read.
    pub src: Side,
    /// What is written.
    pub dst: Side,
}

/// A well-spread number made from some others.
pub fn mix(numbers: &[u64]) -> u64 {
    numbers.iter().fold(0, |state: u64, number| {
        let state = (state ^ number).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        state ^ (state >> 29)
    })
}

impl Case {
    /// An out-of-place call on 32-bit integers, with root 0.
    pub fn new(collective: Collective, count: usize) -> Self {
        let (datatype, seed) = (Datatype::Int32, count as u64);
        Self { collective, count, datatype, root: 0, in_place: false, seed }
    }

    /// Each collective, in and out of place, at each count, with roots and types that vary.
    pub fn all(counts: &[usize]) -> impl Iterator<Item = Self> {
        let shapes = counts.iter().flat_map(|&count| [(count, false), (count, true)]);
        let cases = shapes.flat_map(|shape| Collective::ALL.map(|collective| (collective, shape)));
        cases.zip(0..).map(|((collective, (count, in_place)), number)| {
            let seed = mix(&[number]);
            let types = [Datatype::Uint8, Datatype::Int32, Datatype::Int64];
            let (datatype, root) = (types[seed as usize % 3], (seed >> 8) as u16 as usize);
            Self { collective, count, datatype, root, in_place, seed }
        })
    }

    /// Runs the call on host memory, panics if any byte is wrong, and says how it ran.
    pub fn check(&self, team: &Team) -> Result<ucc::Route> {
        let mut prepared = self.prepare(team);
        // SAFETY: `prepared` is left alone until the request has ended.
        let mut request = unsafe { team.raw().init(&prepared.host_call())? };
        request.post()?;
        request.wait()?;
        prepared.verify();
        Ok(request.route())
    }

    /// Checks calls that are all in flight at once, posted and awaited in each rank's own order.
    pub fn check_together(cases: impl Iterator<Item = Self>, team: &Team) -> Result<()> {
        let mut prepared = Vec::from_iter(cases.map(|case| case.prepare(team)));
        let mut requests = Vec::new();
        for (number, buffers) in (0..).zip(&mut prepared) {
            // SAFETY: the buffers are left alone until all requests have ended.
            let request = unsafe { team.raw().init(&buffers.host_call())? };
            requests.push((mix(&[team.rank() as u64, number]), request));
        }
        requests.sort_by_key(|(order, _)| *order);
        requests.iter_mut().try_for_each(|(_, request)| request.post())?;
        requests.iter().rev().try_for_each(|(_, request)| request.wait())?;
        prepared.iter().for_each(Prepared::verify);
        Ok(())
    }

    /// Fills this rank's buffers.
    pub fn prepare(&self, team: &Team) -> Prepared {
        let (me, size) = (team.rank(), team.size());
        let case = Self { root: self.root % size, ..*self };
        let (collective, root, is_root) = (case.collective, case.root, me == case.root);
        let in_place = case.in_place && (is_root || !collective.has_root());
        let each = |block: &dyn Fn(usize) -> Vec<u64>| Some(Vec::from_iter((0..size).map(block)));
        let one = |block| Some(vec![block]);
        let sum = |to| case.sum(to, size);
        let (input, output) = match collective {
            Barrier | Fanin | Fanout => (None, None),
            Allgather | Allgatherv | Gather | Gatherv => {
                (one(case.block(me, 0)), each(&|from| case.block(from, 0)))
            }
            Allreduce | Reduce => (one(case.block(me, 0)), one(sum(0))),
            Alltoall | Alltoallv => {
                (each(&|to| case.block(me, to)), each(&|from| case.block(from, me)))
            }
            Bcast => (None, one(case.block(root, 0))),
            ReduceScatter | ReduceScatterv => (each(&|to| case.block(me, to)), one(sum(me))),
            Scatter | Scatterv => {
                (each(&|to| case.block(root, to)).filter(|_| is_root), one(case.block(root, me)))
            }
            _ => panic!("{collective} has no reference"),
        };
        let output = output.filter(|_| is_root || !matches!(collective, Gather | Gatherv | Reduce));
        let noise = |block: &Vec<u64>| block.iter().map(|value| !value).collect();
        let blank = output.as_ref().map(|blocks| blocks.iter().map(noise).collect());
        let with_own = |blocks: &Option<Vec<_>>, own: &Option<Vec<Vec<u64>>>| {
            let mut blocks = blocks.clone()?;
            blocks[me] = own.as_ref()?[0].clone();
            Some(blocks)
        };
        let (src, before, after) = match collective {
            Bcast if is_root => (None, output.clone(), output),
            _ if !in_place || collective == Bcast => (input, blank, output),
            Allgather | Allgatherv | Gather | Gatherv => (None, with_own(&blank, &input), output),
            ReduceScatter | ReduceScatterv => (None, input.clone(), with_own(&input, &output)),
            Scatter | Scatterv => (input, None, None),
            _ => (None, input, output),
        };
        let src = case.side(&src, &src, matches!(collective, Alltoallv | Scatterv));
        let has_blocks = matches!(collective, Allgatherv | Alltoallv | Gatherv);
        let mut dst = case.side(&before, &after, has_blocks);
        if collective == ReduceScatterv {
            dst.blocks = Some(((0..size).map(|to| case.length(0, to)).collect(), Vec::new()));
        }
        Prepared { case, rank: me, size, src, dst }
    }

    /// The length of what `from` contributes for `to`.
    fn length(&self, from: usize, to: usize) -> usize {
        let (first, second) = match self.collective {
            Alltoallv if self.in_place => (from.min(to), from.max(to)),
            Alltoallv | Allgatherv | Gatherv => (from, to),
            ReduceScatterv | Scatterv => (0, to),
            _ => return self.count,
        };
        let number = mix(&[self.seed, first as u64, second as u64]) as usize;
        if number.is_multiple_of(4) { 0 } else { number / 4 % (2 * self.count + 1) }
    }

    fn block(&self, from: usize, to: usize) -> Vec<u64> {
        let seed = mix(&[!self.seed, from as u64, to as u64]);
        (0..self.length(from, to) as u64).map(|index| mix(&[seed, index])).collect()
    }

    fn sum(&self, to: usize, size: usize) -> Vec<u64> {
        let add =
            |sum: Vec<u64>, block| sum.iter().zip(block).map(|(a, b)| a.wrapping_add(b)).collect();
        (0..size).map(|from| self.block(from, to)).reduce(add).unwrap_or_default()
    }

    /// Lays blocks out between guards: with displacements, in a rotated order and with gaps.
    fn side(
        &self,
        before: &Option<Vec<Vec<u64>>>,
        after: &Option<Vec<Vec<u64>>>,
        is_gapped: bool,
    ) -> Side {
        let (Some(before), Some(after)) = (before, after) else { return Side::default() };
        let (counts, mut end) = (Vec::from_iter(before.iter().map(Vec::len)), 0);
        let mut starts = vec![0; counts.len()];
        let first = if is_gapped { self.seed as usize % counts.len() } else { 0 };
        for block in (first..counts.len()).chain(0..first) {
            starts[block] = end + if is_gapped { (block + 3) % 4 } else { 0 };
            end = starts[block] + counts[block];
        }
        let width = self.datatype.bytes();
        let encode = |blocks: &[Vec<u64>]| {
            let mut bytes = vec![0xa5; (end + 2 * GUARD) * width];
            for (block, start) in blocks.iter().zip(&starts) {
                for (element, value) in
                    bytes[(GUARD + start) * width..].chunks_mut(width).zip(block)
                {
                    element.copy_from_slice(&value.to_le_bytes()[..width]);
                }
            }
            bytes
        };
        let (bytes, expected) = (encode(before), encode(after));
        Side { bytes, expected, count: end, blocks: is_gapped.then_some((counts, starts)) }
    }
}

impl Prepared {
    /// The call on these very buffers.
    pub fn host_call(&mut self) -> raw::Call<'_> {
        let (src, dst) = (self.src.bytes.as_mut_ptr(), self.dst.bytes.as_mut_ptr());
        self.call(src, dst, Memory::Host)
    }

    /// The call on copies of the two sides' `bytes`, which start at these addresses.
    pub fn call(&self, src: *mut u8, dst: *mut u8, memory: Memory) -> raw::Call<'_> {
        let Case { collective, datatype, root, in_place, .. } = self.case;
        let (src, dst) = (self.src.raw(src, datatype, memory), self.dst.raw(dst, datatype, memory));
        let mut call = raw::Call::new(collective, src, dst);
        (call.root, call.in_place) = (root, in_place);
        call
    }

    /// Panics unless both sides' `bytes` are what the call must leave, guards and gaps included.
    pub fn verify(&self) {
        let Self { case, rank, size, .. } = self;
        for (name, side) in [("source", &self.src), ("destination", &self.dst)] {
            if side.bytes != side.expected {
                let right = side.bytes.iter().zip(&side.expected).take_while(|(a, b)| a == b);
                let element = (right.count() / case.datatype.bytes()) as isize - GUARD as isize;
                panic!(
                    "rank {rank} of {size}: element {element} of the {name} is wrong in {case:?}"
                );
            }
        }
    }
}

impl Side {
    /// A side that the rank lacks is null, and of a type that fits nothing.
    fn raw(&self, start: *mut u8, datatype: Datatype, memory: Memory) -> raw::Buffer<'_> {
        if self.bytes.is_empty() {
            return raw::Buffer::new(std::ptr::null_mut(), 0, Datatype::Opaque(0), Memory::Host);
        }
        let base = start.wrapping_add(GUARD * datatype.bytes());
        let elements = match &self.blocks {
            None => raw::Elements::Count(self.count),
            Some((counts, starts)) => raw::Elements::Blocks {
                counts: raw::Counts::Usize(counts),
                displacements: (!starts.is_empty()).then_some(raw::Counts::Usize(starts)),
            },
        };
        raw::Buffer::new(base, 0, datatype, memory).with_elements(elements)
    }
}
