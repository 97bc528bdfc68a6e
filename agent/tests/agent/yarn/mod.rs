//! The YARN platform, on trees of plain directories and against servers on the loopback.

mod containers;
mod replies;

use levee::model::config::yarn::Endpoint;
use levee_policies::capacity::Model;

use crate::read_config;

const ENABLED: &str = "yarn.resource_managers = ['rm:8088']\n";

#[test]
fn an_address_reads_the_same_as_people_write_it_or_is_refused() {
    for text in ["rm:8088", " HTTP://RM:8088/ ", "http://rm:8088"] {
        assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), "http://rm:8088");
    }
    assert!("https://[::1]:8090".parse::<Endpoint>().unwrap().is_tls());
    for text in
        ["", "ftp://rm", "rm:8088/cluster", "rm1:8088,rm2:8088", "me@rm:1", "rm:99999", "rm?x"]
    {
        assert!(text.parse::<Endpoint>().is_err(), "{text}");
    }
}

#[test]
fn the_ratio_model_is_the_default_and_a_table_that_does_nothing_is_refused() {
    let model = |more: &str| read_config(format!("{ENABLED}{more}")).unwrap().capacity.model;
    assert_eq!(
        [model(""), model("capacity.model = 'reclaimed'")],
        [Model::Ratio, Model::Reclaimed]
    );
    let error = |text: &str| read_config(text).unwrap_err().to_string();
    assert!(error("yarn.user = 'levee'").contains("yarn.resource_managers: name one"));
    assert!(error(&format!("{ENABLED}yarn.keytab = 'x'")).contains(":2: yarn.keytab"));
}

#[test]
fn the_sidecar_example_has_a_valid_configuration() {
    let manifest = include_str!("../../../../deploy/yarn/sidecar.yaml");
    let (_, after) = manifest.split_once("levee.toml: |\n").unwrap();
    let config = read_config(after.split_once("---").unwrap().0).unwrap();
    assert!(config.scope.is_some() && config.yarn.is_enabled());
}

#[test]
fn of_the_nodes_that_could_hold_the_largest_container_only_the_first_stays_large() {
    use levee::platform::yarn::anchor::choose;
    use levee::platform::yarn::replies::Size;
    let size = |memory_mb| Size { memory_mb, vcores: 4 };
    let nodes =
        || [("c", 9000), ("a", 1024), ("b", 8192)].map(|(id, mb)| (id.into(), size(mb))).into();
    assert_eq!(choose("c", size(8192), nodes()).as_deref(), Some("b"));
    assert_eq!(choose("b", size(8192), nodes()), None);
    assert_eq!(choose("c", size(9000), nodes()), None);
}
