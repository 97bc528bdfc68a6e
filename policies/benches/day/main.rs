//! `cargo xtask bench day`: a simulation of one day, a second at a time, through the real capacity,
//! DropOff and memory rules with their defaults.
//!
//! The scheduler starts a job whenever its request fits the offer. Offline work gets only the CPU
//! that online work leaves. A victim's memory is back within the same second.
//!
//! Given the path of a trace, it simulates up to two weeks in which online use follows that trace.

mod world;

use std::process::ExitCode;
use std::sync::Arc;

use fastrand::Rng;
use jiff::Timestamp;
use levee_policies::capacity::trace::{self, Series};
use levee_policies::capacity::{self, Alarm, Model, Resources, Use};
use levee_policies::eviction::ledger;
use levee_policies::memory::{self, Brake, drop_off};
use levee_policies::settings::{Memory, Protect};
use levee_policies::snapshot::{Candidate, Pool, Usage, Workload};
use levee_policies::units::{Amount, Bytes, CgroupId, Millicores, Moment, Name, Percent};

use self::world::{CONFIGURED, CORES, GIB, Job, Online, Size};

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
            time: Timestamp::UNIX_EPOCH + now.since(Moment(0)),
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
    memory_percent: f64,
    /// The share of the time for which jobs wanted more CPU than online work left.
    crowded_percent: f64,
    started: u64,
    evicted: usize,
    least_headroom_gib: f64,
}

impl Day {
    fn new() -> Self {
        let (cpu_percent, memory_percent, crowded_percent, started, evicted) = Default::default();
        Self {
            cpu_percent,
            memory_percent,
            crowded_percent,
            started,
            evicted,
            least_headroom_gib: GIB,
        }
    }
}

/// Simulates the whole day, or the trace, of which the first three days are not counted.
fn simulate(seed: u64, trace: Option<&Series>, mut guard: Option<MemoryGuard>) -> Day {
    let mut rng = Rng::with_seed(seed);
    let online = trace.map_or_else(|| Online::new(&mut rng), Online::following);
    let (mut jobs, mut next, mut last_id) = (Vec::<Job>::new(), Job::new(0, &mut rng), 0);
    let (mut day, counted) = (Day::new(), online.counted_seconds());
    for second in 0..counted.end {
        if second == counted.start {
            day = Day::new();
        }
        let (online, wanted) = (online.at(second), Size::sum(jobs.iter().map(Job::wants)));
        let offline = Size { cores: wanted.cores.min(CORES - online.cores), ..wanted };
        let percent = 100.0 / counted.len() as f64;
        day.cpu_percent += (online.cores + offline.cores) / CORES * percent;
        day.memory_percent += (online.gib + offline.gib) / GIB * percent;
        day.crowded_percent += if offline.cores < wanted.cores { percent } else { 0.0 };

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
            (day.started, last_id) = (day.started + 1, last_id + 1);
            jobs.push(std::mem::replace(&mut next, Job::new(last_id, &mut rng)));
        }
    }
    day
}

fn main() -> ExitCode {
    // Cargo passes `--bench`.
    let Some(file) = std::env::args().skip(1).find(|argument| argument != "--bench") else {
        return one_day();
    };
    let text = std::fs::read_to_string(&file).map_err(|error| error.to_string());
    match text
        .and_then(|text| trace::read(&text, &Default::default()))
        .and_then(|it| follow(&it.series[0]))
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(why) => {
            eprintln!("{file}: {why}");
            ExitCode::FAILURE
        }
    }
}

fn follow(trace: &Series) -> Result<(), String> {
    if Online::following(trace).counted_seconds().is_empty() {
        return Err("it must cover more than 3 days".into());
    }
    println!("SIMULATION: {} on {CORES} cores and {GIB} GiB\n", trace.name);
    println!("| Model | Mean CPU | Mean memory | CPU crowded | Jobs | Evicted | Least headroom |");
    println!("|---|---|---|---|---|---|---|");
    for model in Model::ALL {
        let Day {
            cpu_percent,
            memory_percent,
            crowded_percent,
            started,
            evicted,
            least_headroom_gib,
        } = simulate(1, Some(trace), Some(MemoryGuard::new(model)));
        println!(
            "| {model} | {cpu_percent:.1}% | {memory_percent:.1}% | {crowded_percent:.2}% | {started} | {evicted} | {least_headroom_gib:.1} GiB |"
        );
    }
    Ok(())
}

fn one_day() -> ExitCode {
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
        let (plain, day) =
            (simulate(seed, None, None), simulate(seed, None, Some(MemoryGuard::new(model))));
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
