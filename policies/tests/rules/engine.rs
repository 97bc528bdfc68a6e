use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use levee_policies::contention::cache;
use levee_policies::decision::Rule;
use levee_policies::engine::{
    Engine, EngineEvent, NodeFacts, OfflineCgroup, OfflineTier, Plan, ReflexSummary, RuleSettings,
    StoredTaints, TickInput, is_exempt,
};
use levee_policies::settings::{Enforcement, Mode};
use levee_policies::snapshot::Limit;
use levee_policies::taints::{Cause, Taint, TaintChange};
use levee_policies::units::{Bytes, Millicores};

use crate::fixtures::{at, id, victims};
use crate::world::{World, add};

fn tick(engine: &mut Engine, settings: &RuleSettings, world: &World) -> Plan {
    let memory = cache::Memory { total: Bytes::mib(2048), free: Bytes::mib(1024), crowded: None };
    let reflex = &ReflexSummary { memory: Some(memory), ..ReflexSummary::default() };
    let (snapshot, node) = (&Arc::new(world.now.clone()), Some(&NodeFacts::default()));
    world.judge(|interval, _| {
        engine.tick(
            settings,
            &TickInput { interval, snapshot, reflex, node, scans: &[], inode_scans: &[] },
        )
    })
}

/// An engine that has watched `job` keep the service waiting, with the world as it then is.
fn after_contention(settings: &RuleSettings) -> (Engine, World) {
    let (mut engine, mut world) = (Engine::default(), World::of(&["job"]));
    for _ in 0..3 {
        world.tick();
        add(&mut world.get("service").signals.waited_seconds, 0.5);
        add(&mut world.get("service").signals.waited_behind_offline_seconds, 0.5);
        add(&mut world.get("job").signals.wait_caused_seconds, 0.5);
        world.get("job").cpu.iter_mut().for_each(|cpu| cpu.used_seconds += 2.0);
        tick(&mut engine, settings, &world);
    }
    (engine, world)
}

fn tier(requested: &[Limit]) -> OfflineTier<'_> {
    let job = OfflineCgroup { id: id("job"), idle: Limit::Idle, requested };
    OfflineTier { workloads: vec![job], groups: vec![id("batch")] }
}

fn quota(millicores: u64) -> Limit {
    Limit::Cpu { quota_millicores: Millicores(millicores) }
}

#[test]
fn of_a_rules_quota_and_a_requested_one_the_lower_holds() {
    let settings = RuleSettings::default();
    let (engine, world) = after_contention(&settings);
    for (requested, expected) in [(100, 100), (3000, 150)] {
        let limits = engine.limits(&settings, &tier(&[quota(requested)]), &world.now);
        assert_eq!(limits, [(id("batch"), Limit::Idle), (id("job"), quota(expected))]);
    }
}

#[test]
fn nothing_is_limited_in_a_pause_or_a_dry_run_or_once_it_is_online() {
    let settings = RuleSettings::default();
    let (engine, world) = after_contention(&settings);
    for enforcement in [Enforcement::Paused, Enforcement::DryRun] {
        let restrained = settings.clone().restrained(enforcement);
        assert_eq!(engine.limits(&restrained, &tier(&[]), &world.now), []);
    }
    assert_eq!(engine.limits(&settings, &OfflineTier::default(), &world.now), []);
}

#[test]
fn a_dying_victim_and_the_cgroups_above_it_are_exempt_from_limits_and_no_others() {
    let cgroups = ["batch", "batch/job", "batch/job-2", "other"];
    let exempt = cgroups.map(|cgroup| is_exempt(Path::new(cgroup), &["batch/job".into()]));
    assert_eq!(exempt, [true, true, false, false]);
}

#[test]
fn a_drain_goes_on_after_a_restart_and_runs_the_stop_command_once() {
    let mut settings = RuleSettings::default();
    settings.taints.need_to_stop.stop_command = vec!["true".into()];
    let stored = StoredTaints {
        taints: vec![(Taint::NeedToStop, Cause::Operator)],
        drain_age: settings.taints.need_to_stop.drain.0 - Duration::from_secs(2),
        has_run_stop_command: false,
        read_at: at(0.0),
    };
    let (mut engine, mut world) = (Engine::restored(&settings, &stored, None), World::of(&["job"]));
    let mut next_plan = |is_running| {
        world.tick();
        world.get("job").populated = is_running;
        tick(&mut engine, &settings, &world)
    };
    assert!(next_plan(true).evictions.is_empty());
    let due = next_plan(true);
    assert_eq!((victims(&due.evictions), due.evictions[0].rule), (vec!["job"], Rule::NeedToStop));
    assert_eq!(due.stop_command, None);
    assert_eq!(next_plan(false).stop_command, Some(Mode::Enforce));
    assert_eq!(next_plan(false).stop_command, None);
}

#[test]
fn only_a_real_emergency_sets_the_oom_taint() {
    for (is_observed, changes) in
        [(true, vec![]), (false, vec![TaintChange::Set(Cause::ExtremeKill)])]
    {
        let event =
            EngineEvent::MemoryEmergency { cause: Cause::ExtremeKill, is_observed, at: at(0.0) };
        let plan = Engine::default().on(&RuleSettings::default(), &event);
        assert_eq!(Vec::from_iter(plan.taints.iter().map(|decision| decision.change)), changes);
    }
}
