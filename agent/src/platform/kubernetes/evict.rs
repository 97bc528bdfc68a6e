//! Evicting a pod through the API server.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use kube::Api;
use kube::api::{DeleteParams, EvictParams, Patch, PatchParams, Preconditions};
use serde_json::json;

use super::api::{self, Failure, Shared, call};
use super::pod::Pod;
use super::{class, objects};
use crate::model::audit::Record;
use crate::platform::PlatformEvent;
use crate::platform::remote::Backoff;

/// The shortest grace period. With zero, the Pod object would be deleted before its containers are
/// known to have exited.
pub const LEAST_GRACE_SECONDS: u64 = 1;
const GONE: u16 = 404;
const TOO_MANY: u16 = 429;
/// How long after a kill a disruption budget may be overridden. After that the pod is still
/// evicted, but only as the budget allows.
const EMERGENCY: Duration = Duration::from_secs(600);

/// Evicts a pod. On success the pod has the condition `DisruptionTarget`, and is being deleted.
pub async fn evict(
    shared: &Shared,
    pod: &Pod,
    grace_seconds: u64,
    insist: bool,
) -> Result<(), Failure> {
    let pods = Api::<objects::Pod>::namespaced(shared.client.clone(), &pod.namespace);
    let options = DeleteParams {
        grace_period_seconds: grace_seconds.max(LEAST_GRACE_SECONDS).try_into().ok(),
        // The pod's name may have been reused by another pod, which may be online.
        preconditions: Some(Preconditions { uid: Some(pod.uid.clone()), resource_version: None }),
        ..DeleteParams::default()
    };
    let eviction = EvictParams { delete_options: Some(options.clone()), ..EvictParams::default() };
    let outcome = match call(pods.evict(&pod.name, &eviction)).await {
        Err(refusal) if insist && is_refusal(&refusal) && is_still_due(shared, pod) => {
            let record = Record::of_override(pod.title(), &refusal.to_string());
            let removed = remove(&pods, pod, &options, &record.id).await;
            removed.map(|()| drop(shared.outbox.news.send(PlatformEvent::Record(Box::new(record)))))
        }
        outcome => outcome.map(drop),
    };
    outcome.or_else(|failure| if failure.code() == GONE { Ok(()) } else { Err(failure) })?;
    shared.known.send_modify(|known| known.amend(&pod.uid, |pod| pod.terminating = true));
    Ok(())
}

/// Whether the pod should still be evicted. The API server may take seconds to answer, during which
/// the agent can be paused or the pod can become online.
fn is_still_due(shared: &Shared, pod: &Pod) -> bool {
    let (known, settings) = (shared.known.borrow(), shared.settings.borrow());
    let (rules, enforces) = &*settings;
    let is_due =
        |now: &Arc<Pod>| !now.terminating && matches!(class::classify(now, rules), Ok(Some(_)));
    *enforces && known.pods.as_ref().and_then(|pods| pods.get(&pod.uid)).is_some_and(is_due)
}

/// Whether the eviction was refused by a disruption budget, by several budgets at once, or by an
/// admission rule. A fault of the API server, its storage or a webhook is no refusal.
pub fn is_refusal(failure: &Failure) -> bool {
    let Failure::Status(status) = failure else { return false };
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    let by_budget = status.code == TOO_MANY && causes.any(|it| it.reason == "DisruptionBudget");
    let by_several = status.code == 500 && status.message.contains("PodDisruptionBudget");
    // The agent's own lack of a permission protects no particular pod.
    let lacks_permission = status.code == 403 && status.message.contains("is forbidden: User");
    by_budget || by_several || ([400, 403, 422].contains(&status.code) && !lacks_permission)
}

/// Marks and deletes the pod as the Eviction API does, but without checking any disruption budget.
async fn remove(
    pods: &Api<objects::Pod>,
    pod: &Pod,
    options: &DeleteParams,
    id: &str,
) -> Result<(), Failure> {
    let condition = json!({
        "type": "DisruptionTarget", "status": "True", "reason": "EvictionByLevee",
        "message": format!("The node was out of memory (Levee's action {id})"),
        "lastTransitionTime": api::now(),
    });
    // A patch that names another pod's UID is rejected.
    let patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}});
    call(pods.patch_status(&pod.name, &PatchParams::default(), &Patch::Strategic(patch))).await?;
    call(pods.delete(&pod.name, options)).await.map(drop)
}

/// Makes sure that each killed pod is also deleted, since the kubelet might otherwise restart it.
pub async fn remove_killed_pods(shared: Arc<Shared>) {
    let (mut known, mut settings) = (shared.known.subscribe(), shared.settings.subscribe());
    let mut backoff = Backoff::default();
    loop {
        settings.mark_unchanged();
        let mut due: Vec<_> =
            known.borrow_and_update().pods().filter(|it| it.killed_at.is_some()).cloned().collect();
        due.retain(|pod| is_still_due(&shared, pod));
        let is_recent = |at: SystemTime| at.elapsed().unwrap_or_default() < EMERGENCY;
        let ask =
            |pod| evict(&shared, pod, LEAST_GRACE_SECONDS, pod.killed_at.is_some_and(is_recent));
        let outcomes = join_all(due.iter().map(Arc::as_ref).map(ask)).await;
        let trouble = due.iter().zip(outcomes).find_map(|(pod, outcome)| {
            Some(format!(
                "the pod {} was killed but has yet to leave: {}",
                pod.title(),
                outcome.err()?
            ))
        });
        let failed = trouble.is_some();
        shared.troubles.set("evictions", trouble);
        if failed {
            backoff.wait().await;
            continue;
        }
        backoff = Backoff::default();
        tokio::select! {
            _ = known.changed() => {}
            _ = settings.changed() => {}
        }
    }
}
