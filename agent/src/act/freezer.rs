//! The workloads that the reflex has frozen: because the probe asked for it at a memory line, because
//! their job is backing off, or because they are parked. A workload stays frozen while any reason applies.

use std::collections::BTreeMap;

use aya::maps::{HashMap, MapData};
use levee_common::FreezeRequest;
use levee_policies::units::CgroupId;

use super::gate::Gate;
use crate::model::roster::{Member, Roster};
use crate::sys;

#[derive(Default)]
struct Entry {
    /// The workload and its number of processes, while Levee has it frozen.
    frozen: Option<(Member, usize)>,
    request: Option<FreezeRequest>,
    is_backing_off: bool,
    is_parked: bool,
}

impl Entry {
    /// Whether the workload stays frozen for longer than a hold.
    fn is_kept_frozen(&self) -> bool {
        self.is_backing_off || self.is_parked
    }

    /// Freezes the workload, and returns whether this call froze it. If freezing fails, the probe's
    /// `SIGSTOP` still enforces the line.
    fn freeze(&mut self, member: &Member, gate: &Gate) -> bool {
        let is_new = gate.is_open()
            && self.frozen.is_none()
            && member.cgroup.freeze().is_ok_and(|is_new| is_new);
        if is_new {
            self.frozen = Some((member.clone(), member.cgroup.pids().map_or(0, |pids| pids.len())));
        }
        is_new
    }

    /// Thaws the workload. If that fails, the entry stays marked as frozen, so that it is tried again.
    fn thaw(&mut self) {
        self.frozen.take_if(|(member, _)| member.cgroup.thaw().is_ok());
    }
}

pub struct Freezer {
    gate: Gate,
    requests: Option<HashMap<MapData, u64, FreezeRequest>>,
    /// The probe's count of its requests when the map was last read.
    requests_seen: u64,
    entries: BTreeMap<CgroupId, Entry>,
    holds_total: u64,
}

impl Freezer {
    /// `requests` is the probe's map of the workloads that it wants frozen, if there is a probe.
    pub fn new(gate: Gate, requests: Option<HashMap<MapData, u64, FreezeRequest>>) -> Self {
        Self { gate, requests, requests_seen: 0, entries: BTreeMap::new(), holds_total: 0 }
    }

    /// Freezes the workloads that the probe has asked for. `count` is the probe's count of requests. The
    /// call costs almost nothing while that is unchanged, so it can be made in the middle of slower work.
    pub fn take_requests(
        &mut self,
        count: u64,
        roster: &Roster,
        is_exempt: impl Fn(CgroupId) -> bool,
    ) {
        let is_news = std::mem::replace(&mut self.requests_seen, count) != count;
        let Some(requests) = self.requests.as_ref().filter(|_| is_news) else { return };
        for (id, request) in sys::entries(requests) {
            let (id, entry) = (CgroupId(id), self.entries.entry(CgroupId(id)).or_default());
            if entry.request.replace(request).is_none()
                && !is_exempt(id)
                && let Some(member) = roster.find_offline(id)
                && roster.may_hold(&member)
                && member.is_populated()
            {
                self.holds_total += u64::from(entry.freeze(&member, &self.gate));
            }
        }
    }

    /// Returns each workload that is held at a memory line, with the index of that line.
    pub fn held(&self) -> impl Iterator<Item = (CgroupId, u32)> {
        self.entries.iter().filter_map(|(id, it)| Some((*id, it.request?.line as u32)))
    }

    pub fn frozen(&self) -> impl Iterator<Item = &Member> {
        self.entries.values().filter_map(|entry| Some(&entry.frozen.as_ref()?.0))
    }

    pub fn held_processes(&self) -> usize {
        let held = self.entries.values().filter(|entry| entry.request.is_some());
        held.filter_map(|entry| Some(entry.frozen.as_ref()?.1)).sum()
    }

    pub fn holds_total(&self) -> u64 {
        self.holds_total
    }

    pub fn is_backing_off(&self, id: CgroupId) -> bool {
        self.entries.get(&id).is_some_and(|entry| entry.is_backing_off)
    }

    /// Whether the workload is parked, or is backing off.
    pub fn is_kept_frozen(&self, id: CgroupId) -> bool {
        self.entries.get(&id).is_some_and(Entry::is_kept_frozen)
    }

    pub fn park(&mut self, member: &Member) {
        let entry = self.entries.entry(member.workload.id).or_default();
        entry.freeze(member, &self.gate);
        entry.is_parked = true;
    }

    /// Resumes the parked workloads that `is_due` picks.
    pub fn unpark(&mut self, is_due: impl Fn(CgroupId) -> bool) {
        self.entries.iter_mut().for_each(|(id, entry)| entry.is_parked &= !is_due(*id));
        self.thaw_the_unneeded();
    }

    /// Freezes the workload for a back-off, and returns whether Levee now has it frozen.
    pub fn begin_back_off(&mut self, member: &Member) -> bool {
        let entry = self.entries.entry(member.workload.id).or_default();
        entry.freeze(member, &self.gate);
        entry.is_backing_off = entry.frozen.is_some();
        entry.is_backing_off
    }

    pub fn end_back_off(&mut self, id: CgroupId) {
        self.entries.entry(id).and_modify(|entry| entry.is_backing_off = false);
        self.thaw_the_unneeded();
    }

    /// Ends the holds that `due` picks, and returns those that had frozen their workload.
    pub fn release(
        &mut self,
        due: impl Fn(CgroupId, &FreezeRequest) -> bool,
    ) -> Vec<(CgroupId, FreezeRequest)> {
        let mut released = Vec::new();
        for (id, entry) in &mut self.entries {
            let Some(request) = entry.request.take_if(|request| due(*id, request)) else {
                continue;
            };
            // Remove the request before the thaw, so that the workload's next charge can make a new one.
            self.requests.iter_mut().for_each(|requests| drop(requests.remove(&id.0)));
            released.extend(
                (entry.frozen.is_some() && !entry.is_kept_frozen()).then_some((*id, request)),
            );
        }
        self.thaw_the_unneeded();
        released
    }

    /// Thaws the workloads that have been killed, since their supervisor may start a new process in
    /// the same cgroup at once. systemd blocks until that process has begun to run.
    pub fn thaw_the_killed(&mut self, was_killed: impl Fn(CgroupId) -> bool) {
        for (_, entry) in self.entries.iter_mut().filter(|(id, _)| was_killed(**id)) {
            (entry.is_backing_off, entry.is_parked) = (false, false);
            entry.thaw();
        }
    }

    fn thaw_the_unneeded(&mut self) {
        self.entries.retain(|_, entry| {
            let is_needed = entry.request.is_some() || entry.is_kept_frozen();
            if !is_needed {
                entry.thaw();
            }
            is_needed || entry.frozen.is_some()
        });
    }

    pub fn is_idle(&self) -> bool {
        self.entries.is_empty()
    }
}
