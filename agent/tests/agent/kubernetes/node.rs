use levee::model::config::kubernetes::Effect;
use levee::model::status::label_value;
use levee::platform::kubernetes::known::Known;
use levee::platform::kubernetes::node::{Offer, Patch, Wanted};
use levee::platform::kubernetes::objects::Node;
use levee::platform::kubernetes::pod::Pod;
use levee_policies::taints::Taint;
use levee_policies::units::Millicores;
use serde_json::{Value, json};

fn node(metadata: Value, spec: Value, status: Value) -> Node {
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

#[test]
fn a_patch_keeps_all_that_is_not_levees_and_names_the_version_that_it_read() {
    let theirs = json!({"key": "levee.sh/theirs", "effect": "NoExecute", "timeAdded": "2027-01-01T00:00:00Z"});
    let labels = json!({"levee.sh/cpuarch": "x86_64", "levee.sh/pool": "batch"});
    let node = node(
        json!({"resourceVersion": "7", "labels": labels}),
        json!({"taints": [{"key": "levee.sh/oom", "effect": "NoSchedule"}, theirs]}),
        json!({}),
    );
    let wanted = Wanted {
        taints: [(Taint::HighLoad, Effect::PreferNoSchedule)].into(),
        ..Wanted::default()
    };
    let expected = json!({
        "metadata": {"resourceVersion": "7", "labels": {"levee.sh/cpuarch": null}, "annotations": {}},
        "spec": {"taints": [theirs, {"key": "levee.sh/high-load", "effect": "PreferNoSchedule"}]},
    });
    assert_eq!(wanted.next_patch(&node, ""), Some(Patch::Node(expected)));
}

#[test]
fn no_less_is_advertised_than_is_requested_and_the_same_amount_is_not_written_again() {
    let advertises = |present: &str, offered, requested| {
        let amounts = json!({"levee.sh/batch-cpu": present});
        let listed = json!({"annotations": {"levee.sh/resources": "levee.sh/batch-cpu"}});
        let node = node(listed, json!({}), json!({"capacity": amounts, "allocatable": amounts}));
        let resources = [("levee.sh/batch-cpu".into(), Offer { offered, requested })].into();
        Wanted { resources, ..Wanted::default() }.next_patch(&node, "").map(|patch| match patch {
            Patch::Status(it) => it["status"]["allocatable"]["levee.sh/batch-cpu"].clone(),
            Patch::Node(it) => it,
        })
    };
    assert_eq!(advertises("2k", Some(2000), 0), None);
    assert_eq!(advertises("2k", None, 500), None);
    assert_eq!(advertises("2k", Some(0), 500), Some(json!("500")));
    assert_eq!(advertises("0", None, 500), Some(json!("500")));
}

#[test]
fn a_resource_is_withheld_while_less_is_offered_than_pods_request_and_before_it_rises() {
    let (name, mut status) = ("levee.sh/batch-cpu", crate::status());
    let settings = crate::read_config("kubernetes.capacity.advertise = true").unwrap().kubernetes;
    let pod = Pod { requests: [(name.into(), 500)].into(), ..Pod::default() };
    let known = Known { pods: Some([(String::new(), pod.into())].into()), ..Known::default() };
    let mut offering = |millicores| {
        status.capacity.as_mut().unwrap().offered.cpu_millicores = Millicores(millicores);
        let Wanted { resources, withheld, .. } = Wanted::of(&status, &known, &settings);
        Wanted { resources, withheld, ..Wanted::default() }
    };
    let amounts = json!({name: "800"});
    let listed =
        json!({"annotations": {"levee.sh/resources": "levee.sh/batch-cpu,levee.sh/batch-memory"}});
    let node = node(listed, json!({}), json!({"capacity": amounts, "allocatable": amounts}));
    let written = |wanted: &Wanted| match wanted.next_patch(&node, "") {
        Some(Patch::Status(patch)) => patch["status"]["allocatable"].get(name).cloned(),
        other => panic!("{other:?}"),
    };

    assert_eq!(written(&offering(499)), Some(Value::Null));
    assert!(offering(499).is_overdrawn(&node));
    assert_eq!(written(&offering(500)), Some(json!("500")));
    assert_eq!(offering(500).before_a_rise(&node), None);
    assert_eq!(written(&offering(900).before_a_rise(&node).unwrap()), Some(Value::Null));
}

#[test]
fn the_kubelets_own_resources_are_never_removed() {
    let listed = json!({"annotations": {"levee.sh/resources": "cpu"}});
    let node = node(listed, json!({}), json!({"capacity": {"cpu": "2"}}));
    let Some(Patch::Node(patch)) = Wanted::default().next_patch(&node, "") else { panic!() };
    assert_eq!(patch["metadata"]["annotations"], json!({"levee.sh/resources": null}));
}

#[test]
fn any_text_gives_a_valid_label() {
    assert_eq!(
        label_value("Intel(R) Xeon(R) Gold 6338 CPU @ 2.00GHz"),
        "Intel-R-Xeon-R-Gold-6338-CPU-2.00GHz"
    );
    assert_eq!(label_value(" _été_ "), "t");
    assert_eq!(label_value(&format!("{} tail", "x".repeat(62))), "x".repeat(62));
}

#[test]
fn a_malformed_pause_is_a_warning_and_no_pause() {
    let paused = |value: &str| Known { pause: Some(value.into()), ..Known::default() }.is_paused();
    assert_eq!([paused(" TRUE"), paused("false")], [Ok(true), Ok(false)]);
    assert!(paused("maybe").unwrap_err().contains("levee.sh/paused"));
}
