//! The open links, the route to each peer, and what each link has carried.

use ucc_base::copy::Copier;

use super::Endpoint;
use super::loopback::Loopback;
use crate::transport::{Counters, Link, PeerId, Reach, TransportEntry};

/// The code that has sent or received a message.
#[derive(Clone, Copy)]
pub(super) enum Path {
    General,
    Short,
    EagerRecv,
}

/// Counts each message once, when the link is done with its bytes.
#[derive(Default)]
pub(super) struct Traffic([Counters; 3]);

impl Traffic {
    #[inline(always)]
    pub fn count_sent(&mut self, path: Path, bytes: usize) {
        self.0[path as usize].messages_sent += 1;
        self.0[path as usize].bytes_sent += bytes as u64;
    }

    #[inline(always)]
    pub fn count_received(&mut self, path: Path, bytes: usize) {
        self.0[path as usize].messages_received += 1;
        self.0[path as usize].bytes_received += bytes as u64;
    }
}

fn sum(parts: impl IntoIterator<Item = Counters>) -> Counters {
    parts.into_iter().fold(Counters::default(), |sum, part| Counters {
        messages_sent: sum.messages_sent + part.messages_sent,
        bytes_sent: sum.bytes_sent + part.bytes_sent,
        messages_received: sum.messages_received + part.messages_received,
        bytes_received: sum.bytes_received + part.bytes_received,
    })
}

pub(super) struct OpenLink {
    name: &'static str,
    is_built_in: bool,
    pub transport: Box<dyn Link>,
    pub traffic: Traffic,
    /// Whether packets come within a microsecond, and without the transport's progress.
    pub is_near: bool,
}

impl OpenLink {
    pub fn loopback() -> Self {
        let (transport, traffic) = (Box::<Loopback>::default(), Traffic::default());
        Self { name: "self", is_built_in: true, transport, traffic, is_near: false }
    }
}

impl Endpoint {
    /// Adds the link that `entry` has opened, and returns its index.
    pub fn add_link(&mut self, entry: &TransportEntry, transport: Box<dyn Link>) -> usize {
        let (name, is_built_in) = (entry.name(), entry.is_built_in());
        let (traffic, is_near) = (Traffic::default(), entry.reach() == Reach::Node);
        self.links.push(OpenLink { name, is_built_in, transport, traffic, is_near });
        self.links.len() - 1
    }

    /// The index of the link with this name.
    pub fn find_link(&self, name: &str) -> Option<usize> {
        self.links.iter().position(|link| link.name == name)
    }

    /// A link, for connecting it.
    pub fn link(&mut self, index: usize) -> &mut dyn Link {
        &mut *self.links[index].transport
    }

    /// The index of the link that reaches `peer`.
    pub fn route(&self, peer: PeerId) -> Option<usize> {
        self.peers[peer.0].link
    }

    /// Sends to `peer` over a link that is connected to it.
    pub fn set_route(&mut self, peer: PeerId, link: usize) {
        self.peers[peer.0].link = Some(link);
    }

    /// Whether an address in a packet from `peer` may be believed. A user's transport is safe code
    /// that can deliver any bytes.
    pub fn is_trusted(&self, peer: PeerId) -> bool {
        self.route(peer).is_some_and(|link| self.links[link].is_built_in)
    }

    /// Whether the link to `peer` reaches only this node.
    pub fn is_near(&self, peer: PeerId) -> bool {
        self.route(peer).is_some_and(|link| self.links[link].is_near)
    }

    /// What each link has carried.
    pub fn counters(&self) -> impl Iterator<Item = (&'static str, Counters)> {
        self.links.iter().map(|link| (link.name, sum(link.traffic.0)))
    }

    /// How many messages have taken each fast path, and each way of each link.
    pub fn path_counters(&self) -> Vec<(String, u64)> {
        let [short, eager] = [Path::Short, Path::EagerRecv]
            .map(|path| sum(self.links.iter().map(|link| link.traffic.0[path as usize])));
        let mut counters = vec![
            ("fast.short_send".into(), short.messages_sent),
            ("fast.short_recv".into(), short.messages_received),
            ("fast.eager_recv".into(), eager.messages_received),
        ];
        for link in &self.links {
            let ways = link.transport.way_counts().into_iter();
            counters.extend(ways.map(|(way, count)| (format!("{}.{way}", link.name), count)));
        }
        counters
    }

    /// What has copied the messages that were read through a mapping.
    pub fn copier(&self) -> &Copier {
        &self.shared.copier
    }
}
