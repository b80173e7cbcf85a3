//! What a call keeps only while a run of it is on a stream. A request that rests keeps none of it,
//! so it does not hold on to memory that a peer has freed.

use std::any::Any;
use std::sync::{Arc, Weak};

use ucc_base::lock::{LEAF, Mutex};

use crate::flags::{Hold, Reader};
use crate::hal::KeepAlive;
use crate::negotiate::Import;

pub struct Pins {
    /// With the rank of each.
    mappings: Vec<(usize, Weak<dyn Any + Send + Sync>)>,
    /// Dropping any of it calls no driver, since the device caches the mappings.
    held: Mutex<Held, LEAF>,
}

#[derive(Default)]
struct Held {
    mappings: Vec<KeepAlive>,
    /// They keep the senders in this process from ending a failed call.
    readers: Vec<Reader>,
    /// The flags of calls on other streams, each with the run that waits for it.
    earlier: Vec<(u32, Hold)>,
}

impl Pins {
    /// Takes the imports' mappings, and holds them for the first run.
    pub fn new(imports: &mut [Import]) -> Self {
        let taken = imports.iter_mut().filter_map(|it| Some((it.rank, it.take_mapping()?)));
        let (mappings, held) = taken.map(|(rank, it)| ((rank, Arc::downgrade(&it)), it)).unzip();
        Self { mappings, held: Mutex::new(Held { mappings: held, ..Held::default() }) }
    }

    /// If one has been closed, returns its rank.
    pub fn pin_mappings(&self) -> Result<(), usize> {
        let held = &mut self.held.lock().mappings;
        if held.is_empty() {
            let all = self.mappings.iter().map(|(rank, mapping)| mapping.upgrade().ok_or(*rank));
            *held = all.collect::<Result<_, _>>()?;
        }
        Ok(())
    }

    pub fn set_readers(&self, readers: Vec<Reader>) {
        self.held.lock().readers = readers;
    }

    /// `ended` is the last run that has ended.
    pub fn add_earlier(&self, flags: Hold, run: u32, ended: u32) {
        let earlier = &mut self.held.lock().earlier;
        earlier.retain(|(waiter, _)| waiter.wrapping_sub(ended) as i32 > 0);
        earlier.push((run, flags));
    }

    pub fn clear(&self) {
        *self.held.lock() = Held::default();
    }
}
