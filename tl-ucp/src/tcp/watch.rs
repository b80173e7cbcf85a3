//! Ends the connections to a machine from which no segment at all has come for the peer timeout.
//!
//! A live machine always sends some: it acknowledges data, and the keepalives of an idle connection.
//! TCP by itself would retransmit to a dead one for about 15 minutes.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use ucc_base::logging;

use super::keepalive::Keepalive;
use super::owned;
use super::socket::{Socket, TcpInfo};

const PERIOD: Duration = Duration::from_millis(500);

pub(crate) struct Watch {
    keepalive: Keepalive,
    last_look: Instant,
    machines: FxHashMap<IpAddr, Machine>,
}

#[derive(Default)]
struct Machine {
    sockets: Vec<Socket>,
    segments: u32,
    owes_answer: bool,
    /// Looks are counted, not seconds, so that a pause of this machine makes no other seem silent.
    silent_looks: u32,
}

/// Whether the other end of a connection must have been heard from lately, if it lives.
fn owes_answer(info: &TcpInfo) -> bool {
    // The full window of a stopped rank is probed ever more seldom.
    let is_window_full = info.notsent_bytes > 0 && info.unacked == 0 && info.probes < 2;
    // Some sandboxes count no segments.
    let is_counted = info.state == TcpInfo::ESTABLISHED && info.segs_in > 0;
    info.state == TcpInfo::SYN_SENT || is_counted && !is_window_full
}

impl Watch {
    pub fn new(keepalive: Keepalive) -> Self {
        Self { keepalive, last_look: Instant::now(), machines: FxHashMap::default() }
    }

    pub fn look_if_due(&mut self) {
        if self.last_look.elapsed() < PERIOD {
            return;
        }
        self.last_look = Instant::now();
        let before = std::mem::take(&mut self.machines);
        for socket in owned::sockets(self.keepalive) {
            socket.close_on_exec();
            if let Some((address, info)) = socket.peer_address().zip(socket.info()) {
                let machine = self.machines.entry(address.ip()).or_default();
                machine.sockets.push(socket);
                machine.segments = machine.segments.wrapping_add(info.segs_in);
                machine.owes_answer |= owes_answer(&info);
            }
        }
        let timeout = self.keepalive.timeout();
        for (&host, machine) in &mut self.machines {
            let same = before.get(&host).filter(|before| before.segments == machine.segments);
            let silent = same.filter(|_| machine.owes_answer);
            machine.silent_looks = silent.map_or(0, |before| before.silent_looks + 1);
            if PERIOD * machine.silent_looks == timeout {
                logging::emit!(Warn, "{host} has been silent for {timeout:?}: its ranks are lost");
            }
            let is_meant = |socket: Socket| {
                owned::is_owned(socket, self.keepalive)
                    && socket.peer_address().is_some_and(|address| address.ip() == host)
            };
            if PERIOD * machine.silent_looks >= timeout {
                machine.sockets.iter().for_each(|socket| socket.shut_down_if(is_meant));
            }
        }
    }
}

/// How far the bytes that were written to the sockets have got.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Outflow {
    /// Whether any are still this machine's to deliver.
    pub is_queued: bool,
    /// Of the sockets that have such bytes. The others may be another context's, and busy for ever.
    bytes_acked: u64,
}

impl Outflow {
    pub fn of(keepalive: Keepalive) -> Self {
        let infos = owned::sockets(keepalive).filter_map(Socket::info);
        infos.filter(|info| info.unacked > 0 || info.notsent_bytes > 0).fold(
            Self::default(),
            |sum, info| Self { is_queued: true, bytes_acked: sum.bytes_acked + info.bytes_acked },
        )
    }
}
