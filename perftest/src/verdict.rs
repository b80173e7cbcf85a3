//! How ranks end together: one of them reports the cause, and all exit with its status.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;

use ucc::Oob;
use ucc::bootstrap::Job;

use crate::error::{Error, Result};
use crate::rank::Meeting;

/// How long a failed rank waits for the others before it reports on its own.
const PATIENCE: Duration = Duration::from_secs(5);

/// Prints an error as one line.
pub fn report(error: &Error) {
    if !matches!(error, Error::ClosedPipe) {
        crate::output::note(error);
    }
}

/// Ends a process that failed before it joined a job, and gives its exit status. Under a launcher,
/// this answers the first [`settle`] of the ranks that did start.
pub fn refuse_to_start(error: Error) -> u8 {
    let job = Job::from_env().ok().filter(|job| job.size() > 1);
    match job.map(|job| job.with_timeout(PATIENCE).connect()) {
        Some(Ok(meeting)) => settle(Box::new(meeting), Err(error)).err().unwrap_or(1),
        _ => {
            report(&error);
            error.exit_code()
        }
    }
}

/// Compares all ranks' outcomes. If any failed, the error is reported and this gives the status to
/// exit with. Otherwise it gives the meeting back.
pub fn settle(mut meeting: Meeting, outcome: Result) -> Result<Meeting, u8> {
    let is_apart = TERMINALS_ARE_APART.load(Relaxed);
    let Err(error) = outcome else {
        return match choose_speaker(&mut *meeting, [0, 0]) {
            Ok(None) => Ok(meeting),
            Ok(Some((speaker, exit_code))) => {
                if is_apart {
                    report(&Error::Failed(format!("node {} has failed", speaker + 1)));
                }
                Err(part(meeting, exit_code))
            }
            Err(error) => {
                report(&error.into());
                Err(1)
            }
        };
    };
    // A peer may be stuck where no abort reaches it, and the meeting cannot be interrupted.
    let (sender, receiver) = mpsc::channel();
    let claim = [if error.is_echo() { 1 } else { 2 }, error.exit_code()];
    let _ = std::thread::Builder::new().spawn(move || {
        let speaker = choose_speaker(&mut *meeting, claim);
        let _ = sender.send((meeting, speaker));
    });
    let Ok((meeting, Ok(Some((speaker, exit_code))))) = receiver.recv_timeout(PATIENCE) else {
        report(&error);
        return Err(error.exit_code());
    };
    if is_apart || speaker == meeting.rank() {
        report(&error);
    }
    Err(part(meeting, exit_code))
}

static TERMINALS_ARE_APART: AtomicBool = AtomicBool::new(false);

/// Makes every rank report a failure, for ranks that were started by hand in terminals of their own.
pub fn report_on_every_rank() {
    TERMINALS_ARE_APART.store(true, Relaxed);
}

/// The first rank with the weightiest error, and its exit status. A claim is a weight and a status.
fn choose_speaker(meeting: &mut dyn Oob, claim: [u8; 2]) -> ucc::Result<Option<(usize, u8)>> {
    let claims = exchange(meeting, &claim)?;
    let failed = claims.as_chunks().0.iter().enumerate().filter(|(_, [weight, _])| *weight > 0);
    let speaker = failed.min_by_key(|(_, [weight, _])| std::cmp::Reverse(*weight));
    Ok(speaker.map(|(rank, [_, exit_code])| (rank, *exit_code)))
}

/// Waits for the speaker, since a launcher ends all ranks as soon as one has exited.
fn part(mut meeting: Meeting, exit_code: u8) -> u8 {
    let _ = exchange(&mut *meeting, &[0]);
    exit_code
}

fn exchange(meeting: &mut dyn Oob, mine: &[u8]) -> ucc::Result<Vec<u8>> {
    meeting.start(mine)?;
    loop {
        match meeting.poll()? {
            Some(all) => return Ok(all),
            None => std::thread::sleep(Duration::from_micros(200)),
        }
    }
}
