//! Which evictions the operator allows at present.

use std::collections::BTreeSet;

use super::Settings;
use crate::decision::Rule;
use crate::settings::Protect;
use crate::snapshot::OfflinePolicy;

/// What an eviction is checked against when it begins, and again whenever the operator changes
/// something. The default allows nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Permits {
    /// The rules that may evict.
    pub(crate) enforced: BTreeSet<Rule>,
    pub(crate) protect: Protect,
    /// The size and the period of the budget.
    pub(crate) settings: Settings,
}

impl Permits {
    /// Whether `rule` may evict a workload. `policy` is `None` for an online one.
    pub fn allows(&self, rule: Rule, policy: Option<&OfflinePolicy>) -> bool {
        let is_exempt = |policy: &OfflinePolicy| match rule.is_risky() {
            true => policy.never_kill,
            false => self.protect.covers(policy),
        };
        self.enforced.contains(&rule) && policy.is_some_and(|policy| !is_exempt(policy))
    }
}
