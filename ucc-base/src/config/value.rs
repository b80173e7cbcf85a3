//! The types that settings have, and how each is spelt.

use std::fmt::Debug;
use std::time::Duration;

use crate::copy::Method;

/// The type of a setting. Two values agree between ranks when their `Debug` forms are equal.
pub trait Value: Sized + Debug {
    /// Reads `text`, which has no spaces or quotes around it. The error says what is wrong with it.
    fn parse(text: &str) -> Result<Self, String>;

    /// The accepted forms, in a few words.
    fn syntax() -> String;
}

pub(super) fn expected<T: Value>() -> String {
    format!("expected {}", T::syntax())
}

/// Whether `text` is one of `words`, in any case.
pub(super) fn is_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Reads a number such as `4` or `1.5` with a unit after it. `units` gives what each is worth.
fn scaled(text: &str, units: impl Fn(&str) -> Option<u128>) -> Option<u128> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = units(&unit.to_lowercase())?;
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    // "1.024" may mean a thousand and 24, so a fraction of the smallest unit is refused.
    (unit > 1 || digits.is_multiple_of(divisor)).then_some(digits.checked_mul(unit)? / divisor)
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, String> {
        if is_any(text, &["y", "yes", "1", "on", "true"]) {
            Ok(true)
        } else if is_any(text, &["n", "no", "0", "off", "false"]) {
            Ok(false)
        } else {
            Err(expected::<Self>())
        }
    }

    fn syntax() -> String {
        "y or n".into()
    }
}

impl Value for usize {
    fn parse(text: &str) -> Result<Self, String> {
        if is_any(text, &["inf"]) {
            return Ok(Self::MAX);
        }
        text.parse().map_err(|_| expected::<Self>())
    }

    fn syntax() -> String {
        "a whole number or inf".into()
    }
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }

    fn syntax() -> String {
        "text".into()
    }
}

/// A size such as `4096`, `4K` or `4kb`. Units are powers of 1,024, and `inf` is `usize::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub usize);

impl Value for Bytes {
    fn parse(text: &str) -> Result<Self, String> {
        if is_any(text, &["inf"]) {
            return Ok(Self(usize::MAX));
        }
        let units = |unit: &str| match unit {
            "" | "b" => Some(1),
            "k" | "kb" | "kib" => Some(1 << 10),
            "m" | "mb" | "mib" => Some(1 << 20),
            "g" | "gb" | "gib" => Some(1 << 30),
            "t" | "tb" | "tib" => Some(1 << 40),
            _ => None,
        };
        let bytes = scaled(text, units).and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or_else(expected::<Self>)
    }

    fn syntax() -> String {
        "a size such as 512, 4K, 2MB or inf".into()
    }
}

/// `inf` is [`Duration::MAX`], so add it to an instant with `checked_add`.
impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        if is_any(text, &["inf"]) {
            return Ok(Self::MAX);
        }
        let units = |unit: &str| match unit {
            "ns" => Some(1),
            "us" | "µs" => Some(1_000),
            "ms" => Some(1_000_000),
            "" | "s" | "sec" => Some(1_000_000_000),
            "m" | "min" => Some(60_000_000_000),
            "h" => Some(3_600_000_000_000),
            _ => None,
        };
        let nanos = scaled(text, units).and_then(|nanos| nanos.try_into().ok());
        nanos.map(Self::from_nanos).ok_or_else(expected::<Self>)
    }

    fn syntax() -> String {
        "a time such as 60s, 100ms, 1.5 (seconds) or inf".into()
    }
}

/// `auto` is `None`. So is `try`, which UCC's yes-or-no settings use for the same purpose.
impl<T: Value> Value for Option<T> {
    fn parse(text: &str) -> Result<Self, String> {
        if is_any(text, &["auto", "try"]) {
            return Ok(None);
        }
        T::parse(text).map(Some).map_err(|error| format!("{error}, or auto"))
    }

    fn syntax() -> String {
        format!("{}, or auto", T::syntax())
    }
}

/// A choice among named things: `all`, those listed (`a,b`), or all but those listed (`^a,b`).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameList {
    pub(super) listed: Vec<String>,
    excludes: bool,
}

impl NameList {
    /// Whether `name` may be used.
    pub fn allows(&self, name: &str) -> bool {
        self.lists(name) != self.excludes
    }

    /// Whether `name` was asked for by name, rather than allowed by `all` or `^`.
    pub fn names(&self, name: &str) -> bool {
        self.lists(name) && !self.excludes
    }

    fn lists(&self, name: &str) -> bool {
        self.listed.iter().any(|listed| listed.eq_ignore_ascii_case(name))
    }
}

impl Value for NameList {
    fn parse(text: &str) -> Result<Self, String> {
        let excludes = text.starts_with('^');
        let names = text.split([',', ' ', '\t']).filter(|name| !name.is_empty());
        // `^a,^b` is a common way to write `^a,b`.
        let names = names.map(|name| if excludes { name.trim_start_matches('^') } else { name });
        let mut listed: Vec<_> = names.filter(|n| !n.is_empty()).map(str::to_lowercase).collect();
        let is_name = |name: &String| name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        if listed.is_empty() || !listed.iter().all(is_name) {
            return Err(expected::<Self>());
        }
        if listed.iter().any(|name| name == "all") {
            return Ok(Self { listed: Vec::new(), excludes: !excludes });
        }
        listed.sort();
        listed.dedup();
        Ok(Self { listed, excludes })
    }

    fn syntax() -> String {
        "all, a list such as a,b or exclusions such as ^a,b".into()
    }
}

/// A choice among the fast paths.
#[derive(Debug)]
pub struct FastPathList(pub NameList);

const FAST_PATHS: [&str; 6] =
    ["inline", "call_cache", "request_cache", "short_send", "short_recv", "eager_recv"];

impl Value for FastPathList {
    fn parse(text: &str) -> Result<Self, String> {
        let is_known = |list: &NameList| list.listed.iter().all(|name| is_any(name, &FAST_PATHS));
        NameList::parse(text).ok().filter(is_known).map(Self).ok_or_else(expected::<Self>)
    }

    fn syntax() -> String {
        format!("all, ^all, or a list such as a,b or ^a,b of {}", FAST_PATHS.join(", "))
    }
}

#[doc(hidden)] // Not API.
impl Value for Method {
    fn parse(text: &str) -> Result<Self, String> {
        let method = Self::ALL.into_iter().find(|method| is_any(text, &[method.name()]));
        let method = method.ok_or_else(expected::<Self>)?;
        method.is_available().then_some(method).ok_or_else(|| "this processor lacks it".into())
    }

    fn syntax() -> String {
        Self::ALL.map(Self::name).join(", ")
    }
}

/// UCC's level names. Those finer than `debug` are all `Trace`.
#[doc(hidden)] // Not API.
impl Value for log::LevelFilter {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "off" | "none" | "fatal" => Self::Off,
            "error" => Self::Error,
            "warn" | "warning" | "diag" => Self::Warn,
            "info" => Self::Info,
            "debug" => Self::Debug,
            "trace" | "req" | "data" | "async" | "func" | "poll" | "trace_req" | "trace_data"
            | "trace_async" | "trace_func" | "trace_poll" => Self::Trace,
            _ => return Err(expected::<Self>()),
        })
    }

    fn syntax() -> String {
        "fatal, error, warn, diag, info, debug or trace".into()
    }
}

/// A yes-or-no value that may also be given as one of UCC's log levels: on from `info` down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Switch(pub bool);

impl Value for Switch {
    fn parse(text: &str) -> Result<Self, String> {
        let level = |_| log::LevelFilter::parse(text).map(|level| level >= log::Level::Info);
        bool::parse(text).or_else(level).map(Self).map_err(|_| expected::<Self>())
    }

    fn syntax() -> String {
        "y, n or a log level (on for info, debug and trace)".into()
    }
}

/// Reads `low-high`, or one value that is both ends.
pub(super) fn bounds<T: Value + PartialOrd + Copy>(text: &str) -> Result<(T, T), String> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    let end = |end: &str| T::parse(end.trim()).map_err(|error| format!("in `{text}`, {error}"));
    let (low, high) = (end(low)?, end(high)?);
    if low > high { Err(format!("the range `{text}` runs backwards")) } else { Ok((low, high)) }
}
