//! The slower rules' evictions: keeping to the budget, asking platforms and victims, and taking a
//! deadline back when the operator has removed its grounds.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::time::Duration;

use levee_policies::decision::{Eviction, Rule};
use levee_policies::eviction::{Budget, Settings};
use levee_policies::settings::Mode;
use levee_policies::taints::Taint;
use levee_policies::units::{CgroupId, Moment, Name};

use super::Control;
use super::store::Store;
use crate::audit::Record;
use crate::reflex::{Link, Request};
use crate::roster::Member;
use crate::status::Totals;
use crate::sys;

/// A refusal for one workload is audited at most this often.
const REFUSAL_GAP: Duration = Duration::from_secs(60);
const MAX_DISK_HEAVY: usize = 32;
/// Long enough for a daily job to be known when it comes again.
const DISK_HEAVY_FOR: Duration = Duration::from_secs(48 * 3600);
const GONE: &str = "it had gone, or its grounds had, before it was asked";

#[derive(Default)]
pub struct Evictions {
    pub budget: Budget,
    /// The latest jobs that were evicted for their use of a scratch disk.
    pub disk_heavy: VecDeque<(Name, Moment)>,
    /// The last victim of the scratch rule, if its platform has refused.
    pub scratch_veto: Option<CgroupId>,
    /// Those that have been asked to leave, and by which rule.
    leavers: HashMap<CgroupId, Rule>,
    refused: HashMap<CgroupId, Moment>,
    /// Those whose platform has yet to answer.
    asked: HashMap<CgroupId, Eviction>,
}

impl Evictions {
    pub fn forget_disk_heavy(&mut self) {
        self.disk_heavy.retain(|(_, at)| sys::now().since(*at) < DISK_HEAVY_FOR);
    }

    /// Whether a refusal for this workload is worth a record.
    fn is_news(&mut self, id: CgroupId, now: Moment) -> bool {
        self.refused.retain(|_, at| now.since(*at) < REFUSAL_GAP);
        *self.refused.entry(id).or_insert(now) == now
    }

    /// Returns whether there were some, and all of them will really be carried out.
    pub fn request(
        &mut self,
        settings: &Settings,
        mut evictions: Vec<Eviction>,
        (link, store, totals): (&Link, &Store, &mut Totals),
    ) -> bool {
        let now = sys::now();
        let asked = evictions.len();
        evictions.retain(|eviction| {
            let admitted = self.budget.admit(settings, eviction, now);
            if !admitted && self.is_news(eviction.victim.workload.id, now) {
                totals.refused_evictions += 1;
                store.audit(Record::of_refusal(eviction, settings));
            }
            admitted
        });
        let real = evictions.iter().filter(|eviction| eviction.mode == Mode::Enforce).count();
        if !evictions.is_empty() {
            link.request(Request::Evict(evictions));
        }
        real > 0 && real == asked
    }
}

impl Control {
    pub(super) fn ask_platform(&mut self, eviction: &Eviction) {
        let (id, roster) = (eviction.victim.workload.id, self.discovery.roster.clone());
        self.evictions.asked.insert(id, eviction.clone());
        let is_due = eviction.is_urgent() || self.still_due(id, eviction.rule).is_some();
        match roster.member(id).filter(|member| member.terms.is_some() && is_due) {
            Some(member) => self.discovery.platforms.ask(member, eviction),
            None => self.hear(id, Some(GONE.into())),
        }
    }

    pub(super) fn hear(&mut self, workload: CgroupId, refusal: Option<String>) {
        self.reflex.link.request(Request::Answer { workload, refused: refusal.is_some() });
        let Some((eviction, why)) = self.evictions.asked.remove(&workload).zip(refusal) else {
            return;
        };
        self.evictions.budget.refund(&eviction);
        if eviction.rule == Rule::Scratch {
            (self.scratch, self.evictions.scratch_veto) = (Default::default(), Some(workload));
        }
        if !eviction.insists() && self.evictions.is_news(workload, sys::now()) {
            self.store.audit(Record::of_veto(&eviction, &why));
        }
    }

    /// Tells the platform of an eviction that the reflex has entered. `asked` if it has agreed.
    pub(super) fn follow_up(&mut self, eviction: &Eviction, asked: bool) -> io::Result<()> {
        let (id, roster) = (eviction.victim.workload.id, self.discovery.roster.clone());
        self.evictions.asked.remove(&id);
        if eviction.rule == Rule::Scratch {
            let (job, jobs) = (eviction.victim.workload.job(), &mut self.evictions.disk_heavy);
            jobs.retain(|(earlier, _)| earlier != job);
            jobs.push_front((job.clone(), sys::now()));
            jobs.truncate(MAX_DISK_HEAVY);
        }
        if !eviction.grace.is_zero() {
            self.evictions.leavers.insert(id, eviction.rule);
            if self.still_due(id, eviction.rule).is_none() {
                self.reprieve();
                return if asked { Ok(()) } else { Err(io::Error::other(GONE)) };
            }
        }
        roster.member(id).map_or(Ok(()), |it| self.discovery.platforms.evicted(it, eviction))
    }

    pub(super) fn reprieve(&mut self) {
        let mut leavers = std::mem::take(&mut self.evictions.leavers);
        let spared = leavers.extract_if(|id, rule| self.still_due(*id, *rule).is_none());
        let spared: Vec<_> = spared.map(|(id, _)| id).collect();
        self.evictions.leavers = leavers;
        if !spared.is_empty() {
            self.reflex.link.request(Request::Reprieve(spared));
        }
    }

    /// The workload, if `rule` still enforces and may still end it.
    fn still_due(&self, id: CgroupId, rule: Rule) -> Option<&Member> {
        let (config, member) = (&self.config, self.discovery.roster.member(id)?);
        let traits = member.workload.offline.as_deref()?;
        let is_withdrawn =
            rule == Rule::NeedToStop && self.store.checkpoint.taint(Taint::NeedToStop).is_none();
        let is_exempt =
            if rule.is_risky() { traits.never_kill } else { config.protect.covers(traits) };
        (config.mode_of(rule) == Mode::Enforce && !is_withdrawn && !is_exempt).then_some(member)
    }
}
