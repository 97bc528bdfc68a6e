//! Following the offline jobs, and adding to a record what a person needs to know about its cause.

use std::io;
use std::time::Duration;

use levee_policies::decision::{Eviction, Grower, JobFacts};
use levee_policies::jobs::Jobs;
use levee_policies::memory::parking::Change;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Workload;
use levee_policies::units::{Bytes, CgroupId, Moment};
use rustc_hash::FxHashMap;

use super::Control;
use crate::daemon::reflex::Event;
use crate::model::audit::Record;
use crate::model::roster::Member;
use crate::model::status::Probe;
use crate::observe::host::this_machine;
use crate::observe::identities::Identities;
use crate::sys;

/// A job's command is read again for this long, since it often starts as a wrapper that runs it.
const SETTLES_WITHIN: Duration = Duration::from_secs(3);
/// The victims of one shortage share one search for the workload that grew.
const GROWER_LASTS: Duration = Duration::from_millis(200);

pub struct JobWatch {
    pub runs: Jobs,
    pub identities: Identities,
    /// When the workload that grew was last looked for, and what was found.
    grower: (Moment, Option<Grower>),
}

impl JobWatch {
    pub fn start() -> io::Result<Self> {
        Ok(Self {
            runs: Jobs::default(),
            identities: Identities::start()?,
            grower: Default::default(),
        })
    }
}

/// What the control loop knows about an action that the reflex does not.
#[derive(Default)]
pub struct Background {
    job: Option<JobFacts>,
    grower: Option<Grower>,
}

impl Background {
    pub fn add_to(self, record: &mut Record) {
        record.figures.job = self.job;
        if let Some(grower) = self.grower {
            record.lead_with(grower);
        }
    }
}

impl Control {
    /// Call with each new snapshot.
    pub(super) fn follow_jobs(&mut self) {
        let (snapshot, JobWatch { runs, identities, .. }) =
            (&self.observer.snapshot, &mut self.jobs);
        self.records.usage.period.jobs_finished += runs.step(snapshot, &self.report.victims);
        let seen_for = |id| runs.seen_for(id, snapshot.at);
        let is_new = |id| seen_for(id).is_some_and(|time| time < SETTLES_WITHIN);
        let new = self.discovery.roster.offline().filter(|member| is_new(member.workload.id));
        identities.request(new.cloned().collect());
        identities.forget_ended(|id| seen_for(id).is_some(), snapshot.at);
        for (id, identity) in identities.latest() {
            runs.note_start(*id, identity.started_at);
        }
    }

    /// Counts an eviction or a parking for `levee report`, and returns what to add to its record.
    pub(super) fn account_for(&mut self, event: &Event) -> Background {
        match event {
            Event::Evicted { eviction, failure: None, .. } | Event::LeftToPlatform(eviction) => {
                self.account_for_eviction(eviction)
            }
            Event::Parking { change, is_for_real, .. } => match &**change {
                Change::Parked(parked) => {
                    self.records.usage.period.actions(*is_for_real).parked += 1;
                    Background { job: Some(self.job_facts(parked.workload.id)), grower: None }
                }
                Change::Resumed { waited, .. } => {
                    self.records.usage.period.actions(*is_for_real).parked_seconds +=
                        waited.as_secs_f64();
                    Background::default()
                }
            },
            _ => Background::default(),
        }
    }

    fn account_for_eviction(&mut self, eviction: &Eviction) -> Background {
        let (victim, is_for_real) = (&eviction.victim.workload, eviction.mode == Mode::Enforce);
        let job = self.job_facts(victim.id);
        let actions = self.records.usage.period.actions(is_for_real);
        actions.evicted += 1;
        actions.lost_cpu_seconds += job.cpu_seconds;
        if is_for_real && self.jobs.runs.note_eviction(victim.id, sys::now()) {
            let finished = &mut self.records.usage.period.jobs_finished;
            *finished = finished.saturating_sub(1);
        }
        let is_for_another = eviction.is_urgent() && !eviction.is_for_own_growth();
        let grower = is_for_another.then(|| self.top_grower()).flatten();
        Background { job: Some(job), grower: grower.filter(|grower| grower.name != victim.name) }
    }

    fn job_facts(&mut self, id: CgroupId) -> JobFacts {
        let cpu = self.discovery.roster.find_offline(id).and_then(|member| member.cgroup.cpu(0));
        let (now, identity) = (sys::now(), self.jobs.identities.latest().get(&id));
        let work = self.jobs.runs.work_of(id, cpu.map(|cpu| cpu.used_seconds), now);
        JobFacts {
            command: identity.map(|identity| identity.command.clone()),
            uid: identity.map(|identity| identity.uid),
            age_seconds: identity
                .map_or(work.age_seconds, |identity| now.since(identity.started_at).as_secs_f64()),
            cpu_seconds: work.cpu_seconds,
        }
    }

    /// Measures afresh each workload that may have grown, since a burst may have begun after the last
    /// snapshot.
    fn top_grower(&mut self) -> Option<Grower> {
        if sys::now().since(self.jobs.grower.0) >= GROWER_LASTS {
            let probes = &self.observer.probes;
            let loaded = probes.loaded.as_ref().filter(|_| probes.runs(Probe::Memory));
            let charged = loaded.map(|loaded| loaded.counters.charged());
            let unchanged: FxHashMap<_, _> = (self.observer.snapshot.workloads.iter())
                .filter(|sample| {
                    let now = |all: &FxHashMap<_, _>| all.get(&sample.workload.id).copied();
                    charged.as_ref().is_some_and(|all| {
                        sample.signals.charged_bytes == Some(now(all).unwrap_or_default())
                    })
                })
                .map(|sample| (sample.workload.id, (sample.memory, sample.swap_bytes)))
                .collect();
            let others = self.discovery.roster.members.iter();
            let footprints: Vec<(Workload, Bytes)> = others
                .filter(|member| !self.report.victims.contains(&member.workload.id))
                .filter_map(|Member { workload, cgroup, .. }| {
                    let known = unchanged.get(&workload.id).copied();
                    let (usage, swapped) = known.unwrap_or_else(|| (cgroup.usage(), cgroup.swap()));
                    Some((workload.clone(), usage?.total() + swapped.unwrap_or_default()))
                })
                .collect();
            let (least, now) = (this_machine().least_growth(), sys::now());
            self.jobs.grower = (now, self.observer.growth.top_grower(&footprints, least, now));
        }
        self.jobs.grower.1.clone()
    }
}
