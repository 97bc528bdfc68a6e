//! The ledger: one state machine that holds each eviction from its choice until its victim has gone.
//!
//! ```text
//! request --+--> WouldEvict            (the rule only observes)
//!           +--> AwaitingPlatform --+  (Kubernetes or YARN has a say, and may refuse)
//!           +<----------------------+
//!           +--> Terminating --+       (SIGTERM, then a grace period)
//!           +--> Killed <------+       (SIGKILL) --> Stuck
//! ```
//!
//! An entry is removed when its cgroup is empty. The ledger does nothing itself: each change
//! returns a [`Step`] for the caller to carry out. It also keeps the history and the budget.

mod entry;
mod queries;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use self::EvictionState::{AwaitingPlatform, Killed, Stuck, Terminating, WouldEvict};
use super::{Budget, History, Permits};
use crate::decision::{Eviction, Rule};
use crate::settings::Mode;
use crate::snapshot::OfflinePolicy;
use crate::units::{Bytes, CgroupId, Moment};

pub(crate) use entry::Entry;
pub use entry::EvictionState;
pub use queries::Pending;

/// A killed victim whose usage rises by this much, beyond the error in its counters, has been
/// started again in the same cgroup.
const REVIVAL: Bytes = Bytes::mib(16);
/// How often a victim that is leaving gracefully is checked. All offline work may be leaving at
/// once, and checking each victim must not slow every pass.
const LOOK_AT_LEAVERS: Duration = Duration::from_millis(250);
/// After a platform's refusal, other victims are preferred for this long.
const REFUSAL: Duration = Duration::from_secs(30);
/// The longest wait for a platform outside a memory emergency. A platform may take its time then,
/// so this only bounds the wait for a reply that was lost.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// An eviction that a rule has called for.
pub struct EvictionRequest<Victim> {
    pub eviction: Eviction,
    /// Whatever the caller needs in order to signal the victim and to look at it.
    pub victim: Victim,
    /// How long a memory emergency waits for the victim's platform. `None` if the platform has no say.
    pub platform_patience: Option<Duration>,
    /// When the memory probe raised the alarm that led to the eviction, if one did.
    pub alarm: Option<Moment>,
}

/// What the caller must do, or report, after a change of state.
#[derive(Debug)]
pub enum Step<Victim> {
    /// Ask the victim's platform, and pass its reply to [`EvictionLedger::on_platform_reply`].
    AskPlatform(Eviction),
    /// Kill the victim, ask it to leave, or only report it, as the eviction's mode and grace say.
    Begin { eviction: Eviction, alarm: Option<Moment> },
    /// Kill a victim that had been asked to leave, since memory cannot wait for it.
    Hasten(Eviction),
    /// Kill a victim whose grace period is over.
    KillAtDeadline(CgroupId),
    /// Kill whatever the last kill of this victim may have missed.
    KillAgain(CgroupId),
    /// The platform has evicted the victim, but Levee has no more grounds to signal it.
    LeftToPlatform(Eviction),
    /// The platform did not let the victim go.
    Refused { eviction: Eviction, reason: String },
    /// The budget did not allow the eviction.
    OverBudget(Eviction),
    /// A killed victim has outlived its deadline.
    Stuck(CgroupId),
    /// The victim has no processes left, and is out of the ledger.
    Gone { id: CgroupId, victim: Victim, was_killed: bool, may_leave_memory: bool },
}

/// What a look at a victim's cgroup has found.
#[derive(Clone, Copy, Debug)]
pub enum Sighting {
    Empty,
    /// The cgroup has processes, and uses this much memory if that can be read.
    Populated(Option<Bytes>),
    /// A killed victim's processes have exited, and this much of its memory is about to be freed.
    Lingering(Bytes),
}

#[derive(Debug)]
pub struct EvictionLedger<Victim> {
    pub(crate) entries: BTreeMap<CgroupId, Entry<Victim>>,
    /// When each workload's platform last refused.
    pub(crate) refusals: BTreeMap<CgroupId, Moment>,
    permits: Permits,
    budget: Budget,
    pub history: History,
    /// How far off a reading of a victim's usage may be.
    pub stat_error: Bytes,
}

impl<Victim> Default for EvictionLedger<Victim> {
    fn default() -> Self {
        let (entries, refusals, permits, budget, history, stat_error) = Default::default();
        Self { entries, refusals, permits, budget, history, stat_error }
    }
}

impl<Victim> EvictionLedger<Victim> {
    /// Starts an eviction, and returns what the caller must do. Returns `None`, and changes nothing, if the
    /// operator does not allow the eviction or the victim has been dealt with already.
    pub fn request(
        &mut self,
        request: EvictionRequest<Victim>,
        now: Moment,
    ) -> Option<Step<Victim>> {
        let EvictionRequest { eviction, victim, platform_patience, alarm } = request;
        let workload = &eviction.victim.workload;
        let (id, policy) = (workload.id, workload.offline.as_deref()?);
        // In a last resort the probe has killed a process already, which must be reported.
        let needs_permit = eviction.mode == Mode::Enforce && eviction.rule != Rule::LastResort;
        if (needs_permit && !self.permits.allows(eviction.rule, Some(policy)))
            || !self.is_escalation(&eviction)
        {
            return None;
        }
        let earlier = self.entries.get(&id);
        let was_terminating = earlier.is_some_and(|entry| entry.state == Terminating);
        let may_ask = eviction.can_wait()
            && !was_terminating
            && !earlier.is_some_and(Entry::is_about_to_be_killed);
        if !was_terminating && !self.budget.admit(&self.permits.settings, &eviction, now) {
            return Some(Step::OverBudget(eviction));
        }

        let (state, step) = match platform_patience.filter(|_| may_ask) {
            Some(patience) => {
                let patience = if eviction.is_urgent() { patience } else { LONGEST_WAIT };
                (AwaitingPlatform { patience }, Step::AskPlatform(eviction.clone()))
            }
            None if was_terminating => (Killed, Step::Hasten(eviction.clone())),
            None => {
                self.note_in_history(&eviction, now);
                let begin = Step::Begin { eviction: eviction.clone(), alarm };
                (EvictionState::at_start_of(&eviction), begin)
            }
        };
        let mut entry = Entry::new(eviction, victim, state, now);
        entry.alarm = alarm;
        self.entries.insert(id, entry);
        Some(step)
    }

    /// Whether the eviction would go further than what is being done to its victim already.
    pub(crate) fn is_escalation(&self, eviction: &Eviction) -> bool {
        match self.state(eviction.victim.workload.id) {
            None => true,
            Some(WouldEvict) => eviction.mode == Mode::Enforce,
            Some(AwaitingPlatform { .. }) => eviction.is_urgent() && eviction.kills_at_once(),
            Some(Terminating) => eviction.kills_at_once(),
            Some(Killed | Stuck) => false,
        }
    }

    pub(crate) fn note_in_history(&mut self, eviction: &Eviction, now: Moment) {
        if eviction.mode == Mode::Enforce && !eviction.is_for_own_growth() {
            self.history.note(eviction.victim.workload.job(), now);
        }
    }

    /// Takes a platform's reply, with its reason if it refuses. A late reply is ignored.
    pub fn on_platform_reply(
        &mut self,
        id: CgroupId,
        refusal: Option<String>,
        now: Moment,
    ) -> Option<Step<Victim>> {
        let entry = self.entries.get(&id).filter(|entry| entry.is_awaiting_platform())?;
        let Some(reason) = refusal.filter(|_| entry.is_withdrawn || !entry.eviction.insists())
        else {
            return self.go_ahead(id, now);
        };
        let eviction = self.entries.remove(&id)?.eviction;
        self.budget.refund(&eviction);
        self.refusals.insert(id, now);
        Some(Step::Refused { eviction, reason })
    }

    /// Ends the waits for a platform that have reached their deadline, and those in a memory
    /// emergency for which `cannot_wait` holds. An emergency goes ahead, and any other is dropped.
    pub fn end_waits(
        &mut self,
        cannot_wait: impl Fn(&Victim) -> bool,
        now: Moment,
    ) -> Vec<Step<Victim>> {
        let mut due = Vec::new();
        self.entries.retain(|id, entry| {
            let AwaitingPlatform { patience } = entry.state else { return true };
            let is_urgent = entry.eviction.is_urgent();
            if now.since(entry.since) < patience && !(is_urgent && cannot_wait(&entry.victim)) {
                return true;
            }
            let goes_ahead = is_urgent && (entry.has_ended || !entry.is_withdrawn);
            due.extend(goes_ahead.then_some(*id));
            goes_ahead
        });
        due.into_iter().filter_map(|id| self.go_ahead(id, now)).collect()
    }

    fn go_ahead(&mut self, id: CgroupId, now: Moment) -> Option<Step<Victim>> {
        let entry = self.entries.get_mut(&id)?;
        let (eviction, alarm, is_withdrawn) =
            (entry.eviction.clone(), entry.alarm, entry.is_withdrawn);
        entry.enter(
            if is_withdrawn { WouldEvict } else { EvictionState::at_start_of(&eviction) },
            now,
        );
        entry.counted = eviction.victim.relief().unwrap_or_default();
        self.note_in_history(&eviction, now);
        Some(match is_withdrawn {
            true => Step::LeftToPlatform(eviction),
            false => Step::Begin { eviction, alarm },
        })
    }

    /// Records whether a kill was complete. Call it after each kill, so that an incomplete one is
    /// repeated until the cgroup is empty.
    pub fn note_kill(&mut self, id: CgroupId, is_complete: bool) {
        self.entries.entry(id).and_modify(|entry| entry.is_kill_incomplete = !is_complete);
    }

    /// Call in place of [`Self::note_kill`] if a pause has prevented the kill. The workload is then
    /// no victim, and a rule may choose it again.
    pub fn note_kill_prevented(&mut self, id: CgroupId) {
        self.entries.entry(id).and_modify(|entry| entry.state = WouldEvict);
    }

    /// Notes what a victim gives back to the pool of `line`, if that is not measured in bytes of RAM.
    pub fn note_pool_relief(&mut self, id: CgroupId, line: u32, relief: Bytes) {
        self.entries.entry(id).and_modify(|entry| entry.pool_relief = Some((line, relief)));
    }

    /// Replaces the permits. Call [`Self::withdraw_the_unjustified`] next.
    pub fn set_permits(&mut self, permits: Permits) {
        self.permits = permits;
    }

    /// Sends no more signals for the evictions that the operator no longer allows. `policy_of` gives
    /// a victim's present policy, or `None` if it is no longer an offline workload.
    pub fn withdraw_the_unjustified(
        &mut self,
        policy_of: impl Fn(&Victim) -> Option<Arc<OfflinePolicy>>,
    ) {
        let under_way =
            |entry: &&mut Entry<Victim>| entry.state != WouldEvict && !entry.is_withdrawn;
        for entry in self.entries.values_mut().filter(under_way) {
            let policy = policy_of(&entry.victim);
            entry.is_withdrawn = !self.permits.allows(entry.eviction.rule, policy.as_deref());
            if entry.is_withdrawn && entry.state == Terminating {
                entry.state = WouldEvict;
            }
        }
    }

    /// Checks each victim that is due, and returns what the caller must do. `look` is also told whether
    /// the victim has been killed. One that outlives its kill by `stuck_after` is stuck.
    pub fn follow(
        &mut self,
        mut look: impl FnMut(CgroupId, &mut Victim, bool) -> Sighting,
        stuck_after: Duration,
        now: Moment,
    ) -> Vec<Step<Victim>> {
        self.refusals.retain(|_, at| now.since(*at) < REFUSAL);
        let (mut steps, mut gone) = (Vec::new(), Vec::new());
        for (&id, entry) in &mut self.entries {
            let is_unhurried = entry.state == Terminating
                || (entry.is_awaiting_platform() && !entry.eviction.is_urgent());
            if is_unhurried && now.since(entry.looked_at) < LOOK_AT_LEAVERS {
                continue;
            }
            entry.looked_at = now;
            let (was_killed, age) = (entry.is_killed(), now.since(entry.since));
            match look(id, &mut entry.victim, was_killed) {
                // The entry stays, so that the victim still counts as evicted once its platform says so.
                Sighting::Empty if entry.is_awaiting_platform() => entry.has_ended = true,
                Sighting::Empty => gone.push((id, entry.may_leave_memory())),
                Sighting::Lingering(left) => {
                    entry.note_usage_after_kill(left, Bytes::ZERO, now);
                }
                Sighting::Populated(usage) if !was_killed => {
                    entry.counted = usage.unwrap_or(entry.counted);
                    if entry.state == Terminating && age >= entry.eviction.grace {
                        entry.enter(Killed, now);
                        steps.push(Step::KillAtDeadline(id));
                    }
                }
                Sighting::Populated(usage) => {
                    let revival = REVIVAL + self.stat_error;
                    if usage.is_some_and(|usage| entry.note_usage_after_kill(usage, revival, now)) {
                        gone.push((id, false));
                        continue;
                    }
                    if entry.is_kill_incomplete && !entry.is_withdrawn {
                        steps.push(Step::KillAgain(id));
                    }
                    if entry.state == Killed && age >= stuck_after {
                        entry.state = Stuck;
                        steps.push(Step::Stuck(id));
                    }
                }
            }
        }
        steps.extend(gone.into_iter().filter_map(|(id, may_leave_memory)| {
            let entry = self.entries.remove(&id)?;
            let was_killed = entry.is_killed();
            Some(Step::Gone { id, victim: entry.victim, was_killed, may_leave_memory })
        }));
        steps
    }
}
