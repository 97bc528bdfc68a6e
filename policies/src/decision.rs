//! What the rules decide. Each decision carries its own explanation.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::settings::Mode;
use crate::snapshot::{Candidate, Inodes, Limit, Pool, Volume};
use crate::units::{BitRate, Bytes, Name, Percent};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// The reserve was reached.
    Reserve,
    /// The reserve would be reached before anything else could stop the growth.
    Slope,
    /// Online work stalled while the victim grew.
    Stall,
    /// The victim went on allocating through its hold.
    Overrun,
    ExtremeKill,
    /// The probe killed an overrunning process before the reflex could act.
    LastResort,
    /// Online work went on waiting behind the victim, although its quota was at the floor.
    Cpu,
    /// Online IO went on queueing behind the victim's, although its disk cap was at the floor.
    Disk,
    /// The victim used most of a scratch disk that was nearly full.
    Scratch,
    /// Evictions brought no relief, and the operator allows stopping all offline work.
    StopAll,
    /// An operator asked, and the drain period is over.
    NeedToStop,
    /// The kernel failed to reclaim memory while the victim grew, although there seemed to be headroom.
    Reclaim,
    /// Memory that no cgroup is charged for kept growing, and the victim was the likeliest to be
    /// allocating it.
    Suspect,
}

impl Rule {
    pub const ALL: [Self; 13] = [
        Self::Reserve,
        Self::Slope,
        Self::Stall,
        Self::Overrun,
        Self::ExtremeKill,
        Self::LastResort,
        Self::Cpu,
        Self::Disk,
        Self::Scratch,
        Self::StopAll,
        Self::NeedToStop,
        Self::Reclaim,
        Self::Suspect,
    ];

    /// What kind of need the rule answers, which decides how its evictions are carried out.
    pub(crate) fn urgency(self) -> Urgency {
        match self {
            Self::Reserve
            | Self::Slope
            | Self::Stall
            | Self::Overrun
            | Self::ExtremeKill
            | Self::LastResort
            | Self::Reclaim
            | Self::Suspect => Urgency::MemoryEmergency,
            Self::Cpu | Self::Disk | Self::Scratch => Urgency::Budgeted,
            Self::StopAll | Self::NeedToStop => Urgency::OperatorsChoice,
        }
    }

    /// Whether the rule's evictions are ExtremeKills.
    pub fn is_extreme(self) -> bool {
        matches!(self, Self::ExtremeKill | Self::LastResort)
    }

    /// Whether the rule may evict a protected workload.
    pub fn is_risky(self) -> bool {
        self.is_extreme() || self.urgency() == Urgency::OperatorsChoice
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// The victim is killed at once, and no budget applies.
    MemoryEmergency,
    /// The victim is asked to leave, if the eviction budget allows.
    Budgeted,
    /// The victim is asked to leave because an operator has called for that. No budget applies.
    OperatorsChoice,
}

impl Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug)]
pub struct Eviction {
    pub victim: Candidate,
    pub rule: Rule,
    /// Whether the eviction is only reported (`Observe`) or carried out (`Enforce`). It is never `Off`.
    pub mode: Mode,
    /// How long the victim has to exit by itself. Zero means that it is killed at once.
    pub grace: Duration,
    pub case: Arc<Case>,
}

impl Eviction {
    /// Whether the eviction answers a memory emergency.
    pub fn is_urgent(&self) -> bool {
        self.rule.urgency() == Urgency::MemoryEmergency
    }

    /// Whether the eviction counts against the eviction budget.
    pub(crate) fn is_budgeted(&self) -> bool {
        self.rule.urgency() == Urgency::Budgeted && self.mode == Mode::Enforce
    }

    /// Whether the victim is really killed, with no grace period.
    pub fn kills_at_once(&self) -> bool {
        self.mode == Mode::Enforce && self.grace.is_zero()
    }

    /// Whether the victim's own growth caused a shortage of memory.
    pub fn is_for_own_growth(&self) -> bool {
        self.victim.culprit
            || matches!(self.rule, Rule::Stall | Rule::Overrun | Rule::LastResort | Rule::Reclaim)
    }

    /// Whether the victim's platform can be asked first. A victim that is being killed for
    /// overrunning its hold cannot wait, nor can any victim once reclaim fails.
    pub fn can_wait(&self) -> bool {
        let is_out_of_hand = match self.rule {
            Rule::Overrun | Rule::LastResort | Rule::Reclaim => true,
            rule => rule.is_extreme() && self.victim.overrunning,
        };
        self.mode == Mode::Enforce && !is_out_of_hand
    }

    /// Whether the eviction goes ahead even if the platform refuses. It does in a memory emergency,
    /// when the victim is the cause or has been chosen again because no other will do.
    pub fn insists(&self) -> bool {
        let others_may_do = matches!(self.rule, Rule::Reserve | Rule::Slope | Rule::Suspect)
            && !self.victim.culprit
            && !self.victim.refused;
        self.is_urgent() && !others_may_do
    }
}

/// The grounds for a decision.
#[derive(Clone, Debug, Default)]
pub struct Case {
    pub figures: Figures,
    pub candidates: Vec<Considered>,
}

/// The measurements behind a decision. Each rule fills in those that it used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Figures {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<Pool>,
    /// The memory that evictions had to free.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needed_bytes: Option<Bytes>,
    /// The memory that was on its way back from earlier victims.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub returning_bytes: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub falling_bytes_per_second: Option<Bytes>,
    /// How far ahead of the reserve growing work was frozen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lead_bytes: Option<Bytes>,
    /// The memory that has been taken since earlier evictions with no cgroup being charged for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unaccounted_bytes: Option<Bytes>,
    /// A victim whose own growth caused the shortage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grown_workload: Option<Name>,
    /// The job of a victim that caused the shortage, if that job has lately been evicted for the
    /// same reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat_offender: Option<Name>,
    /// The memory that a victim left behind when it exited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_bytes: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled_workload: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled_percent: Option<Percent>,
    /// The online workload that waited, refaulted or saw the latency.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub harmed_workload: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waited_percent: Option<Percent>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refaulted_bytes_per_second: Option<Bytes>,
    /// The harmed workload's page cache. `free_bytes` is the free memory that a reader could use
    /// before pushing that cache out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached_bytes: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_bytes: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Volume>,
    /// The space that the victim's job used on `volume`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scratch_bytes: Option<Bytes>,
    /// The volume's inodes, if they are what ran out. `scratch_inodes` is how many the victim's job used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inodes: Option<Inodes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scratch_inodes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
    /// Whether the job has had the limit since it started, because of harm that earlier jobs did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherited: Option<bool>,
    /// The work that each listed candidate had done, in seconds, if they were ranked by that.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub work_done: BTreeMap<Name, f64>,
    /// The workload whose growth led to the shortage, if that was not the victim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grower: Option<Grower>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<JobFacts>,
    /// More than one in a hundred of the harmed workload's waits behind offline work were longer than this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tail_wait_seconds: Option<f64>,
    /// A busy service with CPUs of its own, whose cores and NUMA nodes offline work is kept off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dedicated_workload: Option<Name>,
    /// The most cores that online work has lately used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub online_peak_cores: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link_bits_per_second: Option<BitRate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub online_bits_per_second: Option<BitRate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offline_bits_per_second: Option<BitRate>,
    /// The cap that the configuration or a capacity plan puts on the network allowance.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cap_bits_per_second: Option<BitRate>,
}

/// A workload that has grown, by how much, and in what time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grower {
    pub name: Name,
    pub grown_bytes: Bytes,
    pub within_seconds: f64,
}

/// What tells a person which job was acted on, and what it had done.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobFacts {
    /// The start of the command line of the job's oldest process, if that was read in time.
    pub command: Option<Name>,
    pub uid: Option<u32>,
    pub age_seconds: f64,
    pub cpu_seconds: f64,
}

/// One offline workload that a rule weighed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Considered {
    pub name: Name,
    pub priority: i32,
    pub relief_bytes: Option<Bytes>,
    /// The workload's share of the shortage, for any resource other than memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share_percent: Option<Percent>,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Chosen,
    NotNeeded,
    WouldNotHelp,
    Protected,
    NeverKill,
    Unmeasured,
    Refused,
}

impl Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Chosen => "chosen",
            Self::NotNeeded => "not needed",
            Self::WouldNotHelp => "would not help",
            Self::Protected => "protected",
            Self::NeverKill => "may never be killed",
            Self::Unmeasured => "its memory cannot be read",
            Self::Refused => "its platform refused",
        })
    }
}
