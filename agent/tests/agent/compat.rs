//! Code that was written against the first release still compiles, and does what it did.
#![allow(deprecated, reason = "it tests the deprecated names")]

use std::io;

use levee::audit::{self, Action, AuditLog, Record};
use levee::checkpoint::Checkpoint;
use levee::config::Config;
use levee::serve::socket::Command;

#[test]
fn the_released_names_read_a_configuration_and_keep_records() -> anyhow::Result<()> {
    let config = Config::read(&crate::repository("deploy/levee.toml"))?;
    assert!(!config.dry_run);

    let records = Checkpoint::default().obey(Command::Pause);
    assert_eq!(Vec::from_iter(records.iter().map(|record| record.action)), [Action::Pause]);

    let dir = tempfile::tempdir()?;
    let file = dir.path().join("audit.jsonl");
    let failure = Some(io::Error::other("no such process"));
    AuditLog::new(file.clone())
        .append(&Record::new(Action::Evict, "evicted".into()).unless(failure))?;
    let stored = audit::read(&file)?.into_iter().flatten();
    assert_eq!(stored.filter(|record| record.summary.contains("no such process")).count(), 1);
    Ok(())
}

#[expect(dead_code, unused_imports, reason = "it only has to compile")]
fn every_released_path() {
    {
        use levee::audit::{Account, Action, AuditLog, Record, read};
    }
    {
        use levee::cgroup::{Cgroup, KeptFiles, is_gone, keyed, lines, number};
    }
    {
        use levee::checkpoint::{ActiveTaint, Checkpoint};
    }
    {
        use levee::cli::{Cli, main};
    }
    {
        use levee::config::{
            Config, DEFAULT_FILE, Listen, LogFormat, NodeSettings, Origin, ProbeChoice,
            ProbeSettings, Text,
        };
    }
    {
        use levee::config::watch::start;
    }
    {
        use levee::control::{Source, run, vet};
    }
    {
        use levee::flight::{
            Change, Comparison, Decision, Flight, Judged, Pass, PoolKind, Recording, Settings,
            find, list, page, replay,
        };
    }
    {
        use levee::journal::{Address, Journal, Undone, boot_id, inherit, undo, undo_inherited};
    }
    {
        use levee::judge::{Circumstances, Judge, Ruling, Slot};
    }
    {
        use levee::platform::{
            Describe, News, OfflineRoot, Outbox, Platform, Platforms, Survey, Terms, Threshold,
            label_value,
        };
    }
    {
        use levee::platform::host::{Host, PathPattern, Rules, Selector, Settings, Target};
    }
    {
        use levee::platform::kubernetes::{Effect, Kubernetes, NAME, Settings, uninstall};
    }
    {
        use levee::platform::kubernetes::class::{classify, limits};
    }
    {
        use levee::platform::kubernetes::known::Known;
    }
    {
        use levee::platform::kubernetes::layout::{
            containers, find_tops, is_pinned, is_qos_level, pod_uid,
        };
    }
    {
        use levee::platform::kubernetes::node::{Condition, Offer, Patch, Wanted};
    }
    {
        use levee::platform::kubernetes::objects::{
            Amounts, Container, Node, NodeSpec, NodeStatus, Object, Pod, PodSpec, PodStatus,
            Quantity, Requirements,
        };
    }
    {
        use levee::platform::kubernetes::pod::{Marks, Pod};
    }
    {
        use levee::platform::kubernetes::survey::Surveyor;
    }
    {
        use levee::platform::yarn::{Endpoint, Seen, Settings, Yarn, withdraw, withdraw_in_time};
    }
    {
        use levee::platform::yarn::http::{Access, Call, Failure, Http};
    }
    {
        use levee::platform::yarn::ids::ContainerId;
    }
    {
        use levee::platform::yarn::known::{Known, Node};
    }
    {
        use levee::platform::yarn::node_manager::{Conf, Container, Info, conf, containers, info};
    }
    {
        use levee::platform::yarn::replies::{Size, lacks, list, number, text};
    }
    {
        use levee::platform::yarn::resource_manager::{Application, Master, Node, ResourceManager};
    }
    {
        use levee::platform::yarn::survey::{Rules, Surveyor, advice, container_at};
    }
    {
        use levee::privileges::{
            CAP_IPC_LOCK, CAP_SYS_NICE, CAP_SYS_RESOURCE, harden, has_capability,
            in_host_pid_namespace, require_for_enforcing, shed_heap,
        };
    }
    {
        use levee::probes::{
            CounterMaps, KernelLog, Loaded, Marks, Mechanism, Permits, Probe, ProbeCost,
            ProbeState, Probes, ReflexMaps, SYMBOLS_FIX, SYMBOLS_LOSS, Totals,
        };
    }
    {
        use levee::reflex::{Event, Link, PoolStatus, Reflex, Report, Request, Weights, Worst};
    }
    {
        use levee::roster::{Member, Roster, SharedLimit, short_names};
    }
    {
        use levee::sense::machine::{Attributes, cpu, devices, disks_under};
    }
    {
        use levee::sense::node::{NodeMemory, NodeSensor, free_on_no_list, parse};
    }
    {
        use levee::sense::oom::{Kills, OomCounters};
    }
    {
        use levee::sense::scope::{Allowance, Scope};
    }
    {
        use levee::sense::scratch::{Owners, Reading, Scanner, read};
    }
    {
        use levee::sense::snapshot::Sampler;
    }
    {
        use levee::sense::speed::Speed;
    }
    {
        use levee::serve::{Desk, Order};
    }
    {
        use levee::serve::http::{bind, serve};
    }
    {
        use levee::serve::metrics::{Settings, render};
    }
    {
        use levee::serve::socket::{Command, ask, bind, serve, unbind};
    }
    {
        use levee::state_dir::{
            HOST_LOCK, Lock, StateDir, Versioned, create_private_dir, load, private_file, remove,
            set_aside, store, try_lock_host,
        };
    }
    {
        use levee::status::{Status, Totals};
    }
    {
        use levee::sys::{
            MappedLines, PidFd, alarm_from, entries, lock_memory, now, raise_thread_priority,
            trim_heap, unwind_tables, watch,
        };
    }
    {
        use levee::sys::gssapi::token;
    }
    {
        use levee::throttler::{Book, InForce, Orders, Report, Throttler, undo};
    }
    {
        use levee::top::{Rates, Signal, View};
    }
}
