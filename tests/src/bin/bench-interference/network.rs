//! A service's latency beside uploads and downloads on a slow link, and how well an allowance is kept.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use levee_tests::{
    FAR, Link, Load, Node, Samples, Scorecard, Task, Workload, kernel, megabits, table,
};
use nix::sys::signal::Signal;

const LINK: u32 = 20;
const GUARDED: &str = "network.link = '20 Mbit/s'";
const FIXED: &str = "network = { link = '20 Mbit/s', allowance = '5 Mbit/s' }";
/// The share of a full TCP segment on Ethernet that is data.
const PAYLOAD: f64 = 1448.0 / 1514.0;
const SECONDS: u64 = 8;
const REPEATS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flow {
    Upload,
    Download,
}

struct Bed {
    link: Link,
    job: Workload,
    flow: Flow,
    node: Node,
}

impl Bed {
    /// `config` is the agent's, if there is one.
    fn new(config: Option<&str>, flow: Flow, streams: u32) -> Result<Self> {
        let mut node = Node::new()?.quiet();
        let link = Link::new(&node)?.slowed_to(LINK)?;
        if let Some(config) = config {
            node = node.guard(config)?;
        }
        let task = if flow == Flow::Upload { Task::Upload(FAR) } else { Task::Download(FAR) };
        let job = node.after("batch/job", Load::Repeat(task, streams, 0))?;
        Ok(Self { link, job, flow, node })
    }

    /// The Mbit/s that the job's data takes on the link, over the next so many seconds.
    fn rate(&self, seconds: u64) -> Result<f64> {
        Ok(megabits(if self.flow == Flow::Upload { &self.link.far } else { &self.job }, seconds)?
            / PAYLOAD)
    }

    /// The service's p99 in milliseconds, and the job's rate.
    fn measure(&self) -> Result<[f64; 2]> {
        let service = self.node.after("service", Load::Requests(Task::Ask(FAR), 50))?;
        sleep(Duration::from_secs(3));
        service.run(Load::Forget)?;
        let rate = self.rate(SECONDS)?;
        Ok([service.run(Load::Latency(0.99))? as f64 / 1e3, rate])
    }
}

pub fn run(card: &mut Scorecard) -> Result<()> {
    let mut arms = vec![("Alone".to_owned(), None, Flow::Upload, 0)];
    for flow in [Flow::Upload, Flow::Download] {
        arms.push((format!("8 {flow:?}s, unguarded"), None, flow, 8));
        arms.extend(
            [1, 8, 32]
                .map(|streams| (format!("{streams} {flow:?}s"), Some(GUARDED), flow, streams)),
        );
    }
    let mut samples = vec![[Samples::default(), Samples::default()]; arms.len()];
    for _ in 0..REPEATS {
        for ((name, config, flow, streams), samples) in arms.iter().zip(&mut samples) {
            let figures = Bed::new(*config, *flow, *streams)?.measure()?;
            println!("{name}: {figures:.2?}");
            samples.iter_mut().zip(figures).for_each(|(samples, figure)| samples.add(figure));
        }
    }
    let medians =
        Vec::from_iter(samples.iter().map(|figures| figures.each_ref().map(Samples::median)));
    let rows = arms
        .iter()
        .zip(&medians)
        .map(|((name, ..), [p99, rate])| [name.clone(), format!("{p99:.1}"), format!("{rate:.1}")]);
    println!(
        "\n{}",
        table(
            [&format!("Median of {REPEATS}"), "Service p99, ms", "Batch work, Mbit/s"],
            rows.collect()
        )
    );
    // The service's requests and their acknowledgements take about 1% of the link.
    let (alone, spare) = (medians[0][0], f64::from(LINK) * 0.99);
    for ((name, ..), [p99, rate]) in
        arms.iter().zip(&medians).filter(|((_, config, ..), _)| config.is_some())
    {
        card.at_most(&format!("{name}: p99 above alone"), p99 - alone, 5.0, "ms");
        card.at_least(&format!("{name}: spare bandwidth kept"), 100.0 * rate / spare, 70.0, "%");
    }
    fixed_allowance(card)?;
    online_traffic(card)
}

fn fixed_allowance(card: &mut Scorecard) -> Result<()> {
    for (flow, streams) in
        [Flow::Upload, Flow::Download].into_iter().flat_map(|flow| [(flow, 1), (flow, 8)])
    {
        let bed = Bed::new(Some(FIXED), flow, streams)?;
        sleep(Duration::from_secs(3));
        let error = 100.0 * (bed.rate(2 * SECONDS)? / 5.0 - 1.0).abs();
        card.at_most(
            &format!("{streams} {flow:?}s: error of a 5 Mbit/s allowance"),
            error,
            10.0,
            "%",
        );
    }
    let bed = Bed::new(Some(FIXED), Flow::Upload, 0)?;
    // UDP shows the moment at which the limit ends. TCP would first have to wake up.
    bed.job.run(Load::Repeat(Task::Datagrams(FAR), 1, 2))?;
    sleep(Duration::from_secs(3));
    let sent = || kernel::figure("/sys/class/net/link0/statistics/tx_bytes", "");
    let began = Instant::now();
    bed.node.agent()?.signal(Signal::SIGKILL)?;
    while began.elapsed() < Duration::from_secs(SECONDS) {
        let (before, at) = (sent()?, Instant::now());
        sleep(Duration::from_millis(50));
        if (sent()? - before) as f64 * 8.0 / at.elapsed().as_secs_f64() > 10e6 {
            break;
        }
    }
    card.at_most(
        "From the agent's death to the limit's end",
        began.elapsed().as_secs_f64(),
        1.0,
        "s",
    );
    Ok(())
}

/// A service that fills the link by itself, with a job that could be limited but is idle.
fn online_traffic(card: &mut Scorecard) -> Result<()> {
    let bed = Bed::new(Some(FIXED), Flow::Upload, 0)?;
    let _service = bed.node.after("service", Load::Repeat(Task::Upload(FAR), 2, 0))?;
    sleep(Duration::from_secs(3));
    card.at_least(
        "The link that an online upload gets",
        100.0 * bed.rate(SECONDS)? / f64::from(LINK),
        95.0,
        "%",
    );
    let agent = bed.node.agent()?;
    card.at_most(
        "Online packets dropped",
        agent.metric("levee_network_dropped_packets_total", &[])?,
        0.0,
        "",
    );
    let cost = |probe| -> Result<f64> {
        Ok(1e9 * agent.metric("levee_probe_run_seconds_total", &[probe])?
            / agent.metric("levee_probe_runs_total", &[probe])?)
    };
    card.note("The probe's time for each packet, emulated", cost("network")?, "ns");
    card.note("The load probe's time for each context switch, for scale", cost("load")?, "ns");
    Ok(())
}
