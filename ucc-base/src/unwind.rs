//! Keeps a panic in the user's code from unwinding through the engine.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, ErrorKind, Result};

/// Runs `code`. If it panics, the error says "`what` panicked" and gives the panic's message.
#[inline]
pub fn catch<T>(kind: ErrorKind, what: impl Display, code: impl FnOnce() -> T) -> Result<T> {
    crate::lock::unchecked(|| catch_unwind(AssertUnwindSafe(code))).map_err(|payload| {
        let message = match payload.downcast::<String>().map_err(|it| it.downcast::<&str>()) {
            Ok(message) => *message,
            Err(Ok(message)) => (*message).to_owned(),
            Err(Err(other)) => {
                // Its destructor is the user's code too.
                std::mem::forget(other);
                "no message".to_owned()
            }
        };
        Error::new(kind, format!("{what} panicked: {message}"))
    })
}

/// Runs code whose failure is no call's: a logger, a waker, a callback or a destructor. The panic
/// hook has reported a panic already, so it ends here.
pub fn contain(user_code: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(user_code)) {
        // The payload's destructor is the user's code too.
        catch_unwind(AssertUnwindSafe(|| drop(payload))).unwrap_or_else(std::mem::forget);
    }
}
