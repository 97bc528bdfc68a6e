//! Sending the slower rules' evictions to the reflex, within the budget.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use levee_policies::decision::Eviction;
use levee_policies::eviction::{Budget, Settings};
use levee_policies::settings::Mode;
use levee_policies::units::{CgroupId, Moment, Name};

use super::store::Store;
use crate::audit::Record;
use crate::reflex::{Link, Request};
use crate::status::Totals;
use crate::sys;

/// A refusal for one workload is audited at most this often.
const REFUSAL_GAP: Duration = Duration::from_secs(60);
const MAX_DISK_HEAVY: usize = 32;

#[derive(Default)]
pub struct Evictions {
    pub budget: Budget,
    /// The latest jobs that were evicted for their use of a scratch disk.
    pub disk_heavy: VecDeque<Name>,
    refused: HashMap<CgroupId, Moment>,
}

impl Evictions {
    /// Returns whether any was sent.
    pub fn request(
        &mut self,
        settings: &Settings,
        mut evictions: Vec<Eviction>,
        (link, store, totals): (&Link, &Store, &mut Totals),
    ) -> bool {
        let now = sys::now();
        self.refused.retain(|_, at| now.since(*at) < REFUSAL_GAP);
        evictions.retain(|eviction| {
            let admitted = self.budget.admit(settings, eviction, now);
            let id = eviction.victim.workload.id;
            if !admitted && !self.refused.contains_key(&id) {
                self.refused.insert(id, now);
                totals.refused_evictions += 1;
                store.audit(Record::of_refusal(eviction, settings));
            }
            admitted
        });
        let heavy = evictions.iter().filter(|it| it.case.figures.volume.is_some());
        for eviction in heavy.filter(|eviction| eviction.mode == Mode::Enforce) {
            let job = eviction.victim.workload.job();
            self.disk_heavy.retain(|earlier| earlier != job);
            self.disk_heavy.push_front(job.clone());
            self.disk_heavy.truncate(MAX_DISK_HEAVY);
        }
        let any = !evictions.is_empty();
        if any {
            link.request(Request::Evict(evictions));
        }
        any
    }
}
