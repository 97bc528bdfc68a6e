use levee::config::Config;
use levee_policies::units::Span;

use crate::read_config;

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
fn a10_one_setting_leaves_the_others_at_their_defaults() {
    let mut expected = Config::default();
    expected.memory.stall.lasting = Span::secs(9);
    assert_eq!(read_config("[memory.stall]\nlasting = '9s'").unwrap(), expected);
}

#[test]
fn a10_an_error_names_the_file_the_line_and_the_key() {
    for (text, expected) in [
        ("\n[memory]\nreserv = '1 GiB'", "levee.toml:3: memory.reserv: unknown field"),
        ("[memory]\r\nreserve = '512'", "levee.toml:2: memory.reserve: \"512\" has no unit"),
        ("[memory]\nreserve = 512", "levee.toml:2: memory.reserve: invalid type"),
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
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pages = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut examples = 0;
    for page in pages.chain([root.join("README.md")]) {
        for block in std::fs::read_to_string(&page).unwrap().split("```toml\n").skip(1) {
            read_config(block.split("```").next().unwrap()).unwrap();
            examples += 1;
        }
    }
    assert!(examples > 0);
}
