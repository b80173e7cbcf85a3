//! The thread that answers for a rank, and for the others on its node. It reads only records, so it
//! needs nothing of the program or the engine.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use crate::card::Card;
use crate::datagram::{self, Answer};
use crate::record::{RecordFile, Request};
use crate::snapshot::{Snapshot, State};

pub(crate) struct Responder {
    socket: Arc<(UdpSocket, AtomicBool)>,
    thread: Option<JoinHandle<()>>,
    address: SocketAddr,
}

impl Responder {
    pub fn start(file: Arc<RecordFile>, card: Card, is_loopback: bool) -> io::Result<Self> {
        let socket = Arc::new((datagram::bind(is_loopback)?, AtomicBool::new(false)));
        let (address, shared) = (socket.0.local_addr()?, Arc::clone(&socket));
        let thread = std::thread::Builder::new().name("ucc-status".into()).spawn(move || {
            let ((socket, must_stop), mut bytes) = (&*shared, [0; datagram::MAX_BYTES]);
            while !must_stop.load(Relaxed) {
                let (length, asker) = match rustix::net::recvfrom(
                    socket,
                    &mut bytes[..],
                    rustix::net::RecvFlags::empty(),
                ) {
                    Ok((length, _, asker)) => {
                        (length, asker.and_then(|it| SocketAddr::try_from(it).ok()))
                    }
                    Err(rustix::io::Errno::INTR) => continue,
                    Err(_) => return,
                };
                let request = datagram::verify::<Request>(&bytes[..length], |_| Some(card));
                if let Some((request, asker)) = request.zip(asker) {
                    let snapshot = serve(&file, &card, &request);
                    let answer = Answer { id: request.id, from: card.token, snapshot };
                    let _ = socket.send_to(&datagram::sign(&answer, &card), asker);
                }
            }
        })?;
        Ok(Self { socket, thread: Some(thread), address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn socket(&self) -> &UdpSocket {
        &self.socket.0
    }
}

fn serve(file: &RecordFile, own: &Card, request: &Request) -> Snapshot {
    if request.subject == own.token {
        let exhausted_descriptors = ucc_base::descriptors::exhausted().unwrap_or(0) as u32;
        return Snapshot { exhausted_descriptors, ..file.record().serve(request) };
    }
    let is_subject = |card: &Card| card.token == request.subject && card.node == own.node;
    match file.cards().into_iter().find(is_subject) {
        Some(card) => RecordFile::serve_at((card.pid, card.fd), request),
        None => Snapshot::unread(State::Silent),
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.socket.1.store(true, Relaxed);
        // Linux says that the socket is not connected, and wakes its reader all the same.
        let _ = rustix::net::shutdown(self.socket(), rustix::net::Shutdown::Read);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

#[test]
fn only_a_request_with_the_key_is_answered() {
    use std::time::Duration;
    let (card, stranger) = (Card::new(1, 1), Card::new(1, 1));
    let responder = Responder::start(Arc::new(RecordFile::private()), card, true).unwrap();
    let (socket, mut bytes) = (datagram::bind(true).unwrap(), [0; datagram::MAX_BYTES]);
    let (refused, served) = (Request::read(1), Request::read(1));
    for message in
        [vec![], vec![7; 9], datagram::sign(&refused, &stranger), datagram::sign(&served, &card)]
    {
        socket.send_to(&message, responder.address()).unwrap();
    }
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let length = socket.recv(&mut bytes).unwrap();
    let answer = datagram::verify::<Answer>(&bytes[..length], |_| Some(card));
    assert_eq!(answer.map(|it| it.id), Some(served.id));
}
