//! Remembers what validation and selection made of a team's recent host calls. A call that differs
//! from one of them only in its pointers needs neither.

use std::rc::Rc;

use ucc_base::{Datatype, Op, Reducer};
use ucc_plan::{BlockTable, Collective, Extent};
use ucc_proto::signature::Signature;

use crate::call::{Buffer, Call, Elements, Memory, cache_slot, validate};
use crate::exec::{CompiledPlan, Job};
use crate::members::TeamMembers;

const SLOTS: usize = 32;
/// Beside a datatype's code: the side has a count for each rank.
const BLOCKS: u64 = 0x80;

/// All of a call but its pointers and options.
#[derive(Clone, Copy, PartialEq, Eq)]
struct CallKey {
    kinds: u64,
    root: usize,
    counts: [usize; 2],
}

pub(super) struct CachedCall {
    key: CallKey,
    /// The bytes of the source and of the destination, or 0 for a side that is not used.
    bytes: [usize; 2],
    datatypes: [Datatype; 2],
    compiled: Rc<CompiledPlan>,
    signature: Signature,
    reducer: Option<Reducer>,
}

/// Each slot has two entries, so that two calls made by turns never evict each other.
#[derive(Default)]
pub(super) struct CallCache(Box<[[Option<Rc<CachedCall>>; 2]; SLOTS]>);

impl CallKey {
    /// `None` for a call with a custom type or operation.
    #[inline(always)]
    fn of(call: &Call) -> Option<Self> {
        let side = |buffer: &Buffer| match (buffer.elements, buffer.datatype) {
            (_, Datatype::Opaque(_)) => None,
            (Elements::Blocks { .. }, datatype) => Some((0, datatype.code() as u64 | BLOCKS)),
            (Elements::Count(count), datatype) => Some((count, datatype.code() as u64)),
        };
        let ((src_count, src_type), (dst_count, dst_type)) = (side(&call.src)?, side(&call.dst)?);
        if matches!(call.op, Op::Custom(_)) {
            return None;
        }
        let kinds = call.collective as u64
            | (call.op.code() as u64) << 8
            | src_type << 16
            | dst_type << 24
            | u64::from(call.in_place) << 32;
        Some(Self { kinds, root: call.root, counts: [src_count, dst_count] })
    }

    #[inline(always)]
    fn slot(&self) -> usize {
        cache_slot::<SLOTS>(self.kinds, self.root as u64, self.counts.map(|count| count as u64))
    }
}

impl CachedCall {
    /// Whether it is an alltoallv, the one vector collective that is cached.
    #[inline(always)]
    pub fn is_vector(&self) -> bool {
        self.key.kinds as u8 == Collective::Alltoallv as u8
    }

    /// Whether a call with its key and these sides is valid, and not declared to be on a device.
    /// The blocks of an alltoallv go to `blocks`.
    #[inline(always)]
    pub fn matches(
        &self,
        [src, dst]: [&Buffer; 2],
        team: &TeamMembers,
        blocks: &mut BlockTable,
    ) -> bool {
        self.pointers_are_valid([src.base, dst.base])
            && src.memory != Memory::Device
            && dst.memory != Memory::Device
            && (!self.is_vector()
                || validate::list_alltoallv([src, dst], team.rank, team.peers.len(), blocks))
    }

    /// Whether no side that is used is null, and the two do not overlap.
    #[inline(always)]
    pub fn pointers_are_valid(&self, [src, dst]: [*mut u8; 2]) -> bool {
        let (from, to) = (src.addr(), dst.addr());
        match self.bytes {
            [0, 0] => true,
            [_, 0] => from != 0,
            [0, _] => to != 0,
            [src, dst] => {
                from != 0 && to != 0 && to.wrapping_sub(from) >= src && from.wrapping_sub(to) >= dst
            }
        }
    }

    #[inline(always)]
    pub fn datatype(&self, side: usize) -> Datatype {
        self.datatypes[side]
    }

    /// The first bytes that a side of `job`, which is set up for this call, uses.
    pub fn first_block(&self, job: &Job, side: usize) -> Option<Extent> {
        let whole = [Extent { offset: 0, bytes: self.bytes[side] }];
        let blocks = [&job.blocks().src[..], &job.blocks().dst][side];
        if self.is_vector() { blocks } else { &whole }.iter().copied().find(|it| it.bytes > 0)
    }

    pub fn load(&self, job: &mut Job) {
        job.load(&self.compiled, self.signature, self.reducer.clone());
    }
}

impl CallCache {
    #[inline(always)]
    pub fn find(&self, call: &Call) -> Option<&Rc<CachedCall>> {
        let key = CallKey::of(call)?;
        match &self.0[key.slot()] {
            [Some(cached), _] | [_, Some(cached)] if cached.key == key => Some(cached),
            _ => None,
        }
    }

    /// Remembers a valid host call that `job` is set up for, if it is of a kind that is cached.
    pub fn add(&mut self, call: &Call, bytes: [usize; 2], job: &Job) -> Option<Rc<CachedCall>> {
        let is_cached_kind = !call.collective.is_vector()
            || call.collective == Collective::Alltoallv && !call.in_place;
        let cached = CachedCall {
            key: is_cached_kind.then(|| CallKey::of(call))??,
            bytes,
            datatypes: [call.src.datatype, call.dst.datatype],
            compiled: Rc::clone(job.compiled()),
            signature: job.signature(),
            reducer: job.reducer().cloned(),
        };
        let is_valid = cached.pointers_are_valid([call.src.base, call.dst.base]);
        let cached = is_valid.then(|| Rc::new(cached))?;
        let [newer, older] = &mut self.0[cached.key.slot()];
        *older = newer.replace(Rc::clone(&cached));
        Some(cached)
    }
}
