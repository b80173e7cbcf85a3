//! The caller's pointers and the handles that it holds.

use super::error::{Code, Result, ensure};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// A pointer to results. Only a C caller can make one, and `cuda.h` binds it to pass a valid one.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Result {
        ensure(!self.0.is_null(), Code::InvalidValue, "a result pointer is NULL")?;
        self.set_optional(value);
        Ok(())
    }

    pub fn set_optional(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: see the type.
            unsafe { self.0.write_unaligned(value) }
        }
    }

    /// For results whose type depends on another argument.
    pub fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    pub fn set_text(&self, text: &str, capacity: i32) -> Result {
        ensure(capacity > 0, Code::InvalidValue, "the buffer has no room")?;
        let mut bytes = text.bytes().take(capacity as usize - 1).chain([0]).enumerate();
        bytes.try_for_each(|(index, byte)| Out(self.0.wrapping_add(index)).set(byte))
    }
}

/// A pointer to arguments, valid for the same reason as [`Out`].
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub fn slice(&self, count: usize) -> Result<&[T]> {
        ensure(!self.0.is_null(), Code::InvalidValue, "an argument is NULL")?;
        // SAFETY: see the type; `count` is the length that the caller promises.
        Ok(unsafe { std::slice::from_raw_parts(self.0, count) })
    }

    pub fn get(&self) -> Result<&T> {
        Ok(&self.slice(1)?[0])
    }
}

impl In<c_char> {
    pub fn text(&self) -> Result<&str> {
        self.get()?;
        // SAFETY: see the type.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_str().unwrap_or_default())
    }
}

/// A number that this process never uses twice, so that a stale handle is always noticed.
pub fn unique_id() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Relaxed)
}

/// The live objects of one kind.
pub struct Table<T>(Mutex<BTreeMap<usize, Arc<T>>>);

impl<T> Table<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn add(&self, object: impl Into<Arc<T>>) -> usize {
        let handle = unique_id();
        self.put(handle, object.into());
        handle
    }

    pub fn put(&self, handle: usize, object: Arc<T>) {
        self.0.lock().unwrap().insert(handle, object);
    }

    pub fn get(&self, handle: usize) -> Result<Arc<T>> {
        let found = self.0.lock().unwrap().get(&handle).cloned();
        found.ok_or(Code::InvalidHandle.because("the handle is unknown or destroyed"))
    }

    pub fn remove(&self, handle: usize) -> Result<Arc<T>> {
        let found = self.0.lock().unwrap().remove(&handle);
        found.ok_or(Code::InvalidHandle.because("the handle is unknown or destroyed"))
    }

    pub fn retain(&self, keep: impl Fn(&T) -> bool) {
        self.0.lock().unwrap().retain(|_, object| keep(object));
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().unwrap().values().cloned().collect()
    }
}

/// The thread's number. Unlike `std::thread::current`, it also works while the thread exits.
pub fn this_thread() -> i32 {
    // SAFETY: it takes no arguments and cannot fail.
    unsafe { libc::gettid() }
}
