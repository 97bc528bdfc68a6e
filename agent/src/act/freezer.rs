//! The workloads that the reflex has frozen: at a memory line, where the probe asks for it, or
//! while a job backs off. One stays frozen for as long as it has either reason.

use std::collections::BTreeMap;

use aya::maps::{HashMap, MapData};
use levee_common::FreezeRequest;
use levee_policies::units::CgroupId;

use super::gate::Gate;
use crate::model::roster::{Member, Roster};
use crate::sys;

#[derive(Default)]
struct Entry {
    /// Set while Levee has it frozen, with the number of its processes.
    frozen: Option<(Member, usize)>,
    request: Option<FreezeRequest>,
    is_backing_off: bool,
}

impl Entry {
    /// If it fails, the probe's `SIGSTOP` still holds the line.
    fn freeze(&mut self, member: &Member, gate: &Gate) -> bool {
        let is_new = gate.is_open()
            && self.frozen.is_none()
            && member.cgroup.freeze().is_ok_and(|is_new| is_new);
        if is_new {
            self.frozen = Some((member.clone(), member.cgroup.pids().map_or(0, |pids| pids.len())));
        }
        is_new
    }

    /// If it fails, the entry is kept, and tried again.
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

    /// Freezes what the probe has asked for. `count` is its count of requests, so this costs next
    /// to nothing while there is no new one, and can be called in the middle of slower work.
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

    /// The workload and the line of each that is held at a line.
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

    /// Returns whether Levee has it frozen now.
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
            // Before the thaw, so that its next charge can ask again.
            self.requests.iter_mut().for_each(|requests| drop(requests.remove(&id.0)));
            released.extend(
                (entry.frozen.is_some() && !entry.is_backing_off).then_some((*id, request)),
            );
        }
        self.thaw_the_unneeded();
        released
    }

    /// Thaws the workloads that have been killed, since their supervisor may start something in
    /// the same cgroup at once. systemd waits until that has begun to run.
    pub fn thaw_the_killed(&mut self, was_killed: impl Fn(CgroupId) -> bool) {
        for (_, entry) in self.entries.iter_mut().filter(|(id, _)| was_killed(**id)) {
            entry.is_backing_off = false;
            entry.thaw();
        }
    }

    fn thaw_the_unneeded(&mut self) {
        self.entries.retain(|_, entry| {
            let is_needed = entry.request.is_some() || entry.is_backing_off;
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
