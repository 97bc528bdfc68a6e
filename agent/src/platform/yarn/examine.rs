//! What `levee doctor` finds out about YARN. It only reads.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use levee_policies::settings::Protect;

use super::http::Http;
use super::known::Known;
use super::resizer::least_allocation;
use super::resource_manager::ResourceManager;
use super::survey::Surveyor;
use super::{Seen, Settings, node_manager, plugin};
use crate::cgroup::Cgroup;
use crate::model::finding::Finding;
use crate::platform::vital::vital_cgroups;

/// The number of readings, `GAP` apart, that it takes to tell a container that has no cgroup from
/// one that is being started.
const ROUNDS: u64 = 3;
const GAP: Duration = Duration::from_secs(1);

pub(crate) async fn examine(settings: &Settings, root: &Arc<Cgroup>) -> Result<Vec<Finding>> {
    let manager = ResourceManager::new(Http::new(settings.into())?);
    let info = node_manager::info(&manager.http).await;
    let registered = async {
        let Ok(info) = &info else { bail!("the node's id is not known") };
        let node = manager.node(&info.id).await?;
        ensure!(
            node.other_resources.is_empty(),
            "a resize would take away {:?}",
            node.other_resources
        );
        let least = least_allocation(&manager, settings).await?;
        Ok(format!(
            "has {} {} at {}, and allocates at least {least}",
            info.id, node.state, node.size
        ))
    };
    let mut findings = vec![
        Finding::required("YARN container cgroups", cgroups(settings, root, &manager.http).await),
        Finding::optional(
            "NodeManager",
            info.as_ref().map(|it| format!("answers as {}", it.id)).map_err(|it| anyhow!("{it}")),
            "the node is not resized, and taints keep nothing out",
            "start it, or set yarn.node_manager",
        ),
        Finding::optional(
            "ResourceManager",
            registered.await,
            "the node is not resized, and queues, priorities and masters are not known",
            "check yarn.resource_managers, yarn.user, yarn.keytab and yarn.ca_file",
        ),
    ];
    if settings.plugin {
        findings.push(Finding::optional(
            "NodeManager plug-in",
            plugin::ping(&settings.plugin_socket).await.map(|()| "answers".into()),
            "evictions count against their tasks",
            "put levee-yarn.jar on the NodeManager's class path, and add sh.levee.yarn.LeveePlugin \
             to yarn.nodemanager.container-state-transition-listener.classes",
        ));
    }
    Ok(findings)
}

async fn cgroups(settings: &Settings, root: &Arc<Cgroup>, http: &Http) -> Result<String> {
    let (mut surveyor, rules) = (Surveyor::default(), (settings, &Protect::default()));
    for round in 0..ROUNDS {
        let containers = node_manager::containers(http).await.unwrap_or_default();
        let seen = Seen { containers, round, ..Seen::default() };
        if let Some(problem) =
            surveyor.survey(root, rules, (&Known::default(), &seen), &vital_cgroups(root)).not_ready
        {
            bail!(problem);
        } else if !surveyor.has_doubts() {
            break;
        }
        tokio::time::sleep(GAP).await;
    }
    Ok(format!("{} in {}", surveyor.containers.len(), settings.cgroup))
}
