//! The ways in which a message longer than a slot can travel.

use ucc_base::config::Value;
use ucc_base::copy::{Method, STREAMED_RESULT_MIN_BYTES};
use ucc_proto::transport::Role;

use crate::cells;

/// The name of each way, with the methods that fill and drain its cells. The single copy uses them
/// only where it cannot run.
const WAYS: [(&str, Method, Method); 8] = [
    ("single_copy", Method::Vector, Method::Vector),
    ("vector", Method::Vector, Method::Vector),
    ("avx512", Method::Avx512, Method::Avx512),
    ("rep_movsb", Method::RepMovsb, Method::RepMovsb),
    ("streaming", Method::Streaming, Method::Vector),
    ("vector+streaming", Method::Vector, Method::Streaming),
    ("rep_movsb+streaming", Method::RepMovsb, Method::Streaming),
    ("streaming+streaming", Method::Streaming, Method::Streaming),
];

/// The kernel's single copy, or cells with a method to fill them and one to drain them.
#[derive(Clone, Copy, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Way(pub(crate) u8);

impl Way {
    pub(crate) const COUNT: usize = WAYS.len();
    pub(crate) const SINGLE_COPY: Self = Self(0);
    pub(crate) const VECTOR: Self = Self(1);
    pub(crate) const REP_MOVSB: Self = Self(3);

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    /// A number from a peer may be no way at all.
    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        usize::from(self.0) % Self::COUNT
    }

    pub(crate) fn name(self) -> &'static str {
        WAYS[self.index()].0
    }

    #[inline(always)]
    pub(crate) fn fill(self) -> Method {
        WAYS[self.index()].1
    }

    #[inline(always)]
    pub(crate) fn drain(self) -> Method {
        WAYS[self.index()].2
    }

    /// The way that fills cells alike, and leaves the result in the cache.
    pub(crate) fn with_cached_drain(self) -> Self {
        Self::all().skip(1).find(|way| way.fill() == self.fill()).unwrap_or(self)
    }

    pub(crate) fn is_available(self) -> bool {
        self.fill().is_available() && self.drain().is_available()
    }

    fn suits(self, role: Role, bytes: usize) -> bool {
        let is_reduced = matches!(role, Role::InputExchange | Role::SharedInputExchange);
        match self.drain() {
            Method::Streaming => bytes > STREAMED_RESULT_MIN_BYTES && !is_reduced,
            _ => self != Self::SINGLE_COPY || bytes > cells::SMALL_BYTES,
        }
    }
}

impl std::fmt::Debug for Way {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl Value for Way {
    fn parse(text: &str) -> Result<Self, String> {
        let way = Self::all().find(|way| way.name().eq_ignore_ascii_case(text));
        let way = way.ok_or_else(|| format!("expected {}", Self::syntax()))?;
        way.is_available().then_some(way).ok_or_else(|| "this processor lacks it".into())
    }

    fn syntax() -> String {
        WAYS.map(|(name, ..)| name).join(", ")
    }
}

/// The ways that settings and processors allow, a bit for each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct WaySet(pub u8);

impl WaySet {
    pub fn of(allows: impl Fn(Way) -> bool) -> Self {
        Self(Way::all().filter(|&way| allows(way)).fold(0, |bits, way| bits | 1 << way.0))
    }

    #[inline(always)]
    pub fn contains(self, way: Way) -> bool {
        self.0 >> way.index() & 1 == 1
    }

    /// The one way, if there is no other to choose.
    #[inline(always)]
    pub fn only(self) -> Option<Way> {
        self.0.is_power_of_two().then(|| Way(self.0.trailing_zeros() as u8))
    }

    /// The ways worth trying for a message. There is at least one.
    pub fn candidates(self, role: Role, bytes: usize) -> impl Iterator<Item = Way> {
        let suitable = Self::of(|way| self.contains(way) && way.suits(role, bytes));
        let ways = if suitable.0 == 0 { Self::of(|way| way == Way::VECTOR) } else { suitable };
        Way::all().filter(move |&way| ways.contains(way))
    }
}
