//! Who a rank is, and how its record is reached.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};
use ucc_base::{Culprit, host};

use crate::system;

/// A context's random name. 0 stands for none.
pub type Token = u64;

/// What a rank tells all that it meets. Only they, and its own user, learn its key.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Card {
    /// Its context.
    pub token: Token,
    pub(crate) key: [u64; 2],
    pub(crate) node: u64,
    pub(crate) network: u64,
    /// Its world rank.
    pub rank: u32,
    /// Its process, as its own namespace numbers it.
    pub pid: u32,
    /// The descriptor of its record.
    pub(crate) fd: u32,
    /// That of its responder, or 0.
    pub(crate) port: u32,
    host: [u8; 64],
    addresses: [[u8; 16]; 4],
}

impl Card {
    pub(crate) fn new(token: Token, node: u64) -> Self {
        let mut card = Self {
            token,
            key: [host::unique_token(), host::unique_token()],
            node,
            network: system::network_id(),
            pid: std::process::id(),
            fd: u32::MAX,
            ..Self::zeroed()
        };
        let name = std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
        card.host.iter_mut().zip(name.trim_ascii_end()).for_each(|(to, from)| *to = *from);
        card
    }

    /// Lists this host's addresses, those of IPv4 first.
    pub(crate) fn add_addresses(&mut self) {
        let mut all = if_addrs::get_if_addrs().unwrap_or_default();
        all.retain(|device| !device.is_loopback() && !device.is_link_local());
        all.sort_by_key(|device| device.ip().is_ipv6());
        for (slot, device) in self.addresses.iter_mut().zip(all) {
            *slot = match device.ip() {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            };
        }
    }

    /// Where `asker` may find its responder. An address that both have, such as that of a
    /// container bridge, leads back to the asker.
    pub(crate) fn sockets_from(&self, asker: &Self) -> Vec<SocketAddr> {
        let at = |address: IpAddr| SocketAddr::new(address, self.port as u16);
        let others =
            self.addresses.iter().filter(|it| **it != [0; 16] && !asker.addresses.contains(it));
        match self.port {
            0 => Vec::new(),
            _ if self.network == asker.network => vec![at(Ipv4Addr::LOCALHOST.into())],
            _ => others.map(|&address| at(Ipv6Addr::from(address).to_canonical())).collect(),
        }
    }

    /// The name of its machine.
    pub fn host(&self) -> String {
        String::from_utf8_lossy(self.host.split(|&byte| byte == 0).next().unwrap_or(&[])).into()
    }

    /// The rank as an error names it.
    pub fn culprit(&self) -> Culprit {
        Culprit::new(self.token, self.rank as usize, self.pid, self.host())
    }
}

impl fmt::Display for Card {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.culprit().fmt(formatter)
    }
}
