//! Asks running jobs what each of their ranks is doing.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use serde_json::{Value, json};
use ucc::internals::config::Value as _;
use ucc::internals::status::diagnosis::{self, Cause};
use ucc::internals::status::stragglers::{self, Waiting};
use ucc::internals::status::{Card, Snapshot, Survey, Wait, WaitKind, find_jobs};
use ucc_tools::table::table;

const FORMAT_VERSION: u32 = 1;

/// Shows what each rank of your running jobs is doing, and which one holds the others up.
///
/// Run it on any node of a job, as the job's user. The exit status is 1 if no job is found.
#[derive(Parser)]
#[command(name = "ucc_status", version)]
struct Arguments {
    /// Only the job that this process is a rank of
    pid: Option<u32>,

    /// How long a rank must have waited before its cause is named
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = Duration::parse)]
    after: Duration,

    /// List each rank's last 8 calls, which JSON always has
    #[arg(long)]
    calls: bool,

    /// How to print
    #[arg(long, value_enum, default_value = "table")]
    format: Format,

    /// The same as --format json
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Table,
    Json,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let jobs = find_jobs(arguments.pid);
    // Each job may have a rank that takes the whole time not to answer.
    let surveys: Vec<Survey> = std::thread::scope(|scope| {
        let threads = Vec::from_iter(jobs.iter().map(|job| scope.spawn(|| job.survey())));
        threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
    });
    let text = if arguments.json || arguments.format == Format::Json {
        let jobs = Vec::from_iter(surveys.iter().map(|it| job_json(it, arguments.after)));
        format!("{:#}\n", json!({"format_version": FORMAT_VERSION, "jobs": jobs}))
    } else {
        Vec::from_iter(surveys.iter().map(|it| job_table(it, &arguments))).join("\n")
    };
    // A reader such as `head` may have gone.
    let _ = std::io::stdout().write_all(text.as_bytes());
    match (surveys.is_empty(), arguments.pid) {
        (false, _) => return ExitCode::SUCCESS,
        (true, Some(pid)) => eprintln!("ucc_status: process {pid} is no rank of a job of yours"),
        (true, None) => eprintln!("ucc_status: no job of yours has a rank on this node"),
    }
    ExitCode::FAILURE
}

fn state_name(snapshot: &Snapshot) -> String {
    format!("{:?}", snapshot.state()).to_lowercase()
}

fn job_table(survey: &Survey, arguments: &Arguments) -> String {
    let (ranks, waiting) = (survey.ranks(), stragglers::waiting(survey));
    let seconds = |time: Duration| format!("{:.2} s", time.as_secs_f64());
    let row = |(card, snapshot): &&(Card, Snapshot)| {
        let mut row =
            vec![card.rank.to_string(), card.host(), state_name(snapshot), card.pid.to_string()];
        if let Some((calls, it)) = snapshot.calls().zip(waiting.get(&card.token)) {
            let late = format!("{:.1}%", it.share * 100.0);
            row.extend([
                calls.to_string(),
                seconds(it.own),
                seconds(it.by_others),
                late,
                activity(snapshot),
            ]);
        }
        row
    };
    let header = ["RANK", "HOST", "STATE", "PID", "CALLS", "WAITED", "WAITED FOR", "LATE", "NOW"];
    let rows = std::iter::once(header.map(String::from).into()).chain(ranks.iter().map(row));
    let mut text = table(&Vec::from_iter(rows), 3..8);
    for (card, snapshot) in ranks.iter().filter(|_| arguments.calls) {
        for call in snapshot.last_calls() {
            text += &format!("rank {}, {}: {call}\n", card.rank, call.describe_age(Duration::ZERO));
        }
    }
    text += &match diagnosis::verdict(survey, arguments.after) {
        Some(cause) => format!("Verdict: {}.\n", cause.describe(Duration::ZERO)),
        None => format!("Verdict: no rank has held another up for {:?}.\n", arguments.after),
    };
    if let Some((card, Waiting { lateness, share, .. })) = stragglers::straggler(survey) {
        let (late, share) = (seconds(lateness), share * 100.0);
        text += &format!("Straggler: {card} has been late by {late}, {share:.1}% of its time.\n");
    }
    text
}

/// A rank's wait that matters most, or else its last call.
fn activity(snapshot: &Snapshot) -> String {
    let waits = snapshot.waits();
    match (waits.iter().find(|wait| !wait.is_standing()), snapshot.last_calls().first()) {
        (Some(wait), _) => {
            let others = if waits.len() > 1 { ", among others" } else { "" };
            format!("for {:.1} s, {wait}{others}", wait.age().as_secs_f64())
        }
        (None, Some(call)) => format!("last call {}: {call}", call.describe_age(Duration::ZERO)),
        (None, None) => "no call yet".into(),
    }
}

fn job_json(survey: &Survey, after: Duration) -> Value {
    let waiting = stragglers::waiting(survey);
    let rank = |(card, snapshot): &(Card, Snapshot)| {
        let waiting = waiting.get(&card.token);
        let seconds = |time: fn(&Waiting) -> Duration| waiting.map(|it| time(it).as_secs_f64());
        let calls = snapshot.last_calls().iter();
        let calls =
            calls.map(|it| json!({"call": it.to_string(), "seconds_ago": it.age().as_secs_f64()}));
        json!({
            "rank": card.rank,
            "host": card.host(),
            "pid": card.pid,
            "state": state_name(snapshot),
            "calls": snapshot.calls(),
            "last_calls": Vec::from_iter(calls),
            "waits": Vec::from_iter(snapshot.waits().iter().map(wait_json)),
            "waited_seconds": seconds(|it| it.own),
            "waited_for_seconds": seconds(|it| it.by_others),
            "late_seconds": seconds(|it| it.lateness),
            "late_share": waiting.map(|it| it.share),
        })
    };
    let cause = diagnosis::verdict(survey, after);
    let (kind, cycle) = match &cause {
        None => ("none", Vec::new()),
        Some(Cause::Rank(_)) => ("stall", Vec::new()),
        Some(Cause::Deadlock(it)) => {
            ("deadlock", it.members().map(|(card, _)| card.rank).collect())
        }
    };
    json!({
        "verdict": {
            "kind": kind,
            "rank": cause.as_ref().and_then(Cause::culprit).map(|card| card.rank),
            "cycle": cycle,
            "text": cause.as_ref().map(|it| it.describe(Duration::ZERO)),
        },
        "straggler": stragglers::straggler(survey).map(|(card, _)| card.rank),
        "ranks": Vec::from_iter(survey.ranks().into_iter().map(rank)),
    })
}

fn wait_json(wait: &Wait) -> Value {
    let (direction, has_peer) = match wait.kind() {
        WaitKind::Send => ("send", true),
        WaitKind::Recv => ("receive", true),
        WaitKind::AnyRank => ("receive", false),
        WaitKind::Stream => ("gpu", true),
        WaitKind::Device => ("gpu", false),
    };
    json!({
        "call": wait.describe_call(),
        "team": format!("{:016x}", wait.team),
        "tag": wait.user_tag(),
        "direction": direction,
        "rank": has_peer.then_some(wait.world_rank),
        "seconds": wait.age().as_secs_f64(),
        "blocked": wait.is_blocked(),
    })
}
