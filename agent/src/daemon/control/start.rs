//! Starting and stopping the agent. Every check that can refuse a start runs before anything is changed.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use levee_policies::engine::Engine;
use levee_policies::settings::Mode;
use levee_policies::units::Bytes;
use sd_notify::NotifyState::{Ready, Stopping};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc, watch};
use tracing::{debug, info, warn};

use super::configuration::Configuration;
use super::discovery::{Arming, Discovery};
use super::jobs::JobWatch;
use super::records::Records;
use super::{Control, Inbox, Source, supervisor};
use crate::act::actuators::Actuators;
use crate::act::gate::Gate;
use crate::act::journal::{self, Journal};
use crate::cgroup::Cgroup;
use crate::daemon::reflex::Reflex;
use crate::model::audit::{Record, Undone};
use crate::model::config::{Config, Origin};
use crate::model::scope::{Allowance, Scope};
use crate::observe::host::HostSensor;
use crate::observe::inspector::Inspector;
use crate::observe::observer::Observer;
use crate::observe::probes::Probes;
use crate::platform::host::Host;
use crate::platform::{Outbox, Platform, Platforms};
use crate::record::flight::Recorder;
use crate::record::store::Store;
use crate::record::usage_log::UsageLog;
use crate::serve::{self, users};
use crate::sys::privileges;
use crate::sys::state_dir::{self, Lock, StateDir};

const PATIENCE: Duration = Duration::from_secs(5);

pub async fn run((config, origin): (Config, Origin), source: Source) -> Result<()> {
    // Handle SIGHUP first of all, since its default action would terminate the agent.
    let hangup = signal(SignalKind::hangup())?;
    if !config.dry_run {
        privileges::require_for_enforcing()?;
    }
    let root = Arc::new(Cgroup::node(config.scope.as_deref())?);
    let reserve = vet(&config, &root)?;

    let dir = StateDir::new(config.state_dir.as_deref());
    let _locks = lock(&config, &dir, &root)?;
    let ((news, platform_events), survey_is_stale) =
        (mpsc::unbounded_channel(), Arc::<Notify>::default());
    let (gate, outbox) =
        (Gate::new(config.dry_run), Outbox { news, changed: survey_is_stale.clone() });
    let platforms = Platforms::start_with_gate(gate.clone(), &config, &dir, outbox).await?;
    let mut store = Store::start(&dir, config.dry_run)?;
    // A dry run changes nothing, so it leaves an earlier agent's journals to `levee reset`.
    let enforces = !config.dry_run;
    let mut undo_warning = None;
    if enforces && let Err(error) = journal::inherit(&dir) {
        warn!("{error:#}");
        undo_warning = audit_undo(journal::undo(&dir), &mut store);
    }
    let started = async {
        let servers = (
            serve::http::bind(config.listen.0).await?,
            serve::socket::bind(&dir)?,
            serve::socket::bind_for_users(&dir)?,
        );
        let is_paused = store.checkpoint.paused || platforms.is_paused();
        gate.set_paused(is_paused);
        let configuration = Configuration::new(source, origin, config, is_paused);
        let parts = Parts {
            configuration,
            gate,
            root,
            platforms,
            store,
            survey_is_stale: survey_is_stale.clone(),
        };
        anyhow::Ok((servers, arm(parts, &dir)?))
    };
    let started = started.await;
    let undone = enforces.then(|| journal::undo_inherited(&dir));
    let ((http, socket, users_socket), mut control) = started?;
    control.send_permits();
    control.restart_recorder();
    let records = &mut control.records;
    records.undo_warning =
        undone.and_then(|undone| audit_undo(undone, &mut records.store)).or(undo_warning);
    control.actuators.set_oom_priority(&control.discovery.roster, &control.configuration.rules);

    let (status, latest) = watch::channel(control.status());
    let ((orders, commands), (asker, questions)) = (mpsc::channel(4), mpsc::channel(4));
    let purpose = match control.configuration.rules.memory.mode {
        _ if control.configuration.is_paused => "paused by an operator, with",
        Mode::Enforce => "guarding",
        Mode::Observe | Mode::Off => "only observing, with",
    };
    info!("{purpose} a reserve of {reserve}; metrics are on http://{}/metrics", http.local_addr()?);
    let handle = serve::ControlHandle { latest, orders };
    tokio::spawn(serve::http::serve(http, handle.clone()));
    let users = users::Server::new(
        handle.clone(),
        asker.clone(),
        control.node_state.subscribe(),
        dir.clone(),
    );
    tokio::spawn(users.serve(users_socket));
    tokio::spawn(serve::socket::serve_with_questions(socket, handle, asker));
    supervisor::tell(Ready);
    if let Err(error) = privileges::release_startup_code() {
        debug!("the code that started the agent stays in memory: {error:#}");
    }
    let outcome = control
        .serve(&status, Inbox { commands, questions, platform_events, survey_is_stale, hangup })
        .await;

    supervisor::tell(Stopping);
    serve::socket::unbind(&dir);
    disarm(control, &dir).and(outcome)
}

/// Refuses a configuration that is wrong for this host, and otherwise returns its reserve.
pub fn vet(config: &Config, root: &Arc<Cgroup>) -> Result<Bytes> {
    if let Some(refusal) = Host::new(&config.host).survey(root, &[]).refusals.first() {
        bail!("{refusal}: choose a cgroup that holds only batch work");
    }
    let scope = Scope::of(root, Allowance::default());
    ensure!(scope.is_none() || !config.kubernetes.enabled, "a scope is no Kubernetes node");
    let host = HostSensor::open()?.read(true).context("cannot understand /proc/zoneinfo")?.node;
    let node = scope.map_or(Some(host), |scope| scope.memory(host));
    let total = node.context("the scope has no memory controller")?.total;
    let reserve = config.memory.node_reserve(total);
    ensure!(
        reserve < total,
        "a reserve of {reserve} leaves nothing of the node's {total}: set a lower one"
    );
    Ok(reserve)
}

fn lock(config: &Config, dir: &StateDir, root: &Cgroup) -> Result<Vec<File>> {
    let ours = |lock: Lock, place: &str| match lock {
        Lock::Ours(file) => Ok(file),
        Lock::Theirs(pid) => bail!(
            "another Levee agent (process {pid}) is already running {place}: stop it first, or \
             watch beside it with --dry-run and a --state-dir and --listen of its own"
        ),
    };
    let mut locks = vec![ours(dir.try_lock()?, &format!("with {}", dir.runtime.display()))?];
    if !config.dry_run && root.is_scoped() {
        // The scope's cgroup directory is the only thing that agents in different containers surely share.
        let scope = File::open(root.handle_path())?;
        scope.try_lock().context("another Levee agent is already guarding this scope")?;
        locks.push(scope);
    } else if !config.dry_run {
        locks.push(ours(state_dir::try_lock_host()?, "on this host")?);
    }
    Ok(locks)
}

/// Audits the outcome of an undo. Returns a warning if work may still be stopped or throttled.
fn audit_undo(undone: Result<Undone>, store: &mut Store) -> Option<String> {
    let records =
        undone.map(|undone| Record::of_undo(undone).into_iter().for_each(|it| store.audit(it)));
    let warning = format!("work may have been left stopped or throttled: {:#}", records.err()?);
    warn!("{warning}");
    Some(warning)
}

/// The parts of the agent that are started before it changes anything on the host.
struct Parts {
    configuration: Configuration,
    gate: Gate,
    root: Arc<Cgroup>,
    platforms: Platforms,
    store: Store,
    survey_is_stale: Arc<Notify>,
}

/// Loads the probes and starts the reflex. The node is guarded once this returns. The result is boxed
/// because each copy of it on the stack would stay locked in memory.
fn arm(parts: Parts, dir: &StateDir) -> Result<Box<Control>> {
    let Parts { configuration, gate, root, mut platforms, store, survey_is_stale } = parts;
    let (config, checkpoint) = (&configuration.in_effect, &store.checkpoint);
    platforms.configure(config);
    // The probe reports PIDs of the host's PID namespace, which mean nothing in another.
    let can_resume = privileges::in_host_pid_namespace();
    let armed = !gate.is_dry_run() && can_resume;
    let mut probes =
        privileges::run_and_release_heap(|| Probes::load(&config.probes, &root, armed))
            .context("cannot lock the agent's memory again")?;
    if !can_resume {
        probes
            .warnings
            .push("allocators cannot be held: run the agent in the host's PID namespace".into());
    }
    probes.warnings.iter().for_each(|warning| warn!("{warning}"));

    let journal = (!gate.is_dry_run()).then(|| Journal::new(dir.journal())).transpose()?;
    let arming = Arming { gate: gate.clone(), journal, memory: config.memory.clone() };
    let mut discovery = Discovery::new(root, platforms, arming)?;
    discovery.scan(checkpoint.allowance, probes.loaded.as_mut().map(|loaded| &mut loaded.marks));
    let reflex = Reflex::start_with_gate(
        gate.clone(),
        config,
        &mut probes,
        can_resume,
        discovery.roster.clone(),
    )?;
    let link = reflex.link.clone();
    let inspector =
        Inspector::start(move |found| link.send_shared_memories(found), survey_is_stale)?;
    let allowances = probes.allowances.take();
    let actuators = Actuators::start(gate, dir.throttle_journal(), reflex.thread_id, allowances)?;
    reflex.link.exemptions.get_or_init(|| actuators.throttler.exemptions());
    Ok(Box::new(Control {
        jobs: JobWatch::start()?,
        admission: Default::default(),
        observer: Observer::start(probes, inspector, config)?,
        engine: Engine::restored(
            &configuration.rules,
            &checkpoint.stored_taints(),
            checkpoint.capacity,
        )
        .with_usage_history(checkpoint.usage_history.clone()),
        actuators,
        records: Records::new(store, Recorder::start(dir.recordings())?, UsageLog::start(dir)?),
        report: reflex.link.new_report().unwrap_or_default(),
        pace: Default::default(),
        node_state: watch::Sender::new(users::NodeState {
            config: config.clone(),
            roster: discovery.roster.clone(),
        }),
        configuration,
        discovery,
        reflex,
    }))
}

fn disarm(mut control: Box<Control>, dir: &StateDir) -> Result<()> {
    control.take_reflex_events();
    control.records.take_new(&control.configuration.in_effect.notify);
    let Control { observer, reflex, actuators, discovery, mut records, .. } = *control;
    let released = reflex.stop(PATIENCE) & actuators.oom_priority.finish(PATIENCE);
    discovery.arming.journal.into_iter().for_each(|journal| journal.finish(PATIENCE));
    // Lift the throttles first, since detaching a probe waits until every runnable task has had a
    // time slice.
    actuators.throttler.finish(PATIENCE);
    drop(observer.probes);
    let mut outcome = Ok(());
    if !actuators.gate.is_dry_run() {
        // If every hold was released, an undo could only resume processes that someone else has stopped.
        outcome = if released { state_dir::remove(&dir.journal()) } else { Ok(()) };
        audit_undo(journal::undo(dir), &mut records.store);
    }
    records.store.finish(PATIENCE);
    records.recorder.finish(PATIENCE);
    // The others have already waited for a disk that hangs.
    records.usage.finish(PATIENCE / 5);
    records.notifier.finish(PATIENCE / 5);
    outcome
}
