//! The peers whose memory the driver has refused to map.

use rustc_hash::FxHashMap;
use ucc_base::lock::{LEAF, Mutex};
use ucc_base::{Error, ErrorKind, logging};

/// A peer's process, and its device there.
pub type Exporter = (u64, u64);

#[derive(Default)]
struct Record {
    has_mapped: bool,
    has_warned: bool,
    is_refused: bool,
}

#[derive(Default)]
pub struct Refusals(Mutex<FxHashMap<Exporter, Record>, LEAF>);

impl Refusals {
    /// Whether another attempt would be in vain.
    pub fn is_refused(&self, exporter: Exporter) -> bool {
        self.0.lock().get(&exporter).is_some_and(|record| record.is_refused)
    }

    pub fn note_mapping(&self, exporter: Exporter) {
        self.0.lock().entry(exporter).or_default().has_mapped = true;
    }

    /// A refusal lasts unless it is for lack of memory, or other memory of that peer did map.
    pub fn note_refusal(&self, exporter: Exporter, rank: usize, error: &Error) {
        let mut records = self.0.lock();
        let record = records.entry(exporter).or_default();
        record.is_refused = !record.has_mapped && error.kind() != ErrorKind::NoResource;
        if !std::mem::replace(&mut record.has_warned, true) {
            logging::defer!(
                Warn,
                "cannot map the GPU memory of rank {rank}, so its data goes through the host, \
                 which is far slower: {error}"
            );
        }
    }
}
