//! The rules that throttle offline work when it competes with online work for a resource.
//!
//! To add a rule, write a module whose `State` implements [`ContentionRule`] and whose `Settings`
//! has a `mode`, and name it in the list at the end of this file. The compiler then points out
//! whatever else it needs. A pause, a dry run, recordings, capacity and taints follow from the list.

mod blame;
pub mod cache;
pub mod cpu;
pub mod disk;
pub mod network;

use serde::{Deserialize, Serialize};

use crate::decision::{Eviction, Figures};
use crate::eviction::EvictionContext;
use crate::interval::Interval;
use crate::memory::stall;
use crate::settings::Mode;
use crate::throttle::{Notice, Outcome, Throttle};
use crate::units::{Amount, BitRate, Bytes, Percent};

/// Implemented by the state that a rule keeps between ticks.
pub(crate) trait ContentionRule: Default {
    type Settings;
    const INFO: RuleInfo;

    fn step(&mut self, settings: &Self::Settings, input: &ContentionInput<'_>) -> Outcome;

    /// Lowers the levels of activity at which an idle agent wakes up to what this rule needs.
    fn lower_wake_levels(settings: &Self::Settings, levels: &mut WakeLevels);

    /// Says what online work suffered. Returns `None` if another rule made these figures.
    fn describe_harm(harmed: &str, figures: &Figures) -> Option<String>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RuleInfo {
    /// The name of the rule's table in the configuration.
    pub name: &'static str,
    /// Decides which capacity falls when the rule finds harm, and which taint is set if it gives up.
    pub resource: Resource,
    pub controller: Option<Controller>,
    /// Whether the rule can judge the long interval that ends an idle spell. Over so long a time, a
    /// short peak looks like lasting harm.
    pub judges_idle_spells: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resource {
    Cpu,
    Memory,
    Disk,
    Network,
}

/// A cgroup controller that must be enabled for a rule to work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Controller {
    pub name: &'static str,
    /// Whether online work needs the controller too, so that its use can be measured separately.
    pub is_for_all_work: bool,
}

pub(crate) struct ContentionInput<'a> {
    pub interval: &'a Interval<'a>,
    pub context: &'a EvictionContext<'a>,
    pub memory: &'a cache::Memory,
    /// The caps that the capacity plans in force put on the network allowance.
    pub network_caps: &'a [Amount<BitRate>],
}

/// The rates above which some rule could act, so that the agent must measure the node.
#[derive(Clone, Copy, Debug)]
pub struct WakeLevels {
    /// The share of its time that online work stalls on memory.
    pub stall: Percent,
    /// The share of its time that online work waits for a CPU behind offline work.
    pub wait: Percent,
    /// The memory that offline work takes in each second.
    pub intake: Bytes,
}

/// What the rules have decided in one tick, other than which limits they want.
#[derive(Default)]
pub struct TickDecisions {
    /// Each notice comes with the mode of the rule that made it.
    pub notices: Vec<(Notice, Mode)>,
    pub evictions: Vec<Eviction>,
}

/// One rule's state, with its latest outcome and the mode that both belong to.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Slot<State> {
    state: State,
    mode: Option<Mode>,
    #[serde(skip)]
    pub outcome: Outcome,
}

impl<State> Slot<State> {
    /// The throttles to put in force, given that the rule's mode is now `mode`.
    pub fn enforced(&self, mode: Mode) -> &[Throttle] {
        if self.enforces(mode) { &self.outcome.throttles } else { &[] }
    }

    pub(crate) fn state(&self) -> &State {
        &self.state
    }

    fn enforces(&self, mode: Mode) -> bool {
        mode == Mode::Enforce && self.mode == Some(mode)
    }
}

fn step<Rule: ContentionRule>(
    slot: &mut Slot<Rule>,
    mode: Mode,
    settings: &Rule::Settings,
    input: &ContentionInput<'_>,
    decisions: &mut TickDecisions,
) {
    if input.interval.after.ends_rest && !Rule::INFO.judges_idle_spells {
        return;
    }
    // What a rule has only observed is no basis for enforcing, so a new mode starts afresh.
    if slot.mode.replace(mode) != Some(mode) {
        slot.state = Rule::default();
    }
    slot.outcome = slot.state.step(settings, input);
    decisions.notices.extend(slot.outcome.notices.drain(..).map(|notice| (notice, mode)));
    decisions.evictions.append(&mut slot.outcome.evictions);
}

impl TickRules {
    /// Whether no rule has a throttle, enforced or only observed. The network allowance does not
    /// count, since it is always there.
    pub fn is_idle(&self) -> bool {
        self.outcomes().all(|(_, it)| it.throttles.is_empty() && it.for_newborns.is_empty())
            && self.cpu.outcome.shared.is_empty()
    }

    /// Gives the CPU rule a report that cannot wait for its next step, and returns its notices.
    pub(crate) fn on_long_waits(
        &mut self,
        settings: &cpu::Settings,
        waits: &cpu::LongWaits,
    ) -> Vec<(Notice, Mode)> {
        let Slot { state, mode, outcome } = &mut self.cpu;
        if *mode == Some(settings.mode) {
            state.on_long_waits(settings, waits, outcome);
        }
        outcome.notices.drain(..).map(|notice| (notice, settings.mode)).collect()
    }

    /// Whether online work has just been found harmed for want of `resource`.
    pub(crate) fn finds_harm(&self, resource: Resource) -> bool {
        self.outcomes().any(|(rule, outcome)| rule.resource == resource && outcome.harm)
    }

    /// Whether a rule for `resource` has found that neither throttling nor evicting helps.
    pub(crate) fn has_given_up(&self, resource: Resource) -> bool {
        self.outcomes().any(|(rule, outcome)| rule.resource == resource && outcome.unrelieved)
    }
}

impl Settings {
    /// Each rule's name and mode.
    pub fn modes(&self) -> impl Iterator<Item = (&'static str, Mode)> {
        self.rules().map(|(rule, mode)| (rule.name, mode))
    }

    /// The controllers that the enforcing rules need.
    pub fn controllers(&self) -> impl Iterator<Item = Controller> {
        self.rules().filter_map(|(rule, mode)| rule.controller.filter(|_| mode == Mode::Enforce))
    }
}

/// Makes the types and the functions that name every rule.
macro_rules! contention_rules {
    ($($rule:ident),+ $(,)?) => {
        /// The settings of each contention rule.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Settings {
            $(pub $rule: $rule::Settings,)+
        }

        impl Settings {
            fn rules(&self) -> impl Iterator<Item = (RuleInfo, Mode)> {
                [$(($rule::State::INFO, self.$rule.mode)),+].into_iter()
            }

            pub(crate) fn stop_enforcing(&mut self) {
                $(self.$rule.mode.stop_enforcing();)+
            }

            pub(crate) fn lower_wake_levels(&self, levels: &mut WakeLevels) {
                $($rule::State::lower_wake_levels(&self.$rule, levels);)+
            }
        }

        /// The state of the rules that compare one snapshot with the next. Recordings store it.
        #[derive(Clone, Default, Serialize, Deserialize)]
        #[serde(default)]
        pub struct TickRules {
            pub(crate) stall: stall::State,
            $(pub $rule: Slot<$rule::State>,)+
        }

        impl TickRules {
            pub(crate) fn step_contention(
                &mut self,
                settings: &Settings,
                input: &ContentionInput<'_>,
                decisions: &mut TickDecisions,
            ) {
                $(step(&mut self.$rule, settings.$rule.mode, &settings.$rule, input, decisions);)+
            }

            fn outcomes(&self) -> impl Iterator<Item = (RuleInfo, &Outcome)> {
                [$(($rule::State::INFO, &self.$rule.outcome)),+].into_iter()
            }

            /// The latest outcome of each rule that enforces.
            pub(crate) fn enforced(&self, settings: &Settings) -> impl Iterator<Item = &Outcome> {
                [$(self.$rule.enforces(settings.$rule.mode).then_some(&self.$rule.outcome)),+]
                    .into_iter()
                    .flatten()
            }
        }

        /// Says what online work suffered, in the words of the rule that made these figures.
        pub fn describe_harm(figures: &Figures) -> String {
            let harmed = figures.harmed_workload.as_ref().map_or("online work", |name| name.as_str());
            None$(.or_else(|| $rule::State::describe_harm(harmed, figures)))+
                .unwrap_or_else(|| format!("{harmed} was harmed"))
        }
    };
}

contention_rules![cpu, disk, cache, network];
