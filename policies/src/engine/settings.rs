//! The settings of all rules together, and what follows from them.

use jiff::Timestamp;

use super::NodeFacts;
use crate::contention::{self, WakeLevels};
use crate::decision::Rule;
use crate::eviction::{self, Permits};
use crate::settings::{Enforcement, Memory, Mode, Protect};
use crate::units::{Amount, BitRate, Bytes, Percent};
use crate::{capacity, scratch, taints};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RuleSettings {
    pub memory: Memory,
    pub contention: contention::Settings,
    pub scratch: scratch::Settings,
    pub eviction: eviction::Settings,
    pub protect: Protect,
    pub capacity: capacity::Settings,
    pub taints: taints::Settings,
}

impl RuleSettings {
    /// Makes the rules that may not act at present observe instead, so that they report what they
    /// would have done. The agent's actuators refuse to act too, whatever a rule asks for.
    pub fn restrained(mut self, enforcement: Enforcement) -> Self {
        // Every field is named, so that a new one cannot be forgotten.
        let Self { memory, contention, scratch, eviction: _, protect: _, capacity, taints } =
            &mut self;
        taints.restrain(enforcement);
        if enforcement != Enforcement::Full {
            // The other memory rules never go further than this one.
            memory.mode.stop_enforcing();
            contention.stop_enforcing();
            scratch.mode.stop_enforcing();
        }
        if enforcement == Enforcement::DryRun {
            capacity.mode.stop_enforcing();
        }
        self
    }

    /// How far a rule may go in evicting.
    pub fn mode_of(&self, rule: Rule) -> Mode {
        let (memory, contention) = (&self.memory, &self.contention);
        match rule {
            Rule::Reserve | Rule::Slope | Rule::Overrun | Rule::Reclaim | Rule::Suspect => {
                memory.mode
            }
            Rule::Stall => memory.mode.min(memory.stall.mode),
            Rule::ExtremeKill | Rule::LastResort => memory.mode.min(memory.extreme_kill.mode),
            Rule::Cpu => contention.cpu.mode,
            Rule::Disk => contention.disk.mode,
            Rule::Scratch => self.scratch.mode,
            Rule::StopAll if self.eviction.stop_all => {
                contention.cpu.mode.max(contention.disk.mode)
            }
            Rule::StopAll => Mode::Off,
            Rule::NeedToStop => self.taints.need_to_stop.mode,
        }
    }

    /// The evictions that these settings allow. `is_draining` says whether NeedToStop is set.
    pub fn permits(&self, is_draining: bool) -> Permits {
        let is_enforced = |rule: &Rule| {
            self.mode_of(*rule) == Mode::Enforce && (is_draining || *rule != Rule::NeedToStop)
        };
        Permits {
            enforced: Rule::ALL.into_iter().filter(is_enforced).collect(),
            protect: self.protect.clone(),
            settings: self.eviction.clone(),
        }
    }

    /// The caps that the capacity plans in force put on the network allowance. A plan that is only
    /// observed caps nothing for real.
    pub(super) fn planned_network_caps(&self, node: Option<&NodeFacts>) -> Vec<Amount<BitRate>> {
        let now = node.and_then(|node| Timestamp::from_second(node.unix_seconds).ok());
        let now = now.filter(|_| self.capacity.mode >= self.contention.network.mode);
        let plans = self.capacity.plan.iter();
        plans
            .filter_map(|plan| {
                plan.network.filter(|_| now.is_some_and(|now| plan.is_in_force(now)))
            })
            .collect()
    }

    pub fn wake_levels(&self) -> WakeLevels {
        let mut levels = WakeLevels {
            stall: self.memory.stall.above,
            wait: Percent(f64::INFINITY),
            intake: Bytes(u64::MAX),
        };
        self.contention.lower_wake_levels(&mut levels);
        levels
    }
}
