use levee::model::config::Config;
use levee_policies::capacity::Model;
use levee_policies::settings::Mode;
use levee_policies::units::Bytes;
use levee_policies::units::Span;

use crate::{read_config, repository};

const CLEAN: &str = "[memory]\nmode = \"observe\"\nreserve = \"512 MiB\"\nmax_hold = \"3s\"\n\n\
                     [[host.offline]]\nchildren_of = \"batch.slice\"\nnever_hold = true\n";

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = read_config(CLEAN).unwrap();
    assert_ne!(clean, Config::default());
    for variant in [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace("512 MiB", "512Mi").replace("3s", "3000 MS"),
        CLEAN.replace("[memory]", "[Memory]").replace("observe", "OBSERVE"),
        CLEAN.replace('_', "-"),
        CLEAN.replace("batch.slice", "/sys/fs/cgroup/batch.slice/"),
    ] {
        assert_eq!(read_config(&variant).unwrap(), clean, "{variant}");
    }
}

#[test]
fn one_setting_leaves_the_others_at_their_defaults() {
    let mut expected = Config::default();
    expected.memory.stall.lasting = Span::secs(9);
    assert_eq!(read_config("[memory.stall]\nlasting = '9s'").unwrap(), expected);
}

#[test]
fn an_error_names_the_file_the_line_and_the_key() {
    for (text, expected) in [
        ("\n[memory]\nreserv = '1 GiB'", "levee.toml:3: memory.reserv: unknown field"),
        ("[memory]\r\nreserve = '512'", "levee.toml:2: memory.reserve: \"512\" has no unit"),
        ("[memory]\nreserve = 512", "levee.toml:2: memory.reserve: \"512\" has no unit"),
        (
            "[taints.high_disk]\nabove = '70%'\nclear_below = '80%'",
            "levee.toml:3: taints.high_disk.clear_below: it must be lower",
        ),
        ("\ncapacity.change_ratio = '1%'", "levee.toml:2: capacity.change_ratio: "),
        ("\nscratch.dirs = ['tmp']", "levee.toml:2: scratch.dirs: \"tmp\" must begin with /"),
        ("\n[[capacity.plan]]\ntime_zone = 'UTC'", "levee.toml:2: capacity.plan[0]: a plan needs"),
        ("[memory]\nmode = 'on'", "levee.toml:2: memory.mode: \"on\" is not"),
        ("[[host.offline]]\npriority = 1", "levee.toml:1: host.offline[0]: an entry needs"),
        ("[[host.offline]]\ncgroup = 'a/../b'", "levee.toml:2: host.offline[0].cgroup:"),
        ("dry_run = true\nDry-Run = false", "dry_run: set twice"),
        ("listen = 'here'\n[memory", "levee.toml:2:"),
    ] {
        let error = format!("{:#}", read_config(text).unwrap_err());
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_file_that_is_too_large_or_not_text_is_refused() {
    let error = |contents: &[u8]| format!("{:#}", read_config(contents).unwrap_err());
    assert!(error(&vec![b'#'; 2 << 20]).contains("larger than 1 MiB"));
    assert!(error(b"\xff\xfe[\0m\0").contains("as UTF-8 text"));
}

#[test]
fn every_example_in_the_manual_loads() {
    let pages = repository("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut examples = 0;
    for page in pages.chain([repository("README.md")]) {
        for block in std::fs::read_to_string(&page).unwrap().split("```toml\n").skip(1) {
            read_config(block.split("```").next().unwrap()).unwrap();
            examples += 1;
        }
    }
    assert!(examples > 0);
}

#[test]
fn a_plans_times_read_the_same_without_quotes() {
    let plan = |from, until| {
        read_config(format!(
            "[[capacity.plan]]\ntime_zone = 'UTC'\ncpu = 4\nfrom = {from}\nuntil = {until}"
        ))
        .unwrap()
    };
    assert_eq!(plan("08:00:00", "22:30:00"), plan("'8:00'", "'22:30'"));
    assert_eq!(
        plan("2026-12-24T08:00:00", "2026-12-26"),
        plan("'2026-12-24 08:00'", "'2026-12-26'")
    );
}

#[test]
fn each_preset_loads_and_means_what_it_says() {
    let dir = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../policies/presets");
    let presets = ["kubernetes", "yarn", "database", "dense"];
    let [kubernetes, yarn, database, dense] =
        presets.map(|it| Config::read(&dir.join(format!("{it}.toml"))).unwrap());
    assert_eq!(dir.read_dir().unwrap().count(), presets.len());
    assert_eq!((kubernetes.capacity.model, yarn.capacity.model), (Model::Reclaimed, Model::Ratio));
    assert!(database.host.offline[0].traits.never_hold);
    assert_eq!(dense.memory.node_reserve(Bytes::mib(4000)), Bytes::mib(80));
}

#[test]
fn a_pause_restrains_what_acts_on_work_and_a_dry_run_every_rule() {
    let enforcing = |config: Config| format!("{config:?}").matches("Enforce").count();
    let paused = Config::default().in_effect(true);
    assert_eq!(
        [paused.memory.mode, paused.cpu.mode, paused.taints.oom.mode],
        [Mode::Observe, Mode::Observe, Mode::Enforce]
    );
    // Parking, ExtremeKill and the stall rule go no further than `memory.mode`.
    assert_eq!(enforcing(Config { dry_run: true, ..Config::default() }.in_effect(false)), 3);
}
