//! Taking Levee off every node of a cluster, once its agents have been deleted.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::core::{Request, Resource};
use kube::{Api, Client, ResourceExt};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::api::{self, call};
use super::node::Wanted;
use super::objects::{Node, Pod};
use super::publisher::{CONFLICT, reconcile};

const AT_ONCE: usize = 50;
const PAGE: u32 = 200;
const ATTEMPTS: usize = 20;
const POD_DEADLINE: Duration = Duration::from_secs(120);

/// Removes Levee's marks from every node. `node_pod` is a pod, as JSON, that removes Levee's files
/// from the node on which it runs.
pub async fn uninstall(node_pod: Option<&str>, out: &mut impl Write) -> Result<()> {
    let template = node_pod.map(serde_json::from_str::<Value>).transpose();
    let template = template.context("--node-pod is not JSON")?;
    ensure!(template.iter().all(|pod| pod["spec"].is_object()), "--node-pod has no `spec`");
    let client = api::client().await?;
    let (nodes, mut page) = (Api::<Node>::all(client.clone()), ListParams::default().limit(PAGE));
    let mut marked = Vec::new();
    loop {
        let list = call(nodes.list(&page)).await.context("cannot list the nodes")?;
        let is_marked = |node: &Node| Wanted::default().next_patch(node, "").is_some();
        let is_selected = |node: &Node| template.as_ref().is_some_and(|pod| selects(pod, node));
        marked.extend(list.items.into_iter().filter(|node| is_marked(node) || is_selected(node)));
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            break;
        }
    }

    let clean = async |node: &Node| {
        // Remove the files first. That succeeds only once the agent has exited, and so cannot mark
        // the node again.
        let files = match &template {
            Some(template) => run_on(&client, node, template.clone()).await,
            None => Ok(()),
        };
        (node.name_any(), files, unmark(&client, &node.name_any()).await)
    };
    let (mut outcomes, mut failed) =
        (stream::iter(&marked).map(clean).buffer_unordered(AT_ONCE), 0);
    while let Some((name, files, marks)) = outcomes.next().await {
        if let Err(error) = files {
            writeln!(out, "warning: {name} keeps Levee's files: {error:#}")?;
        }
        match marks {
            Ok(()) => writeln!(out, "{name} has none of Levee's marks now.")?,
            Err(error) => {
                failed += 1;
                writeln!(out, "{name} could not be changed: {error:#}")?;
            }
        }
    }
    ensure!(failed == 0, "{failed} node(s) still have Levee's marks");
    Ok(())
}

/// Whether the pod's `nodeSelector` matches the node. A dry run leaves files but no marks, so only
/// the selector shows where it ran.
fn selects(pod: &Value, node: &Node) -> bool {
    let has =
        |(key, value): (&String, &Value)| node.labels().get(key).is_some_and(|it| value == it);
    pod["spec"]["nodeSelector"].as_object().is_some_and(|labels| labels.iter().all(has))
}

async fn unmark(client: &Client, name: &str) -> Result<()> {
    for _ in 0..ATTEMPTS {
        let Some(node) = call(Api::<Node>::all(client.clone()).get_opt(name)).await? else {
            return Ok(());
        };
        match reconcile(client, &node, &Wanted::default()).await {
            Err(failure) if failure.code() == CONFLICT => {}
            outcome => return Ok(outcome?),
        }
    }
    bail!("others keep changing it")
}

async fn run_on(client: &Client, node: &Node, mut pod: Value) -> Result<()> {
    let is_ready = |it: &Value| it["type"] == "Ready" && it["status"] == "True";
    ensure!(node.status.conditions.iter().any(is_ready), "it is not ready");
    pod["spec"]["nodeName"] = node.name_any().into();
    let path = Pod::url_path(&(), Some(client.default_namespace()));
    let request = Request::new(path).create(&PostParams::default(), pod.to_string().into())?;
    let name = call(client.request::<Pod>(request)).await?.name_any();

    let pods = Api::<Pod>::default_namespaced(client.clone());
    let finish = async {
        loop {
            sleep(Duration::from_secs(2)).await;
            match call(pods.get(&name)).await.as_ref().map(|pod| pod.status.phase.as_str()) {
                Ok("Succeeded") => return Ok(()),
                Ok("Failed") => bail!("the pod {name} failed"),
                _ => {}
            }
        }
    };
    let outcome = timeout(POD_DEADLINE, finish).await;
    call(pods.delete(&name, &DeleteParams::default())).await?;
    outcome.with_context(|| format!("the pod {name} did not finish"))?
}
