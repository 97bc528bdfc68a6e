//! The probes: where each attaches, what it needs, and what it falls back on.

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
use aya::programs::{CgroupAttachMode, CgroupSkbAttachType, Program, ProgramError};
use aya::{Btf, Ebpf};
use levee_common::Fact::{self, *};
use levee_common::Source;

use super::facts::Facts;
use crate::cgroup::Cgroup;
use crate::model::config::{ProbeChoice, ProbeSettings};
use crate::model::status::{Mechanism, Probe};

/// A place where a probe attaches. Each variant holds the stem of its programs' names, and the name
/// of the kernel function or tracepoint.
#[derive(Clone, Copy)]
enum Hook {
    Function(&'static str, &'static str),
    Tracepoint(&'static str, &'static str),
    /// The packets of the node's cgroup, in the direction that the second name gives.
    Packets(&'static str, &'static str),
}

const PLACING: &[Fact] =
    &[TaskCgroups, CssSetCgroup, CgroupNode, CgroupParentCss, CssCgroup, NodeId, CssSetSubsystems];

impl Probe {
    pub const ALL: [Self; 6] =
        [Self::Memory, Self::Stall, Self::Load, Self::Disk, Self::Oom, Self::Network];

    /// Returns the probe's hooks in the order of attaching. The hook for the end of an event comes
    /// before the one for its start.
    fn hooks(self) -> &'static [Hook] {
        use Hook::{Function, Packets, Tracepoint};
        match self {
            Self::Memory => &[Function("charge", "page_counter_try_charge")],
            Self::Stall => &[
                Function("stall_leave", "psi_memstall_leave"),
                Function("stall_enter", "psi_memstall_enter"),
            ],
            Self::Load => &[Tracepoint("switch", "sched_switch")],
            Self::Disk => &[Tracepoint("complete", "block_rq_complete")],
            Self::Oom => &[Function("oom", "out_of_memory"), Tracepoint("victim", "mark_victim")],
            Self::Network => &[Packets("network", "egress"), Packets("network", "ingress")],
        }
    }

    #[rustfmt::skip]
    fn needs(self) -> &'static [Fact] {
        match self {
            Self::Memory => &[
                TaskProcess, TaskParent, TaskSignals, SignalsOomScore,
                TaskLeader, TaskStarted, MemorySubsystem, MemcgCss, MemcgCounter,
                CounterUsage, CounterMax, CounterParent,
                StatActiveAnon, StatInactiveAnon, StatUnevictable, StatSlab,
            ],
            Self::Stall => &[TaskFlags],
            Self::Load => &[TaskQueued, TaskAllowedCpus, TaskCfsQueue, CfsRunQueue, RunQueueClock],
            Self::Disk => &[
                RequestBio, RequestFlags, RequestRemaining, RequestStarted, RequestQueue,
                DiskMajor, DiskMinor, BioGroup, GroupBlkcg, BlkcgCgroup,
            ],
            Self::Oom => &[TaskProcess, MemcgCss, OomMemcg, OomOrder, OomChosen, OomConstraint],
            Self::Network => &[],
        }
    }

    /// Describes what is lost when the probe does not run.
    pub fn loss(self) -> &'static str {
        match self {
            Self::Memory => {
                "allocators cannot be held, so memory is polled and evictions come earlier"
            }
            Self::Stall => "stalls come from memory.pressure, which needs PSI",
            Self::Load => {
                "waits have no known cause, so offline work gets idle priority but no quota or CPU pool"
            }
            Self::Disk => "IO has no known latency, so none is throttled",
            Self::Oom => "OOM kills come from counters, without their victim",
            Self::Network => "traffic is neither counted nor limited",
        }
    }

    pub(super) fn choice(self, settings: &ProbeSettings) -> ProbeChoice {
        match self {
            Self::Memory => settings.memory,
            Self::Stall => settings.stall,
            Self::Load => settings.load,
            Self::Disk => settings.disk,
            Self::Oom => settings.oom,
            Self::Network => settings.network,
        }
    }
}

/// The tracepoints that the memory probe can do without: each one's program, its place in the
/// kernel, and what is lost if it is refused.
const HELPERS: [(&str, &str, &str); 2] = [
    ("signal_tracepoint", "signal_generate", "a wrapper such as su may stay stopped after a hold"),
    ("retry_tracepoint", "reclaim_retry_zone", "failing reclaim is noticed only by its stalls"),
];

/// One of the memory probe's optional tracepoints that could not be attached.
#[derive(Clone, Debug)]
pub struct MissingHelper {
    pub tracepoint: &'static str,
    pub loss: &'static str,
    pub reason: String,
}

/// An attached program, which is detached when this is dropped.
pub(super) type Link = Box<dyn Send + Sync>;

pub(super) struct Attacher<'a> {
    pub ebpf: &'a mut Ebpf,
    pub btf: &'a Btf,
    pub facts: &'a Facts,
    /// The cgroup that stands for the node.
    pub root: &'a Cgroup,
    pub links: Vec<Link>,
}

impl Attacher<'_> {
    /// Attaches all of a probe's hooks by the best mechanism that works, or none of them.
    pub fn attach(&mut self, probe: Probe, choice: ProbeChoice) -> Result<Mechanism> {
        if let Some(fact) = PLACING.iter().chain(probe.needs()).find(|it| !self.facts.has(**it))
            && let Source::Offset(outer, inner) | Source::Value(outer, inner) = fact.source()
        {
            bail!("this kernel has no {outer}.{inner}");
        }
        if probe.hooks().iter().all(|hook| matches!(hook, Hook::Tracepoint(..))) {
            return self.attach_by(probe, Mechanism::Tracepoint);
        }
        if probe == Probe::Network {
            ensure!(
                !self.root.is_legacy(),
                "sockets belong to cgroups of v2, and the workloads are on v1"
            );
            return self.attach_by(probe, Mechanism::CgroupSkb);
        }
        if choice == ProbeChoice::Kprobe {
            return self.attach_by(probe, Mechanism::Kprobe);
        }
        self.attach_by(probe, Mechanism::Fentry).or_else(|fentry| {
            self.attach_by(probe, Mechanism::Kprobe).with_context(|| format!("{fentry:#}; then"))
        })
    }

    pub fn attach_helpers(&mut self) -> Vec<MissingHelper> {
        let mut attach = |(program, tracepoint, loss)| {
            let error = self.attach_program(program, tracepoint).err()?;
            Some(MissingHelper { tracepoint, loss, reason: format!("{tracepoint}: {error:#}") })
        };
        HELPERS.into_iter().filter_map(&mut attach).collect()
    }

    /// Has the memory probe count freed pages too, which only saves the agent reading files.
    /// Returns whether it does.
    pub fn attach_uncharge(&mut self, mechanism: Mechanism) -> bool {
        self.attach_program(&format!("uncharge_{mechanism}"), "page_counter_uncharge").is_ok()
    }

    fn attach_by(&mut self, probe: Probe, mechanism: Mechanism) -> Result<Mechanism> {
        let programs: Vec<_> = (probe.hooks().iter())
            .map(|hook| match *hook {
                Hook::Function(stem, place) => (format!("{stem}_{mechanism}"), place),
                Hook::Tracepoint(stem, place) => (format!("{stem}_tracepoint"), place),
                Hook::Packets(stem, direction) => (format!("{stem}_{direction}"), direction),
            })
            .collect();
        let attached_before = self.links.len();
        let attached = programs.iter().try_for_each(|(name, place)| {
            self.attach_program(name, place).with_context(|| format!("{mechanism} on {place}"))
        });
        if attached.is_err() {
            self.links.truncate(attached_before);
        }
        attached.map(|()| mechanism)
    }

    fn attach_program(&mut self, name: &str, place: &str) -> Result<()> {
        fn boxed(link: impl Send + Sync + 'static) -> Link {
            Box::new(link)
        }
        let link = match self.ebpf.program_mut(name).context("no such program")? {
            Program::FEntry(it) => (it.load(place, self.btf).and_then(|()| it.attach()))
                .and_then(|id| it.take_link(id).map(boxed)),
            Program::KProbe(it) => (it.load().and_then(|()| it.attach(place, 0)))
                .and_then(|id| it.take_link(id).map(boxed)),
            Program::BtfTracePoint(it) => (it.load(place, self.btf).and_then(|()| it.attach()))
                .and_then(|id| it.take_link(id).map(boxed)),
            Program::CgroupSkb(it) => {
                let cgroup = File::open(self.root.handle_path())?;
                let direction = match place {
                    "egress" => CgroupSkbAttachType::Egress,
                    _ => CgroupSkbAttachType::Ingress,
                };
                // A link always coexists with other programs, and the kernel refuses any other mode for one.
                (it.load().and_then(|()| it.attach(cgroup, direction, CgroupAttachMode::Single)))
                    .and_then(|id| it.take_link(id).map(boxed))
            }
            _ => bail!("unexpected kind of program"),
        };
        link.map(|link| self.links.push(link)).map_err(|error| match error {
            // The verifier's log runs to thousands of lines.
            ProgramError::LoadError { io_error, verifier_log } => {
                tracing::debug!("the verifier's log for {name}:\n{verifier_log}");
                anyhow::Error::new(io_error).context("the kernel refused it")
            }
            other => other.into(),
        })
    }
}
