//! What a rank does to its own process, and how it looks at it.

use std::time::Duration;

pub fn sleep_ms(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

/// Has the kernel signal this process after `delay`, and again at every `period` unless that is 0.
pub fn signal_after(signal: i32, delay: Duration, period: Duration) {
    let time = |time: Duration| libc::timespec {
        tv_sec: time.as_secs() as _,
        tv_nsec: time.subsec_nanos().into(),
    };
    let it_value = time(delay.max(Duration::from_nanos(1)));
    let times = libc::itimerspec { it_value, it_interval: time(period) };
    // SAFETY: zeros are a valid `sigevent`, and all pointers are to live values.
    unsafe {
        let (mut event, mut timer): (libc::sigevent, _) = (std::mem::zeroed(), std::mem::zeroed());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        assert_eq!(libc::timer_settime(timer, 0, &times, std::ptr::null_mut()), 0);
    }
}

/// Stops this process after `delay`, wherever it then is, for about `pause`.
pub fn stop_after(delay: Duration, pause: Duration) {
    signal_after(libc::SIGCONT, delay + pause, pause);
    signal_after(libc::SIGSTOP, delay, Duration::ZERO);
}

/// Lowers a limit of this process, for good.
pub fn limit(resource: libc::__rlimit_resource_t, most: usize) {
    let limit = libc::rlimit { rlim_cur: most as _, rlim_max: most as _ };
    // SAFETY: the pointer is to a live value.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

/// Leaves this process room for so many more descriptors.
pub fn leave_descriptors(spare: usize) {
    let is_free = |fd: &usize| std::fs::read_link(format!("/proc/self/fd/{fd}")).is_err();
    limit(libc::RLIMIT_NOFILE, (0..).filter(is_free).nth(spare).unwrap());
}

/// Makes a system call fail on this thread, as a container's profile would.
pub fn forbid(call: libc::c_long) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, call as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the program outlives the call, which copies it.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64), 0);
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program), 0);
    }
}

pub fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live value.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
