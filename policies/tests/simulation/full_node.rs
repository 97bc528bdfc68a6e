//! A node's memory in steps of 10 ms, with the real admission, parking and memory rules.
//!
//! Sizes are in MiB. The probe is a stand-in that holds a job exactly one lead ahead of the line, a
//! victim's memory is back within one step, and CPU is never short.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use levee_policies::admission::{self, Answer, JobSizes, Queue};
use levee_policies::jobs::Jobs;
use levee_policies::memory::parking::{self, PageOut, PagedOut, Parking};
use levee_policies::memory::{self, Alerts, Brake, Evidence, growth};
use levee_policies::settings::{self, Protect};
use levee_policies::snapshot::{
    Candidate, Cpu, OfflinePolicy, Pool, Sample, Snapshot, Usage, Workload,
};
use levee_policies::units::{Bytes, CgroupId, Moment, Name, Percent};

pub const STEP: f64 = 0.01;
const LEAD: Bytes = Bytes::mib(8);

fn bytes(mebibytes: f64) -> Bytes {
    Bytes::mib(1).times(mebibytes)
}

fn mebibytes(size: Bytes) -> f64 {
    size.0 as f64 / Bytes::mib(1).0 as f64
}

/// A job that grows to its peak, keeps that for a time, and finishes.
#[derive(Clone, Default)]
pub struct Job {
    pub peak: f64,
    pub growth_per_second: f64,
    pub seconds_at_peak: f64,
    pub policy: OfflinePolicy,
    /// How long its platform lets it be frozen, if it has a limit.
    pub longest_wait: Option<Duration>,
    /// It goes on growing when it is frozen, as within one long system call.
    pub cannot_be_stopped: bool,
    pub id: u32,
    pub is_admitted: bool,
    pub size: f64,
    pub swapped: f64,
    pub cpu_seconds: f64,
    pub is_held: bool,
    pub parked_seconds: f64,
}

impl Job {
    pub fn new(peak: f64, seconds_at_peak: f64) -> Self {
        Self { peak, seconds_at_peak, growth_per_second: 200.0, ..Self::default() }
    }

    fn workload(&self) -> Workload {
        let offline = Some(Arc::new(self.policy.clone()));
        Workload { id: CgroupId(self.id.into()), name: self.id.to_string().into(), offline }
    }

    fn reading(&self) -> growth::Reading {
        let size = growth::Size { footprint: bytes(self.size + self.swapped), shared: Bytes::ZERO };
        let is_active = self.size + self.swapped < self.peak && self.parked_seconds == 0.0;
        growth::Reading { id: CgroupId(self.id.into()), size, is_active }
    }
}

fn sample(workload: Workload, size: f64, swapped: f64, used_seconds: f64) -> Sample {
    Sample {
        workload,
        populated: true,
        memory: Some(Usage { private_bytes: bytes(size), ..Usage::default() }),
        swap_bytes: Some(bytes(swapped)),
        cache: None,
        cpu: Some(Cpu { used_seconds, ..Cpu::default() }),
        limit_hits: None,
        signals: Default::default(),
    }
}

#[derive(Debug, Default)]
pub struct Results {
    pub finished: u32,
    /// The time and the id of each eviction.
    pub evicted: Vec<(f64, u32)>,
    pub longest_park: f64,
    pub deepest_dip: f64,
    /// How often available memory has fallen into the reserve.
    pub dips: u32,
    /// The mean share of memory in use.
    pub mean_use: f64,
}

#[derive(Default)]
pub struct Node {
    pub total: f64,
    pub reserve: f64,
    pub service: f64,
    /// How fast pages can be swapped out, if there is swap.
    pub swap_speed: Option<f64>,
    /// Whether the parking rule learns of the service's growth only at ticks, as it does among many jobs.
    pub is_crowded: bool,
    pub settings: settings::Memory,
    pub running: Vec<Job>,
    /// The jobs that wait for admission, each with its peak as its declared size.
    pub waiting: VecDeque<Job>,
    pub results: Results,
    service_at_tick: f64,
    steps: u32,
    last_id: u32,
    credit: f64,
    is_in_reserve: bool,
    /// The page-out that is under way, and the time that it still takes.
    paging: Option<(PageOut, f64)>,
    parking: Parking,
    memory: memory::State,
    history: growth::History,
    runs: Jobs,
    queue: Queue,
    sizes: JobSizes,
}

impl Node {
    /// A node whose agent has been running for some seconds.
    pub fn new(total: f64, reserve: f64, service: f64) -> Self {
        let mut node = Self { total, reserve, service, ..Self::default() };
        node.run(3.0, |_| service);
        node
    }

    /// Starts a job without admission, and returns its id.
    pub fn start(&mut self, job: Job) -> u32 {
        self.last_id += 1;
        self.running.push(Job { id: self.last_id, ..job });
        self.last_id
    }

    pub fn submit(&mut self, job: Job) {
        self.last_id += 1;
        self.waiting.push_back(Job { id: self.last_id, is_admitted: true, ..job });
    }

    pub fn seconds(&self) -> f64 {
        f64::from(self.steps) * STEP
    }

    fn now(&self) -> Moment {
        Moment(1_000_000_000_000 + u64::from(self.steps) * 10_000_000)
    }

    fn used(&self) -> f64 {
        self.service + self.running.iter().map(|job| job.size).sum::<f64>()
    }

    fn pool(&self) -> Pool {
        Pool {
            name: Name::new("node"),
            total_bytes: bytes(self.total),
            available_bytes: bytes(self.total - self.used()),
            reserve_bytes: bytes(self.reserve),
        }
    }

    /// Runs for this long. `service` gives the service's size at each time from now.
    pub fn run(&mut self, seconds: f64, service: impl Fn(f64) -> f64) {
        for step in 0..(seconds / STEP).round() as u32 {
            let size = service(f64::from(step) * STEP);
            self.credit -= size - std::mem::replace(&mut self.service, size);
            self.steps += 1;
            self.run_jobs();
            self.note_results();
            self.pass();
            if self.steps.is_multiple_of(100) {
                self.tick();
            }
            if self.steps.is_multiple_of(20) {
                self.admit();
            }
        }
    }

    fn run_jobs(&mut self) {
        for job in &mut self.running {
            let is_parked = self
                .parking
                .parked()
                .iter()
                .any(|parked| parked.workload.id.0 == u64::from(job.id));
            job.parked_seconds = if is_parked { job.parked_seconds + STEP } else { 0.0 };
            self.results.longest_park = self.results.longest_park.max(job.parked_seconds);
            if is_parked && !job.cannot_be_stopped {
                continue;
            }
            let wanted = (job.peak - job.size).min(job.growth_per_second * STEP);
            let may_be_held = !job.policy.never_hold && !job.cannot_be_stopped;
            // A job that was held and released may take half a lead before it is held again.
            let allowed = (self.credit - mebibytes(LEAD)).max(self.credit.min(4.0)).max(0.0);
            let taken = if may_be_held { wanted.min(allowed) } else { wanted };
            job.is_held = may_be_held && taken > 0.0 && self.credit - taken < mebibytes(LEAD)
                || taken < wanted;
            (job.size, job.swapped) = (job.size + taken, (job.swapped - taken).max(0.0));
            self.credit -= taken;
            job.cpu_seconds += STEP;
            job.seconds_at_peak -= if wanted <= 0.0 { STEP } else { 0.0 };
        }
        self.results.finished +=
            self.running.extract_if(.., |job| job.seconds_at_peak <= 0.0).count() as u32;
    }

    fn note_results(&mut self) {
        let dip = self.used() + self.reserve - self.total;
        let share = self.used() / self.total;
        let results = &mut self.results;
        results.deepest_dip = results.deepest_dip.max(dip);
        results.dips +=
            u32::from(!std::mem::replace(&mut self.is_in_reserve, dip > 0.0) && dip > 0.0);
        results.mean_use += (share - results.mean_use) / f64::from(self.steps);
    }

    fn finish_paging(&mut self) -> Option<PagedOut> {
        self.paging.as_mut()?.1 -= STEP;
        let (step, _) = self.paging.take_if(|(_, left)| *left <= 0.0)?;
        let job = self.running.iter_mut().find(|job| u64::from(job.id) == step.workload.0)?;
        let moved =
            if self.swap_speed > Some(0.0) { mebibytes(step.amount).min(job.size) } else { 0.0 };
        (job.size, job.swapped) = (job.size - moved, job.swapped + moved);
        Some(PagedOut { workload: step.workload, moved: bytes(moved), swapped: bytes(moved) })
    }

    fn is_holding(&self) -> bool {
        let is_parked = |job: &Job| {
            self.parking.parked().iter().any(|parked| parked.workload.id == job.reading().id)
        };
        self.running.iter().any(|job| {
            job.is_held && !is_parked(job) && self.history.is_growing(&job.reading(), LEAD)
        })
    }

    /// One pass of the reflex.
    fn pass(&mut self) {
        let paged_out = self.finish_paging();
        let (pool, protect, now) = (self.pool(), Protect::default(), self.now());
        let input = parking::Input {
            settings: &self.settings,
            protect: &protect,
            pool: &pool,
            lead: LEAD,
            least_growth: LEAD,
            overrun: Bytes::mib(32),
            is_holding: self.is_holding(),
            may_dip: true,
            online_memory: self.is_crowded.then(|| bytes(self.service_at_tick)),
            turnover: &self.runs.turnover,
            paged_out,
        };
        let for_parking = |job: &Job| parking::Job {
            workload: job.workload(),
            size: bytes(job.size),
            swapped: bytes(job.swapped),
            recent_growth: self.history.recent_growth(&job.reading()),
            is_held: job.is_held,
            is_within_grant: job.is_admitted,
            longest_wait: if job.policy.never_hold {
                Duration::ZERO
            } else {
                job.longest_wait.unwrap_or(Duration::MAX)
            },
            is_active: job.reading().is_active,
            is_called_for: false,
        };
        let free_swap = self.swap_speed.map_or(Bytes::ZERO, |_| Bytes::mib(8192));
        let outcome = self.parking.step(
            input,
            || (self.running.iter().map(for_parking).collect(), free_swap),
            now,
        );
        if let Some((step, speed)) = outcome.page_out.zip(self.swap_speed) {
            self.paging.get_or_insert((
                step,
                if speed > 0.0 { mebibytes(step.amount) / speed } else { 0.0 },
            ));
        }

        let alerts = Alerts {
            lead: LEAD,
            is_holding: self.is_holding(),
            tolerance: outcome.tolerance,
            ..Alerts::default()
        };
        let input = memory::Input {
            settings: &self.settings,
            protect: &protect,
            pool: &pool,
            pending: Default::default(),
            brake: Brake::Hold { unholdable: Percent(0.0) },
            overrun_limit: None,
            stranded: false,
        };
        let mut state = std::mem::take(&mut self.memory);
        let outcome = memory::step_with(&mut state, &input, alerts, || self.candidates(), now);
        (self.memory, self.credit) = (state, mebibytes(outcome.credit.surplus()));
        for victim in outcome.evictions.iter().map(|eviction| eviction.victim.workload.id) {
            self.runs.note_eviction(victim, now);
            self.running.retain(|job| u64::from(job.id) != victim.0);
            self.results.evicted.push((self.seconds(), victim.0 as u32));
        }
    }

    fn candidates(&self) -> (Vec<Candidate>, Evidence) {
        let readings = Vec::from_iter(self.running.iter().map(Job::reading));
        let culprits = self.history.culprits(&readings, bytes(self.used()), LEAD);
        let candidate = |job: &Job| Candidate {
            held: job.is_held,
            culprit: culprits.contains(&job.reading().id),
            ..Candidate::of(&sample(job.workload(), job.size, job.swapped, 0.0))
        };
        let work = self.runs.all_work(self.now()).into_iter().collect();
        (self.running.iter().map(candidate).collect(), Evidence { work, ..Evidence::default() })
    }

    fn tick(&mut self) {
        self.service_at_tick = self.service;
        let service = Workload { id: CgroupId(0), name: Name::new("service"), offline: None };
        let jobs = self
            .running
            .iter()
            .map(|job| sample(job.workload(), job.size, job.swapped, job.cpu_seconds));
        let workloads = jobs.chain([sample(service, self.service, 0.0, 0.0)]).collect();
        let snapshot = Snapshot { at: self.now(), workloads, ..Snapshot::default() };
        self.history.note(&snapshot, bytes(self.used()));
        self.runs.step(&snapshot, &[]);
        let workload_in = |cgroup: &Path| {
            snapshot.workloads.iter().find(|sample| cgroup == sample.workload.name.as_str())
        };
        let is_running = |pid| self.running.iter().chain(&self.waiting).any(|job| job.id == pid);
        let headroom = self.pool().headroom();
        self.queue.observe(
            &snapshot,
            headroom,
            &self.runs,
            workload_in,
            is_running,
            &mut self.sizes,
        );
    }

    fn admit(&mut self) {
        let job_in =
            |cgroup: &Path| self.running.iter().find(|job| cgroup == job.id.to_string().as_str());
        let now = self.now();
        self.queue.remeasure(|cgroup| Some(bytes(job_in(cgroup)?.size)), now);
        let parked = self.parking.parked().iter().map(|job| job.needs).sum();
        let memory = admission::Memory {
            headroom: self.pool().headroom() - parked,
            most: bytes(self.total),
            is_short: false,
        };
        while let Some(job) = self.waiting.front() {
            let request = admission::Request {
                pid: job.id,
                becomes_the_job: true,
                user: None,
                cgroup: job.id.to_string().into(),
                job: Name::new("job"),
                memory: Some(bytes(job.peak)),
                priority: 0,
                since: Moment(job.id.into()),
            };
            if self.queue.ask(request, memory, Default::default(), &mut self.sizes, now)
                != Answer::Start
            {
                break;
            }
            self.running.extend(self.waiting.pop_front());
        }
    }
}
