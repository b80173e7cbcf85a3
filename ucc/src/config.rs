//! Typed settings, for a [transport](crate::transport) of your own.
//!
//! ```
//! use ucc::config::{Bytes, Setting};
//!
//! static CHUNK: Setting<Bytes> = Setting::new("TL_MINE_CHUNK", "32K", "The size of one packet.");
//!
//! let mut config = ucc::Config::default();
//! config.set("UCC_TL_MINE_CHUNK", "4kb");
//! assert_eq!(config.get(&CHUNK)?, Bytes(4096));
//! # Ok::<(), ucc::Error>(())
//! ```

pub use ucc_core::config::{Bytes, Setting, Value};
