//! What the product and the stand-in assume about a driver, as questions with expected answers.

mod memory;
mod sharing;
mod streams;

use std::fmt::Debug;

/// A group of questions, asked in a process of its own, about the device with this ordinal.
pub type Case = (&'static str, fn(usize, &mut Answers));

/// Every case.
pub const CASES: &[Case] = &[
    ("contexts", streams::contexts),
    ("streams", streams::streams),
    ("stream-memory-operations", streams::memory_operations),
    ("capture", streams::capture),
    ("modules", streams::modules),
    ("illegal-address", streams::illegal_address),
    ("misaligned-address", streams::misaligned_address),
    ("batches", memory::batches),
    ("pointers", memory::pointers),
    ("registration", memory::registration),
    ("ipc", sharing::ipc),
    ("peer-access", sharing::peer_access),
];

/// Prints each answer, and remembers whether one broke a contract.
#[derive(Default)]
pub struct Answers {
    /// Whether an answer to [`Self::must`] was wrong.
    pub failed: bool,
}

impl Answers {
    /// For behaviour that CUDA documents, or that the product relies on.
    pub fn must<T: Debug + PartialEq>(&mut self, question: &str, answer: T, expected: T) {
        self.failed |= answer != expected;
        print("FAILED", question, answer, expected);
    }

    /// For behaviour that the stand-in has had to choose. A real driver may differ.
    pub fn guess<T: Debug + PartialEq>(&mut self, question: &str, answer: T, stand_in: T) {
        print("differs", question, answer, stand_in);
    }

    /// For a measurement, or a fact that has no right value.
    pub fn note(&mut self, question: &str, answer: impl std::fmt::Display) {
        println!("  {:8}{question}: {answer}", "");
    }
}

fn print<T: Debug + PartialEq>(if_wrong: &str, question: &str, answer: T, expected: T) {
    if answer == expected {
        println!("  {:8}{question}: {answer:?}", "ok");
    } else {
        println!("  {if_wrong:8}{question}: {answer:?}, expected {expected:?}");
    }
}
