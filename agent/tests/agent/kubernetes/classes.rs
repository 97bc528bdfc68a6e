use levee::platform::kubernetes::class::{classify, limits};
use levee::platform::kubernetes::known::Known;
use levee::platform::kubernetes::objects::{Pod, Quantity};
use levee_policies::snapshot::{Limit, OfflinePolicy};
use levee_policies::units::{Bytes, Millicores};
use serde_json::json;

use super::{knowing, marked, pod, settings};

fn class_after(config: &str, sightings: Vec<Pod>) -> Result<Option<OfflinePolicy>, String> {
    classify(knowing(sightings).pods().next().unwrap(), &settings(config))
}

fn is_offline(config: &str, pod: Pod) -> bool {
    class_after(config, vec![pod]).unwrap().is_some()
}

#[test]
fn the_label_decides_in_any_letter_case_and_a_malformed_one_is_a_warning() {
    let labelled = |value: &str| pod(&[("metadata/labels", json!({"levee.sh/class": value}))]);
    let by_namespace = "[[kubernetes.offline]]\nnamespaces = ['team']";
    assert!(is_offline("", labelled("offline")) && is_offline("", labelled("Offline")));
    assert!(!is_offline("", pod(&[])) && is_offline(by_namespace, pod(&[])));
    assert!(!is_offline(by_namespace, labelled("online")));
    for malformed in ["", "batch", "true"] {
        let warning = class_after(by_namespace, vec![labelled(malformed)]).unwrap_err();
        assert!(warning.contains("levee.sh/class"), "{warning}");
    }
}

#[test]
fn other_systems_markers_count_once_they_are_named_as_in_the_preset() {
    let preset = include_str!("../../../../policies/presets/kubernetes.toml");
    for (table, key, value) in [
        ("metadata/labels", "koordinator.sh/qosClass", "BE"),
        ("metadata/annotations", "volcano.sh/qos-level", "BE"),
        ("metadata/annotations", "katalyst.kubewharf.io/qos_level", "reclaimed_cores"),
        ("metadata/annotations", "mixer.kubernetes.io/app-class", "greedy"),
    ] {
        let with = |value: &str| pod(&[(table, json!({key: value}))]);
        assert!(is_offline(preset, with(value)) && !is_offline("", with(value)), "{key}");
        assert!(class_after(preset, vec![with(&"?".repeat(9999))]).unwrap_err().len() < 400);
    }
    let shared = json!({"katalyst.kubewharf.io/qos_level": "shared_cores"});
    assert!(!is_offline(preset, pod(&[("metadata/annotations", shared)])));
}

#[test]
fn a_selector_needs_all_of_its_tests_and_keeps_the_case_of_its_keys() {
    let config = "[[Kubernetes.Offline]]\nLabels = {'example.com/Batch-Tier' = 'Low'}\n\
                  annotations = {note = 'x'}\npriority-classes = ['batch']\nqos_classes = ['best-effort']";
    let all = [
        ("metadata/labels", json!({"example.com/Batch-Tier": "Low", "other": "label"})),
        ("metadata/annotations", json!({"note": "x"})),
        ("spec/priorityClassName", json!("batch")),
        ("status/qosClass", json!("BestEffort")),
    ];
    assert!(is_offline(config, pod(&all)));
    for left_out in 0..all.len() {
        let mut some = all.to_vec();
        some.remove(left_out);
        assert!(!is_offline(config, pod(&some)), "{left_out}");
    }
}

#[test]
fn a_setting_that_could_do_harm_is_refused() {
    for (config, expected) in [
        ("[[kubernetes.offline]]\npriority = 1", "would match every pod"),
        ("kubernetes.taint_effect = 'NoExecute'", "is not one of"),
        ("kubernetes.markers = ['vulcano']", "\"volcano\""),
        ("kubernetes.capacity.cpu_resource = 'cpu'", "is not a resource name"),
        ("kubernetes.capacity.memory_resource = 'levee.sh/batch-cpu'", "must differ"),
    ] {
        let error = format!("{:#}", crate::read_config(config).unwrap_err());
        assert!(error.contains(expected) && error.contains("levee.toml:1"), "{error}");
    }
}

#[test]
fn only_the_operator_grants_protection_and_chooses_the_namespaces() {
    let driver = || {
        let labels = json!({"levee.sh/class": "offline", "spark-role": "driver"});
        vec![pod(&[("metadata/labels", labels), ("spec/priority", json!(-5))])]
    };
    let plain = class_after("", driver()).unwrap().unwrap();
    assert_eq!((plain.protected, plain.priority, plain.queue), (false, -5, Some("team".into())));

    let treat = "[[kubernetes.treat]]\nlabels = {spark-role = 'driver'}\nprotected = true";
    assert!(class_after(treat, driver()).unwrap().unwrap().protected);
    assert!(!is_offline(treat, pod(&[("metadata/labels", json!({"spark-role": "driver"}))])));
    assert!(class_after("kubernetes.namespaces = ['batch']", driver()).is_err());
}

#[test]
fn a_label_counts_if_it_came_before_the_pod_ran() {
    let pending = pod(&[("status/phase", json!("Pending"))]);
    let offline = || pod(&[marked()]);
    assert!(class_after("", vec![pending, offline(), offline()]).unwrap().is_some());
    assert!(class_after("", vec![pod(&[]), offline(), offline()]).is_err());
    assert_eq!(class_after("", vec![offline(), pod(&[])]), Ok(None));
}

#[test]
fn neither_losing_its_owner_nor_a_flood_of_labels_makes_a_pod_offline() {
    let owner = json!([{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "1", "controller": true}]);
    let owned = pod(&[marked(), ("metadata/ownerReferences", owner)]);
    assert!(class_after("", vec![owned, pod(&[marked()])]).is_err());

    let mut labels = json!({"levee.sh/class": "online"});
    (0..500).for_each(|index| labels[format!("a{index}")] = json!(""));
    assert!(!is_offline(
        "[[kubernetes.offline]]\nnamespaces = ['team']",
        pod(&[("metadata/labels", labels)])
    ));
}

#[test]
fn a_checkpoint_of_format_1_still_tells_which_pods_are_offline() {
    let known = Known::load(&crate::sample("format-1/kubernetes.json")).unwrap();
    let offline = |config: &str| -> Vec<_> {
        let pods =
            known.pods().filter(|pod| matches!(classify(pod, &settings(config)), Ok(Some(_))));
        pods.map(|pod| pod.name.as_str()).collect()
    };
    assert_eq!(offline(""), ["job"]);
    assert_eq!(offline("kubernetes.allow.relabelled = true").len(), 2);
    assert_eq!(known.requested("levee.sh/batch-cpu"), 200);
}

#[test]
fn a_pod_is_limited_to_what_it_requests_unless_it_has_native_requests() {
    let asks = |cpu: &str, memory: &str| {
        let amounts = json!({"levee.sh/batch-cpu": cpu, "levee.sh/batch-memory": memory});
        json!({"resources": {"requests": amounts, "limits": amounts}})
    };
    let capacity = settings("kubernetes.capacity.advertise = true").capacity;
    let limits_of = |containers, first| {
        let known =
            knowing([pod(&[("spec/containers", containers), ("spec/initContainers", first)])]);
        limits(known.pods().next().unwrap(), &capacity)
    };
    let cpu = |count| Limit::Cpu { quota_millicores: Millicores(count) };
    let memory = |count| Limit::Memory { memory_bytes: Bytes::mib(count) };
    let mut sidecar = asks("100", "24Mi");
    sidecar["restartPolicy"] = json!("Always");
    assert_eq!(
        limits_of(
            json!([asks("1k", "1Gi"), asks("500", "1Gi")]),
            json!([sidecar, asks("2k", "1Mi")])
        ),
        [cpu(2100), memory(2072)]
    );

    let mut mixed = asks("500", "1Gi");
    mixed["resources"]["requests"]["memory"] = json!("1Gi");
    assert_eq!(limits_of(json!([mixed]), json!([])), [cpu(500)]);
    assert_eq!(limits_of(json!([asks("500", "1Gi"), {}]), json!([])), []);
    assert_eq!(limits_of(json!([asks("500", "1Gi")]), json!([{"restartPolicy": "Always"}])), []);
}

#[test]
fn quantities_read_as_kubernetes_writes_them() {
    for (text, expected) in [
        ("7", 7),
        ("2k", 2000),
        ("1536Mi", 3 << 29),
        ("12e6", 12_000_000),
        ("1E", 10_u64.pow(18)),
        ("1500m", 2),
    ] {
        let quantity: Quantity = serde_json::from_value(json!(text)).unwrap();
        assert_eq!(quantity.value(), Some(expected), "{text}");
    }
}
