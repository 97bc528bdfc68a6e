//! `cargo xtask bench memory`: how far past the reserve memory goes, how soon Levee acts, and
//! whether it harms more than it must.

use std::time::Instant;

use anyhow::Result;
use levee_tests::{Load, Node, Pages, Samples, Scorecard, as_mib, mib};

const RUNS: usize = 10;

/// Overshoots in MiB, and the allocation rates behind them in MiB a second.
#[derive(Default)]
struct Runs {
    overshoot: Samples,
    rate: Samples,
}

impl Runs {
    fn add(&mut self, overshoot: i64, allocated: i64, began: Instant) {
        self.overshoot.add(as_mib(overshoot));
        self.rate.add(as_mib(allocated) / began.elapsed().as_secs_f64());
    }

    fn score(&self, card: &mut Scorecard, what: &str, target: f64) {
        let what = format!("{what} at {:.0} MiB/s: worst of {RUNS}", self.rate.median());
        card.at_most(&what, self.overshoot.worst(), target, "MiB");
        card.note("  median", self.overshoot.median(), "MiB");
    }
}

fn main() -> Result<()> {
    let node = Node::new()?.quiet().guard("")?;
    let agent = node.agent()?;
    let _bystanders = node.bystanders(5, mib(10))?;
    let service = node.after("service", Load::Grow(mib(800), Pages::Huge))?;
    let mut card = Scorecard::default();

    println!("An offline allocator runs into the reserve");
    offline(&node)?.score(&mut card, "Past the reserve, offline allocator", 4.0);
    println!("Online work grows into the reserve");
    online(&node)?.score(&mut card, "Past the reserve, online growth", 16.0);

    let needless = agent.victims()?.len().abs_diff(2 * RUNS);
    let mut reaction = Samples::default();
    for record in agent.records(&["evict"])? {
        record["reaction_seconds"].as_f64().into_iter().for_each(|it| reaction.add(it * 1e3));
    }
    let what = format!("Probe's wake-up to the kill: median of {}", reaction.count());
    card.at_most(&what, reaction.median(), 5.0, "ms");
    card.note("  worst", reaction.worst(), "ms");
    card.at_most("Evictions beyond those needed", needless as f64, 0.0, "");

    println!("An offline reader streams 6 GiB with 20 MiB of headroom");
    let reader = node.idle("batch/reader")?;
    service.run(Load::GrowUntilAvailable(node.reserve + mib(20)))?;
    let holds = agent.metric("levee_holds_total", &[])?;
    reader.run(Load::Read(node.sparse_file(mib(6144))?, 1))?;
    agent.settle()?;
    card.at_most(
        "Holds of a file reader",
        agent.metric("levee_holds_total", &[])? - holds,
        0.0,
        "",
    );
    card.at_most("Kernel OOM kills", node.kernel_oom_kills()? as f64, 0.0, "");
    card.finish("memory")
}

/// The allocator's peak, against the headroom that there was before it began.
fn offline(node: &Node) -> Result<Runs> {
    let mut runs = Runs::default();
    for run in 0..RUNS {
        let offender = node.idle(&format!("batch/offender-{run}"))?;
        node.agent()?.settle()?;
        let room = node.headroom()? + offender.figure("memory.current", "")?;
        let began = Instant::now();
        offender.start(Load::growing())?;
        offender.wait_until_evicted()?;
        runs.add(offender.peak()? - room, offender.peak()?, began);
    }
    Ok(runs)
}

/// The least available memory that the service itself sees, looking after each mebibyte.
fn online(node: &Node) -> Result<Runs> {
    let (mut runs, grower) = (Runs::default(), node.idle("grower")?);
    for run in 0..RUNS {
        let idler = node.after(&format!("batch/idler-{run}"), Load::resident(mib(300)))?;
        node.agent()?.settle()?;
        let (growth, began) = (node.headroom()? + mib(100), Instant::now());
        let least = grower.run(Load::GrowWatching(growth))?;
        runs.add(node.reserve - least, growth, began);
        idler.wait_until_evicted()?;
        grower.run(Load::Free)?;
    }
    Ok(runs)
}
