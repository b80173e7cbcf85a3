//! Describes calls for the profile, with all that a replay needs.

use std::fmt::Write;

use ucc_base::Result;
use ucc_plan::Extent;
use ucc_status::Card;
use ucc_status::profile::Profile;

use super::Engine;
use super::numbering::tag_of;
use crate::accelerator::TaskId;
use crate::exec::Job;

impl Engine {
    /// Opens the profile, unless that has been done.
    pub fn start_profile(&mut self, pattern: &str, job: u64, card: &Card) -> Result<()> {
        if self.profile.is_none() {
            self.profile = Some(Profile::open(pattern, job, card)?);
            // A call that runs inline neither begins nor ends.
            self.fast_paths.inline.is_on = false;
        }
        Ok(())
    }

    #[cold]
    pub(super) fn profile_post(&mut self, id: TaskId) {
        let Some(profile) = &mut self.profile else { return };
        let (task, team) = (&self.tasks[id], &self.teams[self.tasks[id].team()]);
        let world_rank = |rank: usize| self.recorder.name(team.members().peers[rank]).1;
        profile.add_team(team.id(), (0..team.members().peers.len()).map(world_rank));
        let (job, mut text) = (task.job(), format!(r#""team":"{:016x}""#, team.id()));
        let mut add =
            |name: &str, value: &dyn std::fmt::Debug| _ = write!(text, r#","{name}":{value:?}"#);
        if let Some(collective) = job.signature().collective() {
            let bytes = |blocks: &[Extent]| Vec::from_iter(blocks.iter().map(|block| block.bytes));
            if collective.is_vector() {
                add("src_bytes", &bytes(&job.blocks().src));
                add("dst_bytes", &bytes(&job.blocks().dst));
            } else {
                add("block_bytes", &job.signature().bytes);
            }
            collective.has_root().then(|| add("root", &world_rank(job.signature().root())));
            job.reducer().inspect(|it| add("dtype", &it.datatype().name()));
            tag_of(job.call_envelope().key.call).inspect(|tag| add("tag", tag));
        } else {
            for (name, is_wanted) in [("sends", true), ("recvs", false)] {
                let messages = job.compiled().transfers().filter(|it| it.0 == is_wanted);
                let messages = messages.map(|(_, it)| {
                    let peer = if task.is_from_any() { -1 } else { world_rank(it.peer).into() };
                    [peer, it.tag.into(), it.span.whole_bytes(job.blocks()) as i64]
                });
                add(name, &Vec::from_iter(messages));
            }
        }
        profile.post(name_of(job), id.0, &text);
    }

    #[cold]
    pub(super) fn profile_end(&mut self, id: TaskId, outcome: &Result<()>) {
        let Some(profile) = &mut self.profile else { return };
        profile.end(name_of(self.tasks[id].job()), id.0, outcome);
        // The program may well be killed next.
        outcome.is_err().then(|| profile.flush());
    }
}

fn name_of(job: &Job) -> &'static str {
    let has = |is_send| job.compiled().transfers().any(|it| it.0 == is_send);
    match job.signature().collective() {
        Some(collective) => collective.name(),
        None if !has(true) => "recv",
        None if !has(false) => "send",
        None => "sendrecv",
    }
}
