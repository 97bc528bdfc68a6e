//! `cargo xtask bench day`: a simulation of one day, a second at a time, through the real capacity,
//! DropOff and memory rules with their defaults.
//!
//! The scheduler starts a job whenever its request fits the offer. Offline work gets only the CPU
//! that online work leaves. A victim's memory is back within the same second.

mod world;

use std::process::ExitCode;
use std::sync::Arc;

use fastrand::Rng;
use levee_policies::capacity::{self, Alarm, Model, Resources, Use};
use levee_policies::eviction::ledger;
use levee_policies::memory::{self, Brake, drop_off};
use levee_policies::settings::{Memory, Protect};
use levee_policies::snapshot::{Candidate, Pool, Usage, Workload};
use levee_policies::units::{Amount, Bytes, CgroupId, Millicores, Moment, Name, Percent};

use self::world::{CONFIGURED, CORES, DAY, GIB, Job, Online, Size};

const SEEDS: u64 = 5;
const GIBIBYTE: f64 = (1 << 30) as f64;

fn bytes(gib: f64) -> Bytes {
    Bytes((gib * GIBIBYTE) as u64)
}

struct MemoryGuard {
    settings: capacity::Settings,
    capacity: capacity::State,
    memory: memory::State,
    drop_off: drop_off::State,
}

impl MemoryGuard {
    fn new(model: Model) -> Self {
        let mut settings = capacity::Settings { model, ..Default::default() };
        if model == Model::Ratio {
            settings.cpu.configured = Some(Amount::Size(Millicores::of_cores(CONFIGURED.cores)));
            settings.memory.configured = Some(Amount::Size(bytes(CONFIGURED.gib)));
        }
        let (capacity, memory, drop_off) = Default::default();
        Self { settings, capacity, memory, drop_off }
    }

    /// Removes the victims from `jobs`, and returns the offer.
    fn step(&mut self, online: Size, offline: Size, jobs: &mut Vec<Job>, now: Moment) -> Size {
        let (settings, pool) = (Memory::default(), pool(online.gib + offline.gib));
        let input = memory::Input {
            settings: &settings,
            protect: &Protect::default(),
            pool: &pool,
            pending: ledger::Pending::default(),
            brake: Brake::Hold { unholdable: Percent(100.0) },
            overrun_limit: None,
            stranded: false,
        };
        let candidates = || jobs.iter().map(candidate).collect();
        let evictions = memory::step(&mut self.memory, &input, candidates, now).evictions;
        jobs.retain(|job| evictions.iter().all(|it| it.victim.workload.id.0 != job.id));

        let outlook = drop_off::step(&mut self.drop_off, &settings.drop_off, &pool, now);
        let used = |online: f64, offline| Use { node: online + offline, offline, ..Use::default() };
        let input = capacity::Input {
            physical: Resources {
                cpu_millicores: Millicores::of_cores(CORES),
                memory_bytes: bytes(GIB),
            },
            architecture: "x86_64",
            reserve: pool.reserve_bytes,
            cpu: used(online.cores, offline.cores),
            memory: used(online.gib * GIBIBYTE, offline.gib * GIBIBYTE),
            seconds: 1.0,
            cpu_alarm: None,
            memory_alarm: outlook.drop_off.map(Alarm::from),
            tainted: false,
            time: jiff::Timestamp::UNIX_EPOCH,
        };
        let offer = capacity::step(&mut self.capacity, &self.settings, &input, now);
        let offer = offer.map(|it| it.offered).unwrap_or_default();
        Size { cores: offer.cpu_millicores.cores(), gib: offer.memory_bytes.0 as f64 / GIBIBYTE }
    }
}

fn pool(used: f64) -> Pool {
    Pool {
        name: Name::new("node"),
        total_bytes: bytes(GIB),
        available_bytes: bytes(GIB - used),
        reserve_bytes: Memory::default().node_reserve(bytes(GIB)),
    }
}

fn candidate(job: &Job) -> Candidate {
    let (id, name) = (CgroupId(job.id), job.id.to_string().into());
    Candidate {
        usage: Some(Usage { private_bytes: bytes(job.wants().gib), ..Usage::default() }),
        ..Candidate::unmeasured(Workload { id, name, offline: Some(Arc::default()) })
    }
}

struct Day {
    cpu_percent: f64,
    started: u64,
    evicted: usize,
    least_headroom_gib: f64,
}

fn simulate(seed: u64, mut guard: Option<MemoryGuard>) -> Day {
    let mut rng = Rng::with_seed(seed);
    let (online, mut jobs) = (Online::new(&mut rng), Vec::<Job>::new());
    let mut next = Job::new(0, &mut rng);
    let mut day = Day { cpu_percent: 0.0, started: 0, evicted: 0, least_headroom_gib: GIB };
    for second in 0..DAY {
        let (online, wanted) = (online.at(second), Size::sum(jobs.iter().map(Job::wants)));
        let offline = Size { cores: wanted.cores.min(CORES - online.cores), ..wanted };
        day.cpu_percent += (online.cores + offline.cores) / CORES * 100.0 / f64::from(DAY);

        let (running, now) = (jobs.len(), Moment(u64::from(second) * 1_000_000_000));
        let offer =
            guard.as_mut().map_or(CONFIGURED, |it| it.step(online, offline, &mut jobs, now));
        day.evicted += running - jobs.len();
        let headroom = pool(online.gib + Size::sum(jobs.iter().map(Job::wants)).gib).headroom();
        day.least_headroom_gib = day.least_headroom_gib.min(headroom.0 as f64 / GIBIBYTE);

        jobs.iter_mut().for_each(|job| job.run(offline.cores / wanted.cores));
        jobs.retain(|job| job.work_left > 0.0);
        let asked = Size::sum(jobs.iter().chain([&next]).map(|job| job.asks));
        if asked.cores <= offer.cores && asked.gib <= offer.gib {
            day.started += 1;
            jobs.push(std::mem::replace(&mut next, Job::new(day.started, &mut rng)));
        }
    }
    day
}

fn main() -> ExitCode {
    println!("SIMULATION: one day on {CORES} cores and {GIB} GiB\n");
    println!(
        "| Model | Seed | Mean CPU | Without overcommit | Gain | Jobs | Evicted | Least headroom |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let mut missed = 0;
    for (model, seed) in [Model::Ratio, Model::Reclaimed]
        .into_iter()
        .flat_map(|it| (1..=SEEDS).map(move |seed| (it, seed)))
    {
        let (plain, day) = (simulate(seed, None), simulate(seed, Some(MemoryGuard::new(model))));
        let gain = day.cpu_percent - plain.cpu_percent;
        let evicted = Percent::ratio(day.evicted as f64, day.started as f64).0;
        println!(
            "| {model} | {seed} | {:.1}% | {:.1}% | {gain:.1} points | {} | {evicted:.2}% | {:.2} GiB |",
            day.cpu_percent, plain.cpu_percent, day.started, day.least_headroom_gib
        );
        // The reclaimed model offers only what is unused, and so cannot win back idle requests.
        let gains_enough = gain >= 20.0 || model == Model::Reclaimed;
        missed += usize::from(!gains_enough || evicted >= 0.5 || day.least_headroom_gib < 0.0);
    }
    println!(
        "\nTargets: 20 points with the ratio model, under 0.5% evicted, headroom never below 0."
    );
    println!("{missed} day(s) missed one.");
    if missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
