use std::collections::BTreeMap;
use std::path::Path;

use levee_policies::admission::{
    Answer, Conditions, JobSizes, MAX_WAITERS, Memory, Queue, Request,
};
use levee_policies::jobs::Jobs;
use levee_policies::snapshot::{OfflinePolicy, Sample, Snapshot};
use levee_policies::taints::high_load;
use levee_policies::units::{Bytes, Headroom, Name};

use crate::fixtures::{at, private, sample};

/// A node on which batch work could have 1,000 MiB. Jobs are known by their PID.
#[derive(Default)]
struct Node {
    queue: Queue,
    sizes: JobSizes,
    runs: Jobs,
    seconds: f64,
    online: u64,
    /// The size of each running job.
    jobs: BTreeMap<u32, u64>,
    dead: Vec<u32>,
    /// The runnable threads, on two cores.
    runnable: Option<u32>,
    /// The limit on all jobs together.
    limit: Option<u64>,
    is_short: bool,
    is_tainted: bool,
}

fn job(pid: u32, mebibytes: Option<u64>) -> Request {
    Request {
        pid,
        becomes_the_job: true,
        user: None,
        cgroup: pid.to_string().into(),
        job: Name::new("report"),
        memory: mebibytes.map(Bytes::mib),
        priority: 0,
        since: at(f64::from(pid) / 1e4),
    }
}

impl Node {
    fn started(mut self) -> Self {
        (0..3).for_each(|_| self.tick());
        self
    }

    fn memory(&self) -> Memory {
        let used = Bytes::mib(self.online + self.jobs.values().sum::<u64>());
        let most = Bytes::mib(1000);
        let node = Memory { headroom: Headroom::ZERO + most - used, most, is_short: self.is_short };
        let of_jobs = Bytes::mib(self.jobs.values().sum());
        self.limit.map_or(node, |limit| node.within(Bytes::mib(limit), of_jobs))
    }

    fn answer(&mut self, request: Request) -> Answer {
        let spare = |runnable| high_load::Settings::default().spare_threads(runnable, 2.0);
        let conditions = Conditions {
            is_tainted: self.is_tainted,
            spare_threads: self.runnable.and_then(spare),
        };
        self.queue.ask(request, self.memory(), conditions, &mut self.sizes, at(self.seconds))
    }

    fn admits(&mut self, pid: u32, mebibytes: u64) -> bool {
        self.answer(job(pid, Some(mebibytes))) == Answer::Start
    }

    fn tick(&mut self) {
        self.seconds += 1.0;
        let running = |(pid, size): (&u32, &u64)| Sample {
            memory: private(*size),
            ..sample(&pid.to_string(), Some(OfflinePolicy::default()))
        };
        let service = Sample { memory: private(self.online), ..sample("service", None) };
        let workloads = self.jobs.iter().map(running).chain([service]).collect();
        let snapshot = Snapshot { at: at(self.seconds), workloads, ..Snapshot::default() };
        self.runs.step(&snapshot, &[]);
        let workload_in = |cgroup: &Path| {
            snapshot.workloads.iter().find(|it| cgroup == it.workload.name.as_str())
        };
        let (headroom, is_running) = (self.memory().headroom, |pid| !self.dead.contains(&pid));
        self.queue.observe(
            &snapshot,
            headroom,
            &self.runs,
            workload_in,
            is_running,
            &mut self.sizes,
        );
    }

    fn grow(&mut self, pid: u32, mebibytes: u64) {
        self.jobs.insert(pid, mebibytes);
        self.tick();
    }

    fn finish(&mut self, pid: u32) {
        self.jobs.remove(&pid);
        self.dead.push(pid);
        self.tick();
    }

    fn room(&self) -> Bytes {
        self.queue.summary(self.memory(), at(self.seconds)).room_bytes
    }
}

#[test]
fn what_an_admitted_job_has_yet_to_take_is_counted_once_until_it_ends() {
    let mut node = Node::default().started();
    assert!(node.admits(1, 600) && !node.admits(2, 600));
    for (size, room) in [(100, 400), (600, 400), (700, 300), (50, 400)] {
        node.grow(1, size);
        assert_eq!(node.room(), Bytes::mib(room), "at {size} MiB");
    }
    node.finish(1);
    assert!(node.admits(2, 600));
}

#[test]
fn small_jobs_do_not_pass_a_large_one_but_a_higher_priority_does() {
    let mut node = Node::default().started();
    assert!(node.admits(1, 600) && !node.admits(2, 900));
    assert_eq!(
        node.answer(job(3, Some(100))),
        Answer::Wait { need: Bytes::mib(100), room: Bytes::mib(400), ahead: 1 }
    );
    assert_eq!(node.answer(Request { priority: 1, ..job(4, Some(100)) }), Answer::Start);
    node.finish(1);
    assert!(!node.admits(3, 100) && node.admits(2, 900));
}

#[test]
fn a_waiter_holds_up_nobody_if_it_cannot_fit_has_died_or_has_gone_silent() {
    let mut beside_a_service = Node { online: 500, ..Node::default() }.started();
    assert!(!beside_a_service.admits(1, 900) && beside_a_service.admits(2, 100));

    for (has_died, ticks) in [(true, 1), (false, 5)] {
        let mut node = Node::default().started();
        assert!(node.admits(1, 600) && !node.admits(2, 900) && !node.admits(3, 100));
        node.dead.extend(has_died.then_some(2));
        (0..ticks).for_each(|_| node.tick());
        assert!(node.admits(3, 100));
    }
}

#[test]
fn a_growing_service_keeps_the_room_that_it_is_heading_for() {
    let mut node = Node::default().started();
    for _ in 0..5 {
        node.online += 50;
        node.tick();
    }
    assert!(!node.admits(1, 400));
    (0..4).for_each(|_| node.tick());
    assert!(node.admits(1, 400));
}

#[test]
fn a_job_that_is_larger_than_the_node_is_refused_and_a_taint_keeps_all_waiting() {
    let mut node = Node { is_tainted: true, ..Node::default() }.started();
    assert_eq!(node.answer(job(1, Some(1001))), Answer::NeverFits { most: Bytes::mib(1000) });
    assert!(!node.admits(2, 1));
}

#[test]
fn a_job_of_unknown_size_waits_while_memory_is_short_and_has_room_kept_for_a_while() {
    let mut node = Node { is_short: true, ..Node::default() }.started();
    assert_ne!(node.answer(job(1, None)), Answer::Start);
    node.is_short = false;
    assert_eq!(node.answer(job(1, None)), Answer::Start);
    assert_eq!(node.room(), Bytes::mib(744));
    (0..10).for_each(|_| node.grow(1, 20));
    assert_eq!(node.room(), Bytes::mib(980));
}

#[test]
fn a_job_is_expected_to_need_what_it_did_before_but_never_kept_out_of_an_empty_node() {
    for (peak, room) in [(500, 450), (1000, 100)] {
        let mut node = Node::default().started();
        node.answer(job(1, None));
        node.grow(1, peak);
        node.grow(1, 10);
        node.finish(1);
        assert_eq!(node.answer(job(2, None)), Answer::Start);
        assert_eq!(node.room(), Bytes::mib(room));
    }
}

#[test]
fn the_room_for_a_unit_outlasts_the_process_that_asked_and_is_not_kept_twice() {
    let of_unit =
        |pid| Request { becomes_the_job: false, cgroup: "1".into(), ..job(pid, Some(600)) };
    let mut node = Node::default().started();
    assert_eq!(node.answer(of_unit(7)), Answer::Start);
    node.finish(7);
    assert_eq!(node.room(), Bytes::mib(400));
    (0..9).for_each(|_| node.grow(1, 10));
    assert_eq!(node.room(), Bytes::mib(400));
    assert_eq!(node.answer(of_unit(8)), Answer::Start);
    node.finish(1);
    (0..5).for_each(|_| node.tick());
    assert!(node.queue.is_idle());
}

#[test]
fn the_queue_is_bounded() {
    let mut node = Node { is_tainted: true, ..Node::default() }.started();
    (0..2 * MAX_WAITERS as u32).for_each(|pid| assert!(!node.admits(pid, 1)));
    assert_eq!(node.queue.summary(node.memory(), at(0.0)).waiting.len(), MAX_WAITERS);
}

#[test]
fn after_a_restart_nothing_starts_until_the_waiters_have_had_time_to_return() {
    let mut node = Node { jobs: [(9, 700)].into(), ..Node::default() };
    assert_eq!(node.answer(job(2, Some(1))), Answer::NotReady);
    assert_eq!(node.answer(job(1, Some(600))), Answer::NotReady);
    assert!(!node.started().admits(2, 1));
}

#[test]
fn offline_growth_since_the_last_tick_does_not_shrink_what_a_job_is_taken_to_need() {
    let mut node = Node::default().started();
    node.jobs.insert(9, 940);
    let answer = node.answer(job(1, None));
    assert_eq!(answer, Answer::Wait { need: Bytes::mib(256), room: Bytes::mib(60), ahead: 0 });
}

#[test]
fn less_is_kept_for_a_growing_service_where_jobs_often_finish() {
    let room_with = |finishing: u64| {
        let mut node = Node::default().started();
        for _ in 0..25 {
            node.runs.turnover.note_finish(Bytes::mib(finishing), at(node.seconds + 1.0));
            node.online += 20;
            node.tick();
        }
        node.room()
    };
    assert_eq!((room_with(0), room_with(50)), (Bytes::mib(300), Bytes::mib(470)));
}

#[test]
fn a_job_that_waits_for_one_that_never_ends_lets_others_pass_but_is_not_starved_by_them() {
    let mut node = Node { jobs: [(9, 300)].into(), ..Node::default() }.started();
    let large = Request { since: at(node.seconds), ..job(1, Some(800)) };
    let small = |pid| Request { since: at(10.0), ..job(pid, Some(300)) };
    let lets_pass = |node: &mut Node, pid| {
        node.tick();
        assert_ne!(node.answer(large.clone()), Answer::Start);
        node.answer(small(pid)) == Answer::Start
    };
    assert_eq!((1..400).find(|_| lets_pass(&mut node, 2)), Some(300));

    node.grow(2, 300);
    node.finish(9);
    assert!(!(0..1000).any(|_| lets_pass(&mut node, 3)));
    node.finish(2);
    assert_eq!(node.answer(large), Answer::Start);
}

#[test]
fn a_jobs_size_is_learnt_although_its_next_run_asks_before_the_next_tick() {
    for becomes_the_job in [true, false] {
        let mut node = Node::default().started();
        let run = |pid| Request { becomes_the_job, cgroup: "1".into(), ..job(pid, None) };
        node.answer(run(1));
        node.grow(1, 600);
        node.jobs.clear();
        assert_eq!(node.answer(run(2)), Answer::Start);
        assert!(node.room() <= Bytes::mib(400) && node.sizes != JobSizes::default());

        node.is_short = true;
        node.finish(2);
        (0..5).for_each(|_| node.tick());
        assert_ne!(node.answer(run(3)), Answer::Start);
    }
}

#[test]
fn a_limit_on_the_offline_root_bounds_the_room_and_what_a_job_is_taken_to_need() {
    let mut node = Node { limit: Some(200), ..Node::default() }.started();
    assert_eq!(node.answer(job(1, Some(201))), Answer::NeverFits { most: Bytes::mib(200) });
    assert!(node.admits(2, 150) && !node.admits(3, 150));
    node.finish(3);
    node.finish(2);
    assert_eq!(node.answer(job(4, None)), Answer::Start);
}

#[test]
fn on_busy_cpus_one_job_runs_and_the_others_start_in_order_as_the_load_falls() {
    let mut node = Node { runnable: Some(9), ..Node::default() }.started();
    assert!(node.admits(1, 10) && !node.admits(2, 10) && !node.admits(3, 10));
    node.runnable = Some(3);
    assert!(!node.admits(3, 10) && node.admits(2, 10));
    node.runnable = Some(4);
    assert!(!node.admits(3, 10));
}

#[test]
fn an_ordinary_user_can_neither_jump_the_queue_nor_fill_it_nor_keep_its_room() {
    let mut node = Node::default().started();
    let of_user = |pid, size| Request { user: Some(1000), since: at(0.0), ..job(pid, Some(size)) };
    assert_eq!(node.answer(of_user(1, 900)), Answer::Start);
    node.jobs.insert(1, 10);
    let roots = || Request { since: at(1.0), ..job(2, Some(500)) };
    assert!(matches!(node.answer(roots()), Answer::Wait { ahead: 0, .. }));

    assert!(matches!(node.answer(of_user(3, 500)), Answer::Wait { ahead: 1, .. }));
    assert!((4..2000).all(|pid| node.answer(of_user(pid, 500)) != Answer::Start));
    assert_eq!(node.queue.summary(node.memory(), at(node.seconds)).waiting.len(), 65);

    (0..61).for_each(|_| node.tick());
    assert_eq!(node.answer(roots()), Answer::Start);
}
