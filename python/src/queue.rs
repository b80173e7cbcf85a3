//! The queue through which the library's threads tell Python's of a call's end.

use std::collections::VecDeque;
// parking_lot keeps a list of the waiting threads, which would be wrong in a forked child.
use std::sync::{Condvar, Mutex};

use pyo3::prelude::*;

static ANNOUNCED: Mutex<VecDeque<Py<PyAny>>> = Mutex::new(VecDeque::new());
static HAS_ANNOUNCEMENT: Condvar = Condvar::new();
const UNPOISONED: &str = "nothing panics under this lock";

/// Hands `news` to one caller of `next_announced`. It needs no GIL.
#[pyfunction]
pub fn announce(news: Py<PyAny>) {
    ANNOUNCED.lock().expect(UNPOISONED).push_back(news);
    HAS_ANNOUNCEMENT.notify_one();
}

/// Sleeps until something is announced, and returns it.
#[pyfunction]
pub fn next_announced(py: Python<'_>) -> Option<Py<PyAny>> {
    py.detach(|| {
        let announced = ANNOUNCED.lock().expect(UNPOISONED);
        HAS_ANNOUNCEMENT.wait_while(announced, |it| it.is_empty()).expect(UNPOISONED).pop_front()
    })
}
