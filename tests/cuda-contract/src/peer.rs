//! A second process on the same GPU, which takes orders as lines of numbers.

use crate::cu;
use crate::driver::IpcHandle;
use crate::gpu::{Gpu, export, wait, write};
use crate::process::{Segment, again};
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::{Duration, Instant};

/// The turns of a [`rally`].
pub const TURNS: usize = 200;

/// The parent's end. The peer inherits the descriptors that lack `CLOEXEC` when it starts.
pub struct Peer {
    child: Child,
    replies: Lines<BufReader<ChildStdout>>,
}

fn numbers<'a>(words: impl Iterator<Item = &'a str>) -> Vec<usize> {
    words.map(|word| word.parse().expect("a number")).collect()
}

fn line(numbers: &[usize]) -> String {
    numbers.iter().map(|number| format!(" {number}")).collect()
}

impl Peer {
    /// Starts one.
    pub fn start(gpu: &Gpu) -> Self {
        let mut command = again();
        command.args(["peer", "--device", &gpu.device.to_string()]);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("a peer");
        let replies = BufReader::new(child.stdout.take().expect("a pipe")).lines();
        Self { child, replies }
    }

    /// Gives an order of [`serve`], without waiting.
    pub fn tell(&mut self, order: &str, arguments: &[usize]) {
        let orders = self.child.stdin.as_mut().expect("a pipe");
        writeln!(orders, "{order}{}", line(arguments)).expect("the peer has ended");
    }

    /// Waits for the reply to the oldest order.
    pub fn reply(&mut self) -> Vec<usize> {
        numbers(
            self.replies
                .next()
                .and_then(Result::ok)
                .expect("the peer has ended")
                .split_whitespace(),
        )
    }

    /// Gives an order and waits for its reply.
    pub fn ask(&mut self, order: &str, arguments: &[usize]) -> Vec<usize> {
        self.tell(order, arguments);
        self.reply()
    }

    /// Has it allocate memory full of `byte`, and returns its address there and the handle.
    pub fn allocate(&mut self, byte: u8, len: usize) -> (usize, IpcHandle) {
        let reply = self.ask("allocate", &[byte.into(), len]);
        (reply[0], IpcHandle(reply[1..].try_into().expect("a handle")))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// How long `action` takes.
pub fn timed(action: impl FnOnce()) -> Duration {
    let started = Instant::now();
    action();
    started.elapsed()
}

/// Takes turns with another process at raising the segment's first word, and returns the time.
pub fn rally(gpu: &Gpu, segment: &Segment, side: usize, by_kernel: bool) -> Duration {
    let (ball, deadline) = (segment.register(), gpu.deadline(Duration::from_secs(3)));
    let turns = (side..TURNS).step_by(2).flat_map(|turn| [wait(ball, turn), write(ball, turn + 1)]);
    let operations: Vec<_> = turns.collect();
    segment.barrier(2);
    timed(|| {
        if by_kernel {
            gpu.launch(c"probe_hand_off", [1, 1], &[ball, side, TURNS, deadline]);
        } else {
            gpu.signal(&operations);
        }
        gpu.synchronize();
    })
}

/// The peer's end.
pub fn serve(device: usize) {
    let gpu = Gpu::open(device);
    let mut opened = 0;
    for order in std::io::stdin().lines().map_while(Result::ok) {
        let mut words = order.split(' ');
        let reply = match (words.next().unwrap_or_default(), &numbers(words)[..]) {
            ("allocate", &[byte, len]) => {
                let address = gpu.filled(byte as u8, len);
                [&[address][..], &export(address).0].concat()
            }
            ("free", &[address]) => {
                cu!(cuMemFree_v2(address));
                vec![]
            }
            ("read", &[address]) => vec![gpu.read::<u8>(address, 1)[0].into()],
            ("export", &[address]) => {
                let mut handle = IpcHandle([0; 8]);
                let code = crate::code!(cuIpcGetMemHandle(&mut handle, address));
                [&[code as usize][..], &handle.0].concat()
            }
            ("open", handle) => {
                opened = crate::gpu::import(IpcHandle(handle.try_into().expect("a handle")));
                vec![opened]
            }
            ("close", []) => {
                cu!(cuIpcCloseMemHandle(opened));
                vec![]
            }
            ("rally", &[fd, by_kernel]) => {
                rally(&gpu, &Segment::open(fd as i32), 1, by_kernel != 0);
                vec![]
            }
            _ => panic!("no such order: {order}"),
        };
        println!("{}", line(&reply));
    }
}
