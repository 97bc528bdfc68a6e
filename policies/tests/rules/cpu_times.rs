use levee_policies::snapshot::{Cpu, CpuTimes, Sample};

use crate::fixtures::{private, sample};

fn after_running(seconds: f64) -> Sample {
    let mut sample = sample("service", None);
    sample.cpu =
        Some(Cpu { used_seconds: seconds, kernel_seconds: seconds / 3.0, ..Cpu::default() });
    sample.signals.waited_seconds = Some(seconds / 7.0);
    sample.signals.waited_behind_offline_seconds = Some(seconds / 11.0);
    sample.signals.wait_caused_seconds = None;
    sample
}

#[test]
fn a_sample_is_rebuilt_exactly_from_its_stored_cpu_times() {
    let (mut rebuilt, after) = (after_running(1.0), after_running(1.1));
    let stored = serde_json::to_string(&CpuTimes::if_only_change(&rebuilt, &after)).unwrap();

    serde_json::from_str::<CpuTimes>(&stored).unwrap().write_into(&mut rebuilt);

    assert_eq!(rebuilt, after);
}

#[test]
fn any_other_change_needs_the_whole_sample() {
    let changes: [fn(&mut Sample); 5] = [
        |it| it.memory = private(12_345),
        |it| it.populated ^= true,
        |it| it.cpu.iter_mut().for_each(|cpu| cpu.throttled_periods += 1),
        |it| it.signals.waited_seconds = None,
        |it| it.signals.wait_caused_seconds = Some(0.0),
    ];
    for change in changes {
        let mut after = after_running(1.1);
        change(&mut after);
        assert_eq!(CpuTimes::if_only_change(&after_running(1.0), &after), None);
    }
}
