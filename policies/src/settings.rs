//! How settings are parsed, and the settings of the memory rules. Other rules keep theirs in their
//! own modules.
//!
//! Every field has a default, so a file states only what it changes.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::snapshot::OfflinePolicy;
use crate::units::{Amount, Bytes, Percent, Span};

/// Deserializes a setting from a string or a number, through its `FromStr`.
pub fn parsed<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    struct Text<T>(PhantomData<T>);

    impl<T: FromStr<Err: Display>> Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a value in quotes, with its unit if it has one")
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }

        fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    deserializer.deserialize_any(Text(PhantomData))
}

/// Deserializes an optional setting through [`parsed`].
pub fn parsed_some<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    parsed(deserializer).map(Some)
}

/// The choice that `text` names, in any letter case and with or without `-` and `_`.
pub fn one_of<T: Copy, const N: usize>(
    all: [T; N],
    name: impl Fn(&T) -> String,
    text: &str,
) -> Result<T, String> {
    let bare = |word: &str| word.trim().replace(['-', '_'], "").to_ascii_lowercase();
    let found = all.into_iter().find(|choice| bare(&name(choice)) == bare(text));
    found.ok_or_else(|| format!("{text:?} is not one of {:?}", all.each_ref().map(name)))
}

/// A setting that conflicts with another: its key within its table, and the reason.
pub type Conflict = (&'static str, String);

/// How far a rule may go. The order is that of increasing power.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    Off,
    /// Decide and report, but change nothing.
    Observe,
    Enforce,
}

/// Whether the operator lets the agent act at present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Enforcement {
    /// Each rule goes as far as its [`Mode`] allows.
    Full,
    /// No workload is held, throttled or evicted. Taints and capacity still follow their rules.
    Paused,
    /// Nothing at all is changed.
    DryRun,
}

impl Enforcement {
    pub fn new(is_dry_run: bool, is_paused: bool) -> Self {
        match (is_dry_run, is_paused) {
            (true, _) => Self::DryRun,
            (false, true) => Self::Paused,
            (false, false) => Self::Full,
        }
    }
}

impl Mode {
    /// Turns `Enforce` into `Observe`.
    pub(crate) fn stop_enforcing(&mut self) {
        *self = Self::Observe.min(*self);
    }
}

impl Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of([Self::Off, Self::Observe, Self::Enforce], Self::to_string, text)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Memory {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// The available memory that offline work may not take: a size, or a share of total memory.
    #[serde(deserialize_with = "parsed_some")]
    pub reserve: Option<Amount>,
    /// The least that evictions must give back when they cannot cover the deficit: a size, or a
    /// share of the reserve.
    #[serde(deserialize_with = "parsed")]
    pub min_relief: Amount,
    #[serde(deserialize_with = "parsed")]
    pub max_hold: Span,
    /// How long a victim is expected to take to begin returning its memory.
    #[serde(deserialize_with = "parsed")]
    pub return_time: Span,
    /// How long a victim's memory counts as on its way back.
    #[serde(deserialize_with = "parsed")]
    pub return_deadline: Span,
    /// Whether offline processes get the highest `oom_score_adj`, so that the kernel's OOM killer
    /// picks them first.
    pub oom_priority: bool,
    /// Whether offline work's page cache is reclaimed before free memory runs out.
    pub reclaim_cache: bool,
    #[serde(deserialize_with = "parsed")]
    pub victim_order: VictimOrder,
    pub parking: Parking,
    pub extreme_kill: ExtremeKill,
    pub drop_off: DropOff,
    pub stall: Stall,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            reserve: None,
            min_relief: Amount::Share(Percent(25.0)),
            max_hold: Span::secs(2),
            return_time: Span::millis(100),
            return_deadline: Span::secs(10),
            oom_priority: true,
            reclaim_cache: true,
            victim_order: VictimOrder::LeastWork,
            parking: Parking::default(),
            extreme_kill: ExtremeKill::default(),
            drop_off: DropOff::default(),
            stall: Stall::default(),
        }
    }
}

impl Memory {
    pub fn node_reserve(&self, total: Bytes) -> Bytes {
        self.reserve.map_or(Percent(5.0).of(total).max(Bytes::mib(256)), |set| set.of(total))
    }

    /// Returns the reserve of a limit that online and offline work share. It is capped at a third
    /// of the limit, since a reserve that suits the node could be more than a small limit holds.
    pub fn shared_reserve(&self, limit: Bytes) -> Bytes {
        self.node_reserve(limit).min(Bytes(limit.0 / 3))
    }
}

/// Which of several workloads of equal priority is evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VictimOrder {
    /// The one that frees most memory for each second of work that is lost.
    LeastWork,
    Largest,
}

impl FromStr for VictimOrder {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = |order: &Self| match order {
            Self::LeastWork => "least-work".into(),
            Self::Largest => "largest".into(),
        };
        one_of([Self::LeastWork, Self::Largest], name, text)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Parking {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// The longest that a growing job waits for memory.
    #[serde(deserialize_with = "parsed")]
    pub max_wait: Span,
    /// The longest that a job stays paged out.
    #[serde(deserialize_with = "parsed")]
    pub max_paged_out: Span,
}

impl Default for Parking {
    fn default() -> Self {
        Self { mode: Mode::Enforce, max_wait: Span::secs(30), max_paged_out: Span::secs(600) }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExtremeKill {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// The danger level, as how much of the reserve is gone: a size, or a share of the reserve.
    #[serde(deserialize_with = "parsed")]
    pub danger: Amount,
}

impl Default for ExtremeKill {
    fn default() -> Self {
        Self { mode: Mode::Enforce, danger: Amount::Share(Percent(10.0)) }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DropOff {
    /// Headroom that will be gone within this time is a DropOff.
    #[serde(deserialize_with = "parsed")]
    pub horizon: Span,
    /// Use at or above this share of memory is a DropOff.
    #[serde(deserialize_with = "parsed")]
    pub high_use: Percent,
    #[serde(deserialize_with = "parsed")]
    pub clear_after: Span,
}

impl Default for DropOff {
    fn default() -> Self {
        Self { horizon: Span::secs(10), high_use: Percent(90.0), clear_after: Span::secs(30) }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stall {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// The share of its time that an online workload may spend stalled on memory.
    #[serde(deserialize_with = "parsed")]
    pub above: Percent,
    #[serde(deserialize_with = "parsed")]
    pub lasting: Span,
    /// How much an offline workload must have grown during the stalls to be evicted.
    #[serde(deserialize_with = "parsed")]
    pub min_growth: Bytes,
    /// How much the offline workloads that grew must have grown in total: a size, or a share of memory.
    #[serde(deserialize_with = "parsed")]
    pub min_total_growth: Amount,
}

impl Default for Stall {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            above: Percent(10.0),
            lasting: Span::secs(3),
            min_growth: Bytes::mib(16),
            min_total_growth: Amount::Share(Percent(0.5)),
        }
    }
}

/// Which offline workloads ordinary eviction skips.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Protect {
    pub min_priority: Option<i32>,
    pub queue: Vec<ProtectedQueue>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProtectedQueue {
    pub name: String,
    /// The lowest priority that is protected in this queue. If it is not set, the whole queue is protected.
    pub min_priority: Option<i32>,
}

impl ProtectedQueue {
    /// Whether this entry matches `queue`. Queues may nest, as in `root.etl.daily`, and a scheduler
    /// may give only the last name.
    fn names(&self, queue: &str) -> bool {
        let [ours, theirs] = [&self.name, queue].map(|it| it.split('.').collect::<Vec<_>>());
        let below_root = theirs.strip_prefix(&["root"]).unwrap_or(&theirs);
        theirs.starts_with(&ours)
            || below_root.starts_with(&ours)
            || (theirs.len() == 1 && ours.ends_with(&theirs))
    }
}

impl Protect {
    pub fn covers(&self, policy: &OfflinePolicy) -> bool {
        policy.protected
            || policy.never_kill
            || self.min_priority.is_some_and(|least| policy.priority >= least)
            || self.queue.iter().any(|queue| {
                policy.queue.as_deref().is_some_and(|own| queue.names(own))
                    && queue.min_priority.is_none_or(|least| policy.priority >= least)
            })
    }
}
