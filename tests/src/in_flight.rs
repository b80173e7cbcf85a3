//! Checks of calls in flight together, for any transport.

use std::time::Duration;

use ucc::{Allreduce, Bcast, Op, RecvFrom, Result, SendTo, Team};

use crate::usage::resident_kib;
use crate::{Case, Prepared, mix};

/// The setting under which a short message waits for its receive, after [`spend_credit`].
pub const NO_UNEXPECTED: (&str, &str) = ("UCC_UNEXPECTED_MAX", "0");

/// Makes every collective with one tag, and starts all of them twice, in another order each time.
pub fn check_one_tag(counts: &[usize], team: &Team) -> Result<()> {
    let cases =
        Vec::from_iter(Case::all(counts).flat_map(|it| [it, Case { seed: !it.seed, ..it }]));
    let mut prepared = Vec::from_iter(cases.iter().map(|case| case.prepare(team)));
    let mut requests = Vec::new();
    for (number, buffers) in (0..).zip(&mut prepared) {
        let mut call = buffers.host_call();
        call.tag = Some(7);
        // SAFETY: the buffers stay in place, and are left alone while the requests run.
        requests.push((number, unsafe { team.raw().init(&call)? }));
    }
    for start in 0..2 {
        requests.sort_by_key(|(number, _)| mix(&[start, *number]));
        requests.iter_mut().try_for_each(|(_, request)| request.post())?;
        requests.iter().try_for_each(|(_, request)| request.wait())?;
        prepared.iter().for_each(Prepared::verify);
        for (buffers, case) in prepared.iter_mut().zip(&cases) {
            let fresh = case.prepare(team);
            buffers.src.bytes.copy_from_slice(&fresh.src.bytes);
            buffers.dst.bytes.copy_from_slice(&fresh.dst.bytes);
        }
    }
    Ok(())
}

/// Has `calls` sums in flight at once, with the last rank late.
pub fn check_many_sums(calls: usize, delay: Duration, team: &Team) -> Result<()> {
    if team.rank() == team.size() - 1 {
        std::thread::sleep(delay);
    }
    let post = |call: usize| team.post(Allreduce::in_place([call], Op::Sum));
    for (call, request) in (0..calls).map(post).collect::<Result<Vec<_>>>()?.into_iter().enumerate()
    {
        assert_eq!(request.wait()?.dst, [call * team.size()]);
    }
    Ok(())
}

/// Sends each rank more eager bytes than a sender starts with credit for.
pub fn spend_credit(team: &Team) -> Result<()> {
    let (block, size) = (vec![0u8; 4096], team.size());
    for step in 0..size {
        let (to, from) = ((team.rank() + step) % size, (team.rank() + size - step) % size);
        let sends = Vec::from_iter((0..1100).map(|_| SendTo::new(&block[..], to, 0)));
        let recvs = Vec::from_iter((0..1100).map(|_| RecvFrom::new(block.clone(), from, 0)));
        team.run((sends, recvs))?;
    }
    Ok(())
}

/// Rank 1 broadcasts `calls` times while rank 0 reads all that comes, but takes none of it for a
/// while. Rank 0 may grow by `most_kib`.
pub fn check_flood(calls: usize, bytes: usize, most_kib: usize, team: &Team) -> Result<()> {
    let (is_root, before) = (team.rank() == 1, resident_kib());
    let mut stop = if is_root { None } else { Some(team.post(RecvFrom::new([0u8], 1, 9))?) };
    if let Some(stop) = &mut stop {
        let start = std::time::Instant::now();
        while start.elapsed() < Duration::from_millis(500) {
            assert!(!stop.test(), "nothing has held the root back");
        }
    }
    let mut data = vec![0; bytes];
    for call in 0..calls {
        data.fill(if is_root { call as u8 } else { !(call as u8) });
        team.run(Bcast::new(&mut data, 1))?;
        assert!(data == vec![call as u8; bytes]);
        if call % 1024 == 0 {
            let grown = resident_kib().saturating_sub(before);
            assert!(grown <= most_kib, "grown by {grown} KiB with messages of {bytes} bytes");
        }
    }
    match stop {
        Some(stop) => stop.wait().map(drop),
        None => team.run(SendTo::new([0u8], 0, 9)),
    }
}

/// Rank 0 posts `count` sends, which rank 1 receives one by one, starting with the last.
pub fn check_reverse_order(count: usize, words: usize, team: &Team) -> Result<()> {
    if team.rank() == 0 {
        let post = |tag: usize| team.post(SendTo::new(vec![tag; words], 1, tag as u32));
        let sends = (0..count).map(post).collect::<Result<Vec<_>>>()?;
        return sends.into_iter().try_for_each(|send| send.wait().map(drop));
    }
    let mut data = vec![usize::MAX; words];
    for tag in (0..count).rev() {
        team.run(RecvFrom::new(&mut data, 0, tag as u32))?;
        assert!(data.iter().all(|&word| word == tag));
    }
    Ok(())
}
