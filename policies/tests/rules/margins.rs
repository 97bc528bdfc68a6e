use levee_policies::memory::margins::Machine;
use levee_policies::units::Bytes;

const SMALL: Machine = Machine { cpus: 2, page_size: Bytes(4096) };
const MANY_CPUS: Machine = Machine { cpus: 384, page_size: Bytes(4096) };
const LARGE_PAGES: Machine = Machine { cpus: 128, page_size: Bytes(65536) };

#[test]
fn a_small_machine_has_the_least_margins() {
    let (size, reserve) = (Bytes::mib(2048), Bytes::mib(300));
    let margins = [SMALL.least_growth(), SMALL.lead(size), SMALL.overrun(size, reserve)];
    assert_eq!(margins, [8, 8, 32].map(Bytes::mib));
}

#[test]
fn margins_exceed_the_error_in_a_large_machines_counters() {
    let size = Bytes::mib(512 * 1024);
    for (machine, stat_error, counter_error) in [(MANY_CPUS, 96, 187), (LARGE_PAGES, 512, 1000)] {
        assert_eq!(machine.least_growth(), Bytes::mib(stat_error));
        assert!(machine.stopping_distance() >= Bytes::mib(counter_error + stat_error));
        assert!(machine.lead(size) >= machine.stopping_distance().times(2.0));
        assert!(machine.overrun(size, size.times(0.05)) >= Bytes::mib(2 * counter_error));
    }
}

#[test]
fn margins_leave_most_of_a_small_pool_and_half_of_its_reserve() {
    assert_eq!(MANY_CPUS.lead(Bytes::mib(256)), Bytes::mib(16));
    assert_eq!(MANY_CPUS.overrun(Bytes::mib(512 * 1024), Bytes::mib(200)), Bytes::mib(100));
}

#[test]
fn all_cpus_together_keep_back_at_most_an_eighth_of_the_credit() {
    for (cpus, credit, batch) in
        [(2, 1024, 4096), (384, 16 << 10, 4096), (384, 3072, 1024), (384, 0, 0)]
    {
        let machine = Machine { cpus, page_size: Bytes(4096) };
        assert_eq!(machine.cpu_batch(Bytes::mib(credit)), Bytes(batch << 10), "{cpus} CPUs");
    }
}
