//! What happens to the node by chance: its work, its operator, and crashes of the agent.

use std::sync::Arc;

use fastrand::Rng;
use levee_policies::snapshot::{OfflinePolicy, Workload};
use levee_policies::taints::{Cause, Taint};
use levee_policies::units::{Bytes, CgroupId, Moment, Span};

use crate::agent::{Agent, Bug};
use crate::node::{Cgroup, CpuUse, LogEntry, Nature, Node, Platform, TOTAL};

const MOST_WORKLOADS: usize = 10;

/// A node with two services and some jobs, which may be past its reserve already.
pub fn new_node(random: &mut Rng) -> Node {
    let mut node = Node { now: Moment(1_000_000_000_000), ..Node::default() };
    // The slow rules are made quick enough to run their whole course within one history.
    let (cpu, eviction) = (&mut node.settings.contention.cpu, &mut node.settings.eviction);
    (cpu.lasting, cpu.ease_every) = (Span::secs(1), Span::secs(1));
    (eviction.grace, eviction.breaches, eviction.budget) = (Span::secs(4), 2, 2);
    node.settings.taints.need_to_stop.drain = Span::secs(3);
    for index in 0..random.usize(4..9) {
        let size = Bytes::mib(random.u64(20..900)).min((TOTAL - node.used()).times(0.7));
        add_workload(random, &mut node, index >= 2, size);
    }
    node
}

fn add_workload<'a>(
    random: &mut Rng,
    node: &'a mut Node,
    is_offline: bool,
    size: Bytes,
) -> &'a mut Cgroup {
    let mut one_in = |count: u32| random.u32(..count) == 0;
    let policy = OfflinePolicy {
        priority: i32::from(one_in(3)),
        protected: one_in(5),
        never_hold: one_in(10),
        never_kill: one_in(15),
        ..OfflinePolicy::default()
    };
    let nature = Nature {
        cpu: match is_offline {
            true if one_in(6) => CpuUse::Heavy,
            true if one_in(6) => CpuUse::Blocking,
            false if one_in(3) => CpuUse::AtOwnQuota,
            _ => CpuUse::Light,
        },
        ignores_sigterm: one_in(2),
        is_unkillable: one_in(8),
        has_unreadable_memory: one_in(12),
        refuses_limits: one_in(6),
        platform: [None, Some(Platform::Agrees), Some(Platform::Refuses), Some(Platform::Hangs)]
            [random.usize(..4)],
    };
    node.last_id += 1;
    let (id, name) = (CgroupId(node.last_id), format!("workload-{}", node.last_id).into());
    let workload = Workload { id, name, offline: is_offline.then(|| Arc::new(policy)) };
    node.cgroups.entry(id).or_insert(Cgroup::new(workload, nature, size))
}

fn resize(random: &mut Rng, cgroup: &mut Cgroup, largest_mib: u64) {
    cgroup.wanted_size = Bytes::mib(random.u64(10..largest_mib));
    cgroup.growth = Bytes::mib(random.u64(5..200));
}

/// Makes at most one thing happen. The numbers are chances in a thousand steps.
pub fn disturb(random: &mut Rng, node: &mut Node, agent: &mut Option<Agent>, bug: Option<Bug>) {
    let (dice, count) = (random.u32(..1000), node.cgroups.len());
    let Some(cgroup) = node.cgroups.values_mut().nth(random.usize(..count.max(1))) else { return };
    match dice {
        0..40 if count < MOST_WORKLOADS => {
            let job = add_workload(random, node, true, Bytes::ZERO);
            resize(random, job, 900);
        }
        40..50 if cgroup.is_offline() => resize(random, cgroup, 4000),
        50..90 if !cgroup.is_offline() => resize(random, cgroup, 2000),
        90..105 if cgroup.is_offline() && cgroup.held_since.is_none() => cgroup.is_ending = true,
        105..110 if agent.is_some() => {
            *agent = None;
            node.log.push(LogEntry::Crash);
        }
        110..130 => {
            operate(random, node);
            if let Some(agent) = agent {
                agent.on_operator_change(node);
            }
        }
        130..400 if agent.is_none() => *agent = Some(Agent::start(node, bug)),
        _ => {}
    }
}

/// An operator pauses or resumes the agent, begins or ends a drain, or makes a job online.
fn operate(random: &mut Rng, node: &mut Node) {
    let checkpoint = &mut node.checkpoint;
    match random.u32(..10) {
        _ if std::mem::take(&mut checkpoint.is_paused) => {}
        _ if checkpoint.taints.remove(&Taint::NeedToStop).is_some() => {}
        0 => checkpoint.is_paused = true,
        1 => {
            checkpoint.taints.insert(Taint::NeedToStop, Cause::Operator);
            checkpoint.draining_since = node.now;
        }
        2..5 => {
            let id = random.choice(Vec::from_iter(node.offline().map(|job| job.workload.id)));
            if let Some(job) = id.and_then(|id| node.cgroups.get_mut(&id)) {
                job.workload.offline = None;
            }
        }
        _ => {}
    }
}
