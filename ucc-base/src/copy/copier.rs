//! Copies within a process, each size by the method that has been fastest for it.

use std::time::Instant;

use super::{Method, STREAMED_RESULT_MIN_BYTES, copy};
use crate::chooser::{Chooser, Sampling};

/// Up to here, the methods differ by less than it costs to choose.
const UNCHOSEN_BYTES: usize = 4096;

struct SizeClass {
    chooser: Chooser,
    copies: u8,
}

/// Makes copies, and learns from their times.
#[derive(Default)]
pub struct Copier {
    forced: Option<Method>,
    /// By the logarithm of the size.
    classes: Vec<Option<SizeClass>>,
    counts: [u64; Method::ALL.len()],
}

impl Copier {
    /// A copier that chooses, unless a method is forced.
    pub fn new(forced: Option<Method>) -> Self {
        Self { forced, classes: Vec::new(), counts: [0; _] }
    }

    /// How many copies above 4 KiB each method has made.
    pub fn counts(&self) -> impl Iterator<Item = (Method, u64)> {
        Method::ALL.into_iter().zip(self.counts)
    }

    /// # Safety
    /// As for [`copy`].
    #[inline(always)]
    pub unsafe fn copy(&mut self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's contract.
        unsafe {
            if bytes <= UNCHOSEN_BYTES || from == to {
                copy(from, to, bytes, Method::Vector)
            } else {
                self.copy_long(from, to, bytes)
            }
        }
    }

    #[inline(never)]
    unsafe fn copy_long(&mut self, from: *const u8, to: *mut u8, bytes: usize) {
        let (method, chooser) = match self.forced {
            Some(method) => (method, None),
            None => choose(&mut self.classes, bytes),
        };
        self.counts[method as usize] += 1;
        let start = chooser.is_some().then(Instant::now);
        // SAFETY: the caller's contract.
        unsafe { copy(from, to, bytes, method) };
        if let (Some(chooser), Some(start)) = (chooser, start) {
            chooser.record(method as u8, start.elapsed().as_secs_f32() / bytes as f32);
        }
    }
}

/// The method for a copy, and its chooser if this copy is to be timed.
#[inline]
fn choose(classes: &mut Vec<Option<SizeClass>>, bytes: usize) -> (Method, Option<&mut Chooser>) {
    let (index, sampling) = ((bytes - 1).ilog2() as usize, Sampling::for_bytes(bytes));
    if classes.len() <= index {
        classes.resize_with(index + 1, || None);
    }
    let (smaller, rest) = classes.split_at_mut(index);
    let class = rest[0].get_or_insert_with(|| {
        let like = smaller.iter().flatten().next_back().map(|class| &class.chooser);
        let suits = |&method: &Method| {
            method.is_available()
                && (method != Method::Streaming || bytes > STREAMED_RESULT_MIN_BYTES)
        };
        let methods = Method::ALL.into_iter().filter(suits).map(|method| {
            let known = like.and_then(|like| like.ratio(method as u8));
            (method as u8, known.unwrap_or(1.0) * method.expected_cost(bytes))
        });
        SizeClass { chooser: Chooser::new(methods, sampling), copies: 0 }
    });
    class.copies = class.copies.wrapping_add(1);
    let is_timed = class.chooser.is_on_trial() || class.copies & (sampling.interval - 1) == 0;
    (Method::ALL[usize::from(class.chooser.way())], is_timed.then_some(&mut class.chooser))
}
