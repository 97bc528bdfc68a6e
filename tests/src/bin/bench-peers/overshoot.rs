//! How far past one line each guard lets each runaway go, and what else is lost.

use std::collections::BTreeMap;

use anyhow::Result;
use levee_tests::{RESERVE, Samples, Scorecard, mib, publish, table};
use serde_json::json;

use crate::arena::{Arena, Run, Runaway};
use crate::chart;
use crate::guard::Guard;

const ROUNDS: usize = 3;
const HEADROOM: i64 = mib(250);
const PACED: [Runaway; 2] = [Runaway::Paced(100), Runaway::Paced(200)];

pub fn measure(card: &mut Scorecard) -> Result<()> {
    let mut arena = Arena::new()?;
    arena.leave(RESERVE + HEADROOM)?;
    let (mut runs, mut configurations) = (BTreeMap::<_, Vec<Run>>::new(), BTreeMap::new());
    for round in 1..=ROUNDS {
        println!("Round {round} of {ROUNDS}");
        for guard in Guard::ALL {
            let running = guard.start(RESERVE)?;
            configurations.insert(guard, running.configuration.clone());
            for runaway in PACED.into_iter().chain(Runaway::AT_FULL_SPEED) {
                runs.entry((runaway, guard)).or_default().push(arena.run(runaway, RESERVE)?);
            }
        }
    }
    configurations.iter().for_each(|(guard, text)| println!("\n{guard}: {text}"));

    let of = |key, figure: fn(&Run) -> f64| Samples::from_iter(runs[&key].iter().map(figure));
    let overshoot = |runaway, guard| of((runaway, guard), |it| it.overshoot_mib);
    // Levee's probe is then no part of it.
    let rate = |runaway| of((runaway, Guard::None), |it| it.mib_per_second).median();
    let row = |(&(runaway, guard), all): (&(Runaway, Guard), &Vec<Run>)| {
        let (past, stall) = (overshoot(runaway, guard), of((runaway, guard), |it| it.stall_ms));
        [
            format!("{runaway} ({:.0} MiB/s)", rate(runaway)),
            guard.to_string(),
            format!("{:.1} / {:.1}", past.median(), past.worst()),
            format!("{:.0} / {:.0}", stall.median(), stall.worst()),
            all.iter().map(|it| it.kernel_kills).sum::<i64>().to_string(),
            all.iter().map(|it| it.bystanders_lost).sum::<usize>().to_string(),
        ]
    };
    let header = [
        "Runaway",
        "Guard",
        "MiB past the line",
        "Service's stall, ms",
        "Kernel kills",
        "Bystanders lost",
    ];
    println!("\nMedian / worst of {ROUNDS}\n\n{}", table(header, runs.iter().map(row).collect()));

    for runaway in Runaway::AT_FULL_SPEED {
        let worst = overshoot(runaway, Guard::Levee).worst();
        let best_peer = Guard::PEERS
            .map(|peer| overshoot(runaway, peer).worst())
            .into_iter()
            .fold(f64::INFINITY, f64::min);
        let most = if runaway == Runaway::Populated { 16.0 } else { 4.0 };
        card.at_most(&format!("Worst overshoot, {runaway}"), worst, most, "MiB");
        card.at_most("  against a quarter of the best peer's", worst, best_peer / 4.0, "MiB");
    }
    let ours = || runs.iter().filter(|((_, guard), _)| *guard == Guard::Levee).flat_map(|it| it.1);
    card.at_most("Bystanders lost", ours().map(|it| it.bystanders_lost as f64).sum(), 0.0, "");
    card.at_most("Kernel OOM kills", ours().map(|it| it.kernel_kills as f64).sum(), 0.0, "");

    let by_rate = [PACED[0], PACED[1], Runaway::Small, Runaway::Huge];
    let curve = |guard| (guard, by_rate.map(|it| (rate(it), overshoot(it, guard))).to_vec());
    publish("overshoot.svg", &chart::overshoot_by_rate(&Guard::ALL.map(curve))?);
    card.detail("configurations", configurations);
    let entry = |((runaway, guard), runs): (&(Runaway, Guard), _)| json!({"runaway": runaway.to_string(), "guard": guard, "runs": runs});
    card.detail("results", Vec::from_iter(runs.iter().map(entry)));
    Ok(())
}
