//! What anyone may send to rank 0's port.

#![no_main]
#![allow(dead_code, reason = "the module has more than the parser")]

#[path = "../../ucc/src/bootstrap/message.rs"]
mod message;

use message::{HANDSHAKE_LIMIT, Message};
use ucc::{Error, ErrorKind};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(Some((message, length))) = Message::decode(bytes, HANDSHAKE_LIMIT) {
        assert_eq!(message.encode(), bytes[..length]);
    }
});
