//! Remembers what validation and selection made of a team's recent host calls, so that a call
//! which differs from one of them only in its pointers needs neither.

use std::rc::Rc;

use ucc_plan::BlockTable;

use super::operation::Planned;
use crate::call::{Buffer, Call, Elements, Memory};
use crate::roster::Roster;
use crate::signature::Signature;
use crate::{Collective, Datatype, Op, Reducer, validate};

const PLACES: usize = 32;
/// Beside a datatype's code: the side has a count for each rank.
const BLOCKS: u64 = 0x80;

/// All of a call but its pointers and options.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Arguments {
    kinds: u64,
    root: usize,
    pub counts: [usize; 2],
}

pub(super) struct Recipe {
    pub arguments: Arguments,
    /// The bytes of the source and of the destination, or 0 for a side that is not used.
    pub bytes: [usize; 2],
    pub datatypes: [Datatype; 2],
    pub planned: Rc<Planned>,
    pub signature: Signature,
    pub reducer: Option<Reducer>,
    pub may_sprint: bool,
    pub spins: u32,
}

/// Each set of arguments has two places, so that two calls made by turns never evict each other.
#[derive(Default)]
pub(super) struct Recipes(Box<[[Option<Rc<Recipe>>; 2]; PLACES]>);

impl Arguments {
    /// `None` for a call with a type or operation of its own.
    #[inline(always)]
    pub fn of(call: &Call) -> Option<Self> {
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
    fn place(&self) -> usize {
        crate::cache_slot::<PLACES>(self.kinds, self.root as u64, self.counts.map(|it| it as u64))
    }
}

impl Recipe {
    /// Whether it is for an alltoallv, the one vector collective that has recipes.
    #[inline(always)]
    pub fn is_vector(&self) -> bool {
        self.arguments.kinds as u8 == Collective::Alltoallv as u8
    }

    /// Whether the recipe covers a call of its arguments with these sides: it [`admits`](Self::admits)
    /// them, they are not declared as device memory and, in an alltoallv, have valid blocks. Those go to `blocks`.
    #[inline(always)]
    pub fn serves(
        &self,
        [src, dst]: [&Buffer; 2],
        roster: &Roster,
        blocks: &mut BlockTable,
    ) -> bool {
        self.admits([src.base, dst.base])
            && src.memory != Memory::Device
            && dst.memory != Memory::Device
            && (!self.is_vector()
                || validate::list_alltoallv([src, dst], roster.rank, roster.peers.len(), blocks))
    }

    /// Whether the pointers raise no question: none is null, and they do not overlap.
    #[inline(always)]
    pub fn admits(&self, [src, dst]: [*mut u8; 2]) -> bool {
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
}

impl Recipes {
    #[inline(always)]
    pub fn find(&self, call: &Call) -> Option<&Rc<Recipe>> {
        let arguments = Arguments::of(call)?;
        match &self.0[arguments.place()] {
            [Some(recipe), _] | [_, Some(recipe)] if recipe.arguments == arguments => Some(recipe),
            _ => None,
        }
    }

    pub fn add(&mut self, recipe: Rc<Recipe>) {
        let [newer, older] = &mut self.0[recipe.arguments.place()];
        *older = newer.replace(recipe);
    }
}
