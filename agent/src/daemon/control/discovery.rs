//! Finding workloads, and arming them so that they can be held. The journal is written first, and
//! then the probes' marks are set.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use levee_policies::settings::{self, Mode};
use levee_policies::units::{CgroupId, Moment};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use tracing::warn;

use crate::act::gate::Gate;
use crate::act::journal::Journal;
use crate::cgroup::Cgroup;
use crate::cgroup::numa::NumaNodes;
use crate::model::roster::Roster;
use crate::model::scope::{Allowance, Scope};
use crate::model::survey::{HostLimit, Survey};
use crate::observe::host::has_strict_overcommit;
use crate::observe::probes::{Marks, Permits};
use crate::platform::Platforms;
use crate::sys;

/// The longest time between scans. A few changes raise no event, such as processes starting and exiting.
const RESCAN: Duration = Duration::from_secs(10);
/// The most levels of new cgroups that one scan follows.
const MAX_RESURVEYS: usize = 3;
const CHANGES: AddWatchFlags =
    AddWatchFlags::IN_CREATE.union(AddWatchFlags::IN_DELETE).union(AddWatchFlags::IN_MODIFY);

/// Whether, and how far, the probe may act.
pub struct Arming {
    pub gate: Gate,
    /// `None` in a dry run, where there is nothing to undo.
    pub journal: Option<Journal>,
    pub memory: settings::Memory,
}

pub struct Discovery {
    pub root: Arc<Cgroup>,
    pub roster: Arc<Roster>,
    /// The warnings that still apply. Each is logged when it first appears.
    pub warnings: BTreeSet<String>,
    /// Becomes readable when a cgroup that may contain workloads has changed.
    pub changes: Arc<Inotify>,
    /// The time of the last scan, or `None` if the next tick must scan.
    scanned_at: Option<Moment>,
    watches: HashMap<CgroupId, (WatchDescriptor, AddWatchFlags)>,
    /// The latest survey, without its workloads and warnings.
    pub survey: Survey,
    pub platforms: Platforms,
    pub arming: Arming,
    /// Each set of NUMA nodes that a service is bound to.
    pub numa_bindings: BTreeSet<NumaNodes>,
}

impl Discovery {
    pub fn new(root: Arc<Cgroup>, platforms: Platforms, arming: Arming) -> Result<Self> {
        let changes = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
            .context("cannot watch for new cgroups: raise fs.inotify.max_user_instances")?;
        let (changes, (roster, warnings, watches, survey)) =
            (Arc::new(changes), Default::default());
        Ok(Self {
            root,
            roster,
            warnings,
            changes,
            scanned_at: None,
            watches,
            survey,
            platforms,
            arming,
            numa_bindings: BTreeSet::new(),
        })
    }

    /// Drains the inotify events, and returns whether a cgroup may have been created. Any other
    /// change can wait for the next tick.
    pub fn has_new_cgroups(&mut self) -> bool {
        let birth = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_Q_OVERFLOW;
        let events = std::iter::from_fn(|| self.changes.read_events().ok()).flatten();
        let births = events.filter(|event| event.mask.intersects(birth)).count();
        self.scanned_at = None;
        births > 0
    }

    /// Whether nothing is known to have changed since the last scan, and any change will raise an event.
    pub fn is_settled(&self) -> bool {
        self.scanned_at.is_some()
    }

    pub fn is_due(&self) -> bool {
        self.scanned_at.is_none_or(|at| sys::now().since(at) >= RESCAN)
    }

    pub fn scan(&mut self, allowance: Allowance, marks: Option<&mut Marks>) {
        self.scanned_at = Some(sys::now());
        let mut survey = self.platforms.survey(&self.root);
        // A cgroup that was created before its parent was watched raised no event, so survey again.
        for _ in 0..MAX_RESURVEYS {
            if !self.watch(&survey) {
                break;
            }
            survey = self.platforms.survey(&self.root);
        }
        let scope = Scope::of(&self.root, allowance);
        if scope.as_ref().is_some_and(|scope| !scope.has_size()) {
            survey.not_ready =
                Some("the scope has no size: give it a memory limit, or use `levee allow`".into());
        }
        if scope.is_none() {
            survey.host_limits.extend(has_strict_overcommit().then_some(HostLimit::Commit));
            survey.host_limits.extend(self.numa_bindings.iter().cloned().map(HostLimit::Numa));
        }
        let mut roster = Roster::new(&mut survey, scope, &self.roster);
        let mut warnings: BTreeSet<_> =
            survey.warnings.drain(..).chain(survey.refusals.drain(..)).collect();
        warnings.extend(self.arm(&mut roster, marks).into_iter().map(|error| format!("{error:#}")));
        // The cause of a warning may go away without an event, so scan again at the next tick.
        self.scanned_at.take_if(|_| !warnings.is_empty() || !self.platforms.report_every_change());
        for warning in warnings.difference(&self.warnings) {
            warn!("{warning}");
        }
        (self.roster, self.warnings) = (Arc::new(roster), warnings);
        let in_full = |it: &String| self.root.full_path().join(it).to_string_lossy().into_owned();
        survey.entrances = survey.entrances.iter().map(in_full).collect();
        self.survey = survey;
    }

    fn arm(&mut self, roster: &mut Roster, marks: Option<&mut Marks>) -> Vec<anyhow::Error> {
        let Arming { gate, journal, memory } = &mut self.arming;
        let enforces = gate.is_open() && memory.mode == Mode::Enforce;
        let cgroups: Vec<_> = roster.offline_tops().filter(|_| enforces).map(|it| &**it).collect();
        let recorded = journal.as_mut().map_or(Ok(()), |journal| journal.record(&cgroups));
        let is_covered =
            |id: &CgroupId| journal.as_ref().is_some_and(|journal| journal.covers(*id));
        roster.journalled = cgroups.iter().map(|cgroup| cgroup.id()).filter(is_covered).collect();
        let permits = Permits {
            // With no journal the probe cannot signal, and the marks only say what it would hold.
            may_hold: &|id| journal.is_none() || roster.journalled.contains(&id),
            extreme_kill: memory.extreme_kill.mode,
            oom_priority: enforces && memory.oom_priority,
        };
        let marked = marks.map_or(Ok(()), |marks| marks.apply(roster, &permits));
        let recorded = recorded.context("new offline work can be evicted but not held");
        [recorded, marked].into_iter().filter_map(Result::err).collect()
    }

    /// Watches exactly the cgroups that the survey depends on, and returns whether any watch is new.
    /// A cgroup that cannot be watched is still scanned each second.
    fn watch(&mut self, survey: &Survey) -> bool {
        let parents = survey.branches.iter().chain(survey.roots.iter().map(|root| &root.cgroup));
        let others = survey.watched.iter().map(|cgroup| (cgroup, AddWatchFlags::IN_CREATE));
        let mut stale = std::mem::take(&mut self.watches);
        let mut any_new = false;
        for (cgroup, events) in parents.map(|cgroup| (cgroup, CHANGES)).chain(others) {
            if self.watches.contains_key(&cgroup.id()) {
                continue;
            }
            let known = stale.remove(&cgroup.id()).filter(|(_, watched)| *watched == events);
            let watch = known.or_else(|| {
                let watch = self.changes.add_watch(&cgroup.handle_path(), events).ok();
                self.scanned_at.take_if(|_| watch.is_none());
                any_new |= watch.is_some();
                Some((watch?, events))
            });
            self.watches.extend(watch.map(|watch| (cgroup.id(), watch)));
        }
        for (watch, _) in stale.into_values() {
            let _ = self.changes.rm_watch(watch);
        }
        any_new
    }
}
