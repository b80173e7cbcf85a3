//! Looks at the other ranks for the cause of some waits, and warns of it if no other rank has.
//!
//! Where that needs the network it runs on a thread of its own, so that the context keeps polling.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ucc_base::logging;
use ucc_status::diagnosis::{Cause, SETTLED, lasting_cause_of};
use ucc_status::{Observer, Recorder, Survey, Token, Wait};

/// Some waits of this rank, whose cause is wanted. Without a stall, only a deadlock is reported.
pub(super) struct Question {
    pub waits: Vec<(Token, Wait)>,
    pub stall: Option<Stall>,
}

pub(super) struct Stall {
    /// How the warning starts.
    pub text: String,
    pub age: Duration,
    /// Whether it is to be reported even if its cause is not clear.
    pub is_last_try: bool,
}

#[derive(Default)]
pub(super) struct Findings {
    pub survey: Survey,
    /// Whether a stall was left unreported, for want of a clear cause.
    pub needs_retry: bool,
}

#[derive(Default)]
pub(super) struct Inquiry {
    running: Option<(Instant, JoinHandle<Findings>)>,
    /// The last findings, and when their survey began.
    last: Option<(Instant, Findings)>,
    is_new: bool,
}

impl Inquiry {
    /// Whether another can start.
    pub fn is_idle(&mut self) -> bool {
        if let Some((start, thread)) = self.running.take_if(|(_, thread)| thread.is_finished()) {
            (self.last, self.is_new) = (Some((start, thread.join().unwrap_or_default())), true);
        }
        self.running.is_none()
    }

    /// When the one that is running began.
    pub fn running_since(&self) -> Option<Instant> {
        self.running.as_ref().map(|(start, _)| *start)
    }

    /// Follows the waits of `questions`, and those of the ranks `also`.
    pub fn start(&mut self, recorder: &Recorder, questions: Vec<Question>, also: Vec<Token>) {
        let (start, observer) = (Instant::now(), recorder.observer());
        let run = move || inquire(observer(), &questions, also);
        let findings = if recorder.has_distant_peers() {
            let thread = std::thread::Builder::new().name("ucc-inquiry".into());
            match thread.spawn(|| (run(), logging::flush()).0) {
                Ok(thread) => return self.running = Some((start, thread)),
                Err(_) => Findings::default(),
            }
        } else {
            run()
        };
        (self.last, self.is_new) = (Some((start, findings)), true);
    }

    /// The last survey and its age, if it began no earlier than `time`.
    pub fn survey_since(&self, time: Instant) -> Option<(&Survey, Duration)> {
        self.last
            .as_ref()
            .filter(|last| last.0 >= time)
            .map(|(start, findings)| (&findings.survey, start.elapsed()))
    }

    /// Gives the findings of each inquiry once.
    pub fn take_news(&mut self) -> Option<&Findings> {
        self.last.as_ref().filter(|_| std::mem::take(&mut self.is_new)).map(|last| &last.1)
    }
}

impl Drop for Inquiry {
    fn drop(&mut self) {
        // The program's logger may be what drops the context, on that very thread.
        let running = self.running.take().map(|(_, thread)| thread);
        let _ = running
            .filter(|it| it.thread().id() != std::thread::current().id())
            .map(JoinHandle::join);
    }
}

fn inquire(mut observer: Observer, questions: &[Question], also: Vec<Token>) -> Findings {
    let waits = questions.iter().flat_map(|question| &question.waits);
    let survey = observer.follow(waits.flat_map(|(own, wait)| [*own, wait.peer]).chain(also));
    let mut needs_retry = false;
    for Question { waits, stall } in questions {
        let is_rank = |cause: &Cause| matches!(cause, Cause::Rank(_));
        let age = stall.as_ref().map_or(waits[0].1.age(), |stall| stall.age);
        // A stall may be reported sooner than a cycle can be trusted.
        let cause = lasting_cause_of(&survey, waits, SETTLED)
            .or_else(|| lasting_cause_of(&survey, waits, SETTLED.min(age / 2)).filter(is_rank));
        let line = match (&cause, stall) {
            (Some(deadlock), _) if !is_rank(deadlock) => deadlock.describe(Duration::ZERO),
            (_, None) => continue,
            (Some(rank), Some(stall)) => {
                format!("{}; {}", stall.text, rank.describe(Duration::ZERO))
            }
            (None, Some(stall)) if stall.is_last_try => {
                format!("{}; no rank was found to hold it up", stall.text)
            }
            (None, Some(_)) => {
                needs_retry = true;
                continue;
            }
        };
        if observer.claim(&survey, cause.as_ref(), age) {
            logging::defer!(Warn, "{line}");
        }
    }
    Findings { survey, needs_retry }
}
