//! Names the cause of a long wait: in the warning of a stall or a deadlock, and in a timeout's error.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use ucc_base::config::core::OnDeadlock;
use ucc_base::{Error, ErrorKind};
use ucc_proto::endpoint::SELF;
use ucc_proto::transport::PeerId;
use ucc_status::diagnosis::{self, Cause, SETTLED};
use ucc_status::{Token, Wait, WaitKind};

use super::Engine;
use super::inquiry::{Question, Stall};
use crate::accelerator::TaskId;

/// The most stalled tasks whose causes one inquiry looks for.
const STALLS_PER_INQUIRY: usize = 8;
const RANKS_NAMED: usize = 8;

/// A task, and a peer that it waits for.
pub(super) type PeerWait = (TaskId, PeerId);

/// One task's waits, among all that are sorted by task.
pub(super) fn waits_of(waits: &[PeerWait], id: TaskId) -> &[PeerWait] {
    let rest = &waits[waits.partition_point(|wait| wait.0 < id)..];
    &rest[..rest.iter().take_while(|wait| wait.0 == id).count()]
}

impl Engine {
    /// Starts an inquiry if a task has stalled, may be in a deadlock, or is about to time out.
    pub(super) fn inquire(&mut self, due: &[TaskId], waits: &[PeerWait], now: Instant) {
        if self.inquiry.is_idle() {
            self.act_on_findings();
            let due = Vec::from_iter(due.iter().copied().filter(|&id| self.tasks[id].is_running()));
            let lacks_survey = |&&id: &&TaskId| {
                let opens = self.tasks[id].timer().last_stretch(now);
                opens.is_some_and(|time| self.inquiry.survey_since(time).is_none())
            };
            let expiring = due.iter().filter(lacks_survey);
            let peers = |&id: &TaskId| waits_of(waits, id).iter().map(|it| it.1).chain([SELF]);
            let also = Vec::from_iter(expiring.flat_map(peers).map(|it| self.recorder.name(it).0));
            let mut questions = self.stall_questions(&due, waits, now);
            questions.extend(self.deadlock_question(&due, now));
            if !questions.is_empty() || !also.is_empty() {
                self.inquiry.start(&self.recorder, questions, also);
                self.act_on_findings();
            }
        }
    }

    fn own_waits(&self, waits: impl IntoIterator<Item = Wait>) -> Vec<(Token, Wait)> {
        waits.into_iter().map(|wait| (self.recorder.name(SELF).0, wait)).collect()
    }

    /// One question for each peer that tasks have now waited too long for, unless a collective that
    /// has been reported still waits for it.
    fn stall_questions(
        &mut self,
        due: &[TaskId],
        waits: &[PeerWait],
        now: Instant,
    ) -> Vec<Question> {
        let with_age = |&id: &TaskId| {
            let task = &self.tasks[id];
            Some((id, self.watchdog.unreported_age(task.timer(), task.only_receives(), now)?))
        };
        let mut stalled = Vec::from_iter(due.iter().filter_map(with_age));
        if stalled.is_empty() {
            return Vec::new();
        }
        stalled.sort_by_key(|&(_, age)| std::cmp::Reverse(age));
        let is_known = |&&(id, _): &&PeerWait| {
            let task = &self.tasks[id];
            task.is_running() && task.timer().is_reported() && !task.is_transfer()
        };
        let mut known: FxHashSet<_> = waits.iter().filter(is_known).map(|it| Some(it.1)).collect();
        let mut asked = Vec::new();
        for (id, age) in stalled {
            if asked.len() < STALLS_PER_INQUIRY {
                self.tasks[id].timer_mut().note_report();
                self.reporting.push(id);
                let peer = waits_of(waits, id).first().map(|it| it.1);
                asked.extend(known.insert(peer).then_some((id, age)));
            }
        }
        let others = match self.tasks.running_count() - 1 {
            0 => String::new(),
            others => format!(", with {others} more in flight"),
        };
        let lists = self.list_waits(&Vec::from_iter(asked.iter().map(|it| it.0)), now);
        let question = |((id, age), list): ((TaskId, Duration), Vec<Wait>)| {
            let wait = self.describe_wait(id, waits_of(waits, id), &list[0]);
            let text = format!("stalled for {:.1} s: {wait}{others}", age.as_secs_f64());
            Question {
                waits: self.own_waits(list),
                stall: Some(Stall {
                    text,
                    age,
                    is_last_try: self.tasks[id].timer().is_last_report(),
                }),
            }
        };
        asked.into_iter().zip(lists).map(question).collect()
    }

    fn deadlock_question(&mut self, due: &[TaskId], now: Instant) -> Option<Question> {
        let is_due = |&&id: &&TaskId| self.tasks[id].timer_mut().take_deadlock_check(now);
        let blocked = Vec::from_iter(due.iter().filter(is_due).copied());
        let lists = self.list_waits(blocked.chunks(STALLS_PER_INQUIRY).next()?, now);
        Some(Question { waits: self.own_waits(lists.into_iter().flatten()), stall: None })
    }

    /// Has unclear stalls reported again. If the setting says so, it fails the team of each call in
    /// a cycle that this rank is still part of.
    fn act_on_findings(&mut self) {
        let Some(findings) = self.inquiry.take_news() else { return };
        for id in self.reporting.drain(..).filter(|_| findings.needs_retry) {
            self.tasks[id].timer_mut().retry_report();
        }
        let survey = Some(&findings.survey).filter(|_| self.on_deadlock == OnDeadlock::Error);
        let own = self.recorder.name(SELF).0;
        let Some(Cause::Deadlock(deadlock)) = survey.and_then(|survey| {
            let waits = survey.get(own)?.1.waits().iter().map(|&wait| (own, wait));
            diagnosis::cause_of(survey, &Vec::from_iter(waits), SETTLED)
        }) else {
            return;
        };
        let error = |wait: &Wait| {
            let error =
                Error::at_rank(ErrorKind::Deadlock, wait.team_rank as usize, deadlock.to_string());
            error.with_culprit(deadlock.odd_one().map(|card| card.culprit()))
        };
        let calls =
            Vec::from_iter(deadlock.members().map(|(card, wait)| (card.token, *wait, error(wait))));
        let mut own_calls = calls.iter().filter(|call| call.0 == own);
        if own_calls.any(|(_, wait, _)| self.tasks.running_of_call(wait.team, wait.call).is_some())
        {
            for (token, wait, error) in calls {
                match (self.teams.find(wait.team), self.peers.get(&token)) {
                    (Some(slot), _) => self.fail_team(slot, error),
                    (None, Some(&peer)) => self.abort_foreign_team(peer, wait.team, &error),
                    (None, None) => {}
                }
            }
        }
    }

    /// The error of a task whose timeout has passed, unless the survey for it may yet come.
    pub(super) fn timeout_error(
        &self,
        id: TaskId,
        awaited: &[PeerWait],
        now: Instant,
    ) -> Option<Error> {
        let timer = self.tasks[id].timer();
        let (timeout, survey) =
            (timer.expired(now)?, self.inquiry.survey_since(timer.last_stretch(now)?));
        if survey.is_none() && !timer.is_overdue(self.inquiry.running_since(), now) {
            return None;
        }
        let waits = self.own_waits(self.list_waits(&[id], now).remove(0));
        let mut message = format!(
            "timed out after {timeout:?}: {}",
            self.describe_wait(id, awaited, &waits[0].1)
        );
        let mut culprit = None;
        if let Some((survey, age)) = survey
            && let Some(cause) = diagnosis::cause_of(survey, &waits, SETTLED.min(timeout / 2))
        {
            message = format!("{message}; {}", cause.describe(age));
            culprit = cause.culprit().map(|card| card.culprit());
        }
        let error = match awaited.first().map(|it| self.members_of(id).rank_of(it.1)) {
            Some(rank) => Error::at_rank(ErrorKind::TimedOut, rank, message),
            None => Error::new(ErrorKind::TimedOut, message),
        };
        Some(error.with_culprit(culprit))
    }

    /// `first` is the first of the task's [listed](Self::list_waits) waits.
    pub(super) fn describe_wait(&self, id: TaskId, awaited: &[PeerWait], first: &Wait) -> String {
        let members = self.members_of(id);
        let name = |rank: &usize| match self.recorder.name(members.peers[*rank]).1 as usize {
            world if world == *rank => rank.to_string(),
            world => format!("{rank} (world rank {world})"),
        };
        let mut ranks = Vec::from_iter(awaited.iter().map(|&(_, peer)| members.rank_of(peer)));
        ranks.sort_unstable();
        ranks.dedup();
        let named: Vec<String> = ranks.iter().take(RANKS_NAMED).map(name).collect();
        let whom = match ranks.len() {
            0 if first.kind() == WaitKind::Device => "its own device".to_owned(),
            0 => "any rank".to_owned(),
            1 => format!("rank {}", named[0]),
            2..=RANKS_NAMED => format!("ranks {}", named.join(", ")),
            all => format!("ranks {} and {} more", named.join(", "), all - RANKS_NAMED),
        };
        let cause = match awaited.iter().any(|&(_, peer)| self.endpoint.has_refused_credit(peer)) {
            true => " (the receiver holds UCC_UNEXPECTED_MAX of messages that it has not received)",
            false => "",
        };
        format!("rank {} waits for {whom} in {}{cause}", name(&members.rank), first.describe_call())
    }
}
