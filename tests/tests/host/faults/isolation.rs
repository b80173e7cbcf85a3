//! Processes that are not ranks: forked children, and other users.

use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::PathBuf;

use ucc::bootstrap::Job;
use ucc::*;
use ucc_tests::Ranks;

use super::system::sleep_ms;
use super::{COUNTS, sum};

#[test]
fn a_forked_child_is_refused_and_does_no_harm() {
    Ranks::new(2).run_bare(|me| {
        let context = Context::builder().progress_thread(true).build()?;
        let world = context.world();
        let shared = SharedBuffer::from_slice(&vec![1; COUNTS[2]])?;
        let (sent, received) = (SendTo::new(shared, 1 - me, 0), RecvFrom::new([0; 1], 1 - me, 1));
        let (sent, received) = (world.post(sent)?, world.post(received)?);
        // SAFETY: the child uses only the library and the allocator, and leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_refusal = |error: Error| error.to_string().contains("forked child");
            let is_refused = world.barrier().is_err_and(is_refusal)
                && received.wait().is_err_and(is_refusal)
                && world.duplicate().is_err_and(is_refusal);
            context.progress();
            world.abort("the child has no say");
            drop((sent, context));
            // SAFETY: takes no pointer.
            unsafe { libc::_exit(i32::from(!is_refused)) };
        }
        let mut status = -1;
        // SAFETY: `status` is writable.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));

        world.barrier()?;
        let mut data = vec![0; COUNTS[2]];
        world.run((RecvFrom::new(&mut data, 1 - me, 0), SendTo::new([5], 1 - me, 1)))?;
        assert!(data == vec![1; COUNTS[2]] && received.wait()?.buffer == [5]);
        sent.wait()?;
        sum(world, 2)
    });
}

/// A process's descriptors, with what each leads to.
fn open_files(pid: u32) -> impl Iterator<Item = (PathBuf, String)> {
    let paths = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|it| it.path());
    paths.filter_map(|path| Some((path.clone(), path.read_link().ok()?.display().to_string())))
}

/// The name of the socket at which this process awaits the ranks of a job.
fn meeting_place(pid: u32) -> Option<String> {
    let sockets = std::fs::read("/proc/net/unix").unwrap();
    String::from_utf8_lossy(&sockets).lines().find_map(|line| {
        let [_, _, _, flags, _, _, inode, name] = Vec::from_iter(line.split_whitespace())[..]
        else {
            return None;
        };
        let is_own = || open_files(pid).any(|(_, file)| file == format!("socket:[{inode}]"));
        (flags == "00010000" && name.starts_with("@ucc-rs/") && is_own()).then(|| name[1..].into())
    })
}

fn become_user(user: libc::uid_t) {
    // SAFETY: takes no pointer.
    assert_eq!(unsafe { libc::seteuid(user) }, 0, "this test needs root");
}

#[test]
#[ignore = "needs root"]
fn as_root_another_user_gets_neither_the_memory_nor_a_place_in_the_job() {
    const NOBODY: libc::uid_t = 65534;
    Ranks::new(2).run(|context| {
        let (me, mut pid) = (context.world().rank(), [std::process::id()]);
        context.world().run(Bcast::new(&mut pid, 0))?;
        let [pid] = pid;
        if me == 1 {
            let (memory, _) = open_files(pid).find(|(_, file)| file.contains("ucc-shm")).unwrap();
            let place = std::iter::repeat_with(|| (sleep_ms(5), meeting_place(pid)).1);
            let place = SocketAddr::from_abstract_name(place.flatten().next().unwrap()).unwrap();
            let greeting = || UnixStream::connect_addr(&place).unwrap().read(&mut [0; 64]).unwrap();
            assert!(std::fs::File::open(&memory).is_ok() && greeting() > 0);

            become_user(NOBODY);
            let refusal = std::fs::File::open(&memory).unwrap_err();
            assert_eq!((refusal.kind(), greeting()), (std::io::ErrorKind::PermissionDenied, 0));
            become_user(0);
        }
        let mut meeting = Job::local(me, 2, &format!("second job of {pid}"))?.connect()?;
        assert_eq!(meeting.allgather(&[me as u8])?, [0, 1]);
        Ok(())
    });
}
