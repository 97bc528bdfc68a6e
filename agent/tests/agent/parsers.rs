//! Seeded properties of the agent's own parsers. Those of quantities are beside the rules.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::Path;

use levee::cgroup::keyed;
use levee::model::audit::{Action, Record};
use levee::model::config::Listen;
use levee::model::config::host::PathPattern;
use levee::model::config::yarn::Endpoint;
use levee::platform::kubernetes::layout::pod_uid;
use levee::platform::yarn::ids::ContainerId;
use levee::record::audit_log::AuditLog;
use levee::record::checkpoint::Checkpoint;
use levee::sys::state_dir::Versioned;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::{read_config, sample};

/// Settings with a parser of their own, with `@` for the value.
const SETTINGS: &[&str] = &[
    "listen = @",
    "memory.reserve = @",
    "memory.max_hold = @",
    "probes.memory = @",
    "capacity.model = @",
    "taints.high_disk.policy = @",
    "yarn.resource_managers = [@]",
    "host.offline = [{ unit = @ }]",
    "host.offline = [{ cgroup = @ }]",
    "kubernetes.capacity.cpu_resource = @",
    "kubernetes.offline = [{ qos_classes = [@] }]",
];

/// `text` with some of its bytes replaced, and perhaps cut short.
fn damaged(text: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    (vec(any::<(Index, u8)>(), 0..4), any::<Option<Index>>()).prop_map(move |(changes, end)| {
        let mut bytes = text.clone();
        changes.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
        bytes.truncate(end.map_or(text.len(), |end| end.index(text.len())));
        bytes
    })
}

fn file(path: impl AsRef<Path>) -> Vec<u8> {
    let bytes = std::fs::read(&path).unwrap_or_default();
    assert!(!bytes.is_empty(), "cannot read {}", path.as_ref().display());
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0x1e7ee),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_value_of_a_setting_is_taken_or_refused_by_its_line(
        setting in select(SETTINGS),
        value in r"[\[\]*?/:.%0-9a-z -]{0,12}|\PC{0,6}|\x1b\[2J",
    ) {
        let text = setting.replace('@', &serde_json::to_string(&value).unwrap());
        if let Err(error) = read_config(format!("\n{text}")) {
            let error = format!("{error:#}");
            prop_assert!(error.contains("levee.toml:2: ") && !error.contains("unknown field"), "{}", error);
            prop_assert!(!error.contains('\x1b'));
        }
    }

    #[test]
    fn a_damaged_configuration_is_read_or_refused_by_its_name(
        text in damaged(file(concat!(env!("CARGO_MANIFEST_DIR"), "/../policies/presets/database.toml"))),
    ) {
        let error = read_config(text).err().map(|error| format!("{error:#}"));
        prop_assert!(error.is_none_or(|it| it.contains("levee.toml") && !it.contains('\x1b')));
    }

    #[test]
    fn a_path_matches_itself_however_it_is_written_and_nothing_above_or_below(
        parts in vec("[a-z0-9_@-][a-z0-9_.@-]{0,8}", 1..4),
        top in select(&["", "/", "./", "/sys/fs/cgroup/"][..]),
        joint in "/{1,2}",
    ) {
        let pattern: PathPattern = format!("{top}{}{joint}", parts.join(&joint)).parse().unwrap();
        let path: std::path::PathBuf = parts.iter().collect();
        prop_assert!(pattern.matches(&path) && !pattern.matches(&path.join("child")));
        prop_assert!(!pattern.matches(path.parent().unwrap()));
        let escape = format!("{}/../x", path.display());
        prop_assert!(escape.parse::<PathPattern>().is_err());
    }

    #[test]
    fn an_address_reads_back(ip in any::<std::net::IpAddr>(), port in 1..u16::MAX) {
        let address = SocketAddr::new(ip, port);
        prop_assert_eq!(format!(" {address} ").to_uppercase().parse(), Ok(Listen(address)));
        let endpoint: Endpoint = format!("{address}/").parse().unwrap();
        prop_assert_eq!(endpoint.to_string(), format!("http://{address}"));
    }

    #[test]
    fn an_endpoint_is_never_more_than_a_scheme_and_a_server(text in "(https?://)?[a-c:/?#@0-9.]{0,9}") {
        if let Ok(endpoint) = text.parse::<Endpoint>() {
            let shown = endpoint.to_string();
            prop_assert!(!shown.split_once("://").unwrap().1.contains(['/', '?', '#', '@']));
            prop_assert_eq!(shown.parse(), Ok(endpoint));
        }
    }

    #[test]
    fn a_container_id_gives_its_application_and_nothing_that_could_change_a_url(
        epoch in "(e[0-9]{1,3}_)?",
        application in "[0-9]{13}_[0-9]{4,6}",
        attempt in 1..100_u32,
        (place, intruder) in (any::<Index>(), "[^0-9_e]"),
    ) {
        let mut text = format!("container_{epoch}{application}_{attempt:02}_000001");
        let id = ContainerId::parse(&text).unwrap();
        prop_assert_eq!((id.application, id.attempt), (format!("application_{application}"), attempt));
        text.insert_str(place.index(text.len()), &intruder);
        prop_assert_eq!(ContainerId::parse(&text), None);
    }

    #[test]
    fn a_pods_uid_is_the_same_under_either_cgroup_driver(uid in "[0-9a-f]{8}(-[0-9a-f]{4}){4}") {
        let by_systemd = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for name in [format!("pod{uid}"), by_systemd] {
            prop_assert_eq!(pod_uid(OsStr::new(&name)), Some(uid.clone()));
        }
    }

    #[test]
    fn a_counter_is_not_mistaken_for_one_whose_name_it_begins(key in "[a-z]{1,6}", value in any::<u64>()) {
        let others = format!("{key}_more 1\nmore_{key} 2\n");
        prop_assert_eq!(keyed(&others, &key), None);
        prop_assert_eq!(keyed(&format!("{others}{key} {value}\n"), &key), Some(value));
    }

    #[test]
    fn a_damaged_zoneinfo_is_missing_or_has_a_total(text in damaged(file(sample("zoneinfo")))) {
        let node = levee::observe::node::parse(&String::from_utf8_lossy(&text), 4096);
        prop_assert!(node.is_none_or(|it| it.total.0 > 0));
    }

    #[test]
    fn a_checkpoint_that_is_cut_short_is_never_taken_for_a_whole_one(end in any::<Index>()) {
        let whole = file(sample("format-1/policy/checkpoint.json"));
        let part = &whole[..end.index(whole.trim_ascii_end().len())];
        prop_assert!(Versioned::<Checkpoint>::parse(part, 1).is_err());
    }

    #[test]
    fn an_audit_record_reads_back_after_any_rubbish(rubbish in any::<Vec<u8>>(), summary in any::<String>()) {
        let log = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&log, rubbish).unwrap();
        let record = Record::new(Action::Hold, summary);
        AuditLog::new(log.path().into()).append(&record).unwrap();
        let last = levee::record::audit_log::read(log.path()).unwrap().pop().unwrap().unwrap();
        prop_assert_eq!(last.summary, record.summary);
    }
}
