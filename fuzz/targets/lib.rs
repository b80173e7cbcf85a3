//! What the targets share. An input may be refused, but never panic, hang or exhaust memory.

use std::io::Write;

use tempfile::NamedTempFile;
use ucc::internals::select::{Query, Selector};
use ucc::internals::{Shape, Topology};
use ucc::{Collective, Config, internals};

/// Takes settings as far as a context does: to the plan of a call.
pub fn apply(config: &Config) {
    let settings = internals::settings();
    if config.validate(&settings).is_err() {
        return;
    }
    config.agreement(&settings);
    let Ok(selector) = Selector::new(config, &internals::layers()) else { return };
    let topology = &Topology::new([0, 0, 1, 1, 2]);
    for collective in Collective::ALL {
        let count = if collective.moves_data() && !collective.is_vector() { 5000 } else { 0 };
        let shape = &Shape::new(collective, count, 1);
        let transports = &["shm", "ucp"];
        let query = Query { shape, bytes: count, on_device: false, topology, transports };
        if let Ok(choice) = selector.select(&query) {
            choice.algorithm.plan(shape, topology, 1, &choice.params);
        }
    }
}

/// A file that holds `bytes`, until it is dropped.
pub fn file_of(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().expect("the temporary folder is writable");
    file.write_all(bytes).expect("the temporary folder has room");
    file
}
