//! The network allowance, on a link that leads to a server in another namespace.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use levee_tests::{
    FAR, FAR_EXEMPT, FAR_V6, Link, Load, NETWORK_BLOCK, Node, PORT, Task, Workload, expect, levee,
    levee_json, megabits, text, wait_until,
};
use nix::sys::signal::Signal;
use serde_json::Value;

/// An allowance far below what an emulated guest can move over a veth.
pub const FIXED: &str = "network.allowance = '4 Mbit/s'\ncpu.mode = 'off'\n";

fn streams(task: Task, count: u32) -> Load {
    Load::Repeat(task, count, 0)
}

/// Waits until about the fixed allowance reaches `receiver`.
pub fn wait_until_limited(receiver: &Workload) -> Result<()> {
    wait_until("the allowance to be kept", || {
        let rate = megabits(receiver, 3)?;
        println!("{rate:.2} Mbit/s");
        Ok((2.5..4.8).contains(&rate))
    })
}

fn wait_until_unlimited(receiver: &Workload) -> Result<()> {
    wait_until("traffic far above the allowance", || Ok(megabits(receiver, 1)? > 20.0))
}

fn dropped(node: &Node) -> Result<f64> {
    node.agent()?.settle()?;
    node.agent()?.metric("levee_network_dropped_packets_total", &[])
}

#[test]
fn a_service_answers_promptly_beside_uploads_and_downloads_that_get_most_of_the_link() -> Result<()>
{
    let node = Node::new()?;
    let link = Link::new(&node)?.slowed_to(20)?;
    let node = node.guard("network.link = '20 Mbit/s'\ncpu.mode = 'off'")?;
    let service = node.after("service", Load::Requests(Task::Ask(FAR), 50))?;

    for (name, task) in
        [("batch/upload", Task::Upload(FAR)), ("batch/download", Task::Download(FAR))]
    {
        let job = node.after(name, streams(task.clone(), 8))?;
        let receiver = if matches!(task, Task::Upload(_)) { &link.far } else { &job };
        wait_until("the streams to fill the link", || Ok(megabits(receiver, 3)? > 10.0))?;
        wait_until("prompt answers", || {
            service.run(Load::Forget)?;
            let rate = megabits(receiver, 5)?;
            let p90 = service.run(Load::Latency(0.9)).unwrap_or(i64::MAX);
            println!("{name}: {rate:.1} Mbit/s, and a p90 of {p90} µs");
            Ok(rate > 10.0 && p90 < 25_000)
        })?;
        job.start(Load::Exit)?;
    }

    let records = node.agent()?.records(&["throttle"])?;
    let limited = Vec::from_iter(records.iter().map(|it| {
        format!("{} {}", text(&it["workload"]), text(&it["figures"]["limit"]["direction"]))
    }));
    assert_eq!(limited, ["batch/upload egress", "batch/download ingress"]);
    assert!(node.agent()?.victims()?.is_empty());
    node.agent()?.ensure_replays("throttle")
}

#[test]
fn a_pod_behind_a_veth_keeps_to_the_allowance_over_tcp_and_udp_and_both_versions_of_ip()
-> Result<()> {
    let node = Node::new()?;
    let link = Link::new(&node)?;
    let pod = link.pod(&node, "batch/pod")?;
    let node = node.guard(FIXED)?;

    for server in [FAR, FAR_V6] {
        pod.run(streams(Task::Download(server), 2))?;
        wait_until_limited(&pod)?;
        pod.run(Load::Rest)?;
        pod.run(Load::Repeat(Task::Datagrams(server), 1, 4))?;
        wait_until_limited(&link.far)?;
        pod.run(Load::Rest)?;
    }
    pod.run(streams(Task::Upload(FAR_V6), 1))?;
    wait_until_limited(&link.far)?;

    // Any error in sending would have ended the pod.
    assert!(pod.is_running() && dropped(&node)? > 0.0);
    Ok(())
}

#[test]
fn online_work_loopback_the_node_itself_and_listed_networks_are_never_limited() -> Result<()> {
    let node = Node::new()?;
    let link = Link::new(&node)?;
    let (pod, service) = (link.pod(&node, "batch/pod")?, node.after("service", Load::Serve(PORT))?);
    pod.run(Load::Serve(PORT))?;
    let node = node.guard(&format!("{FIXED}network.exempt = ['10.77.0.0/16']"))?;
    let job = node.idle("batch/job")?;
    let at = |address: [u8; 4]| SocketAddr::from((Ipv4Addr::from(address), PORT));

    for (client, server) in [
        (&service, FAR),
        (&job, at([127, 0, 0, 1])),
        (&job, at([10, 9, 0, 1])),
        (&job, at([10, 8, 0, 2])),
        (&pod, at([10, 8, 0, 1])),
        (&pod, at([10, 8, 0, 2])),
        (&pod, FAR_EXEMPT),
    ] {
        println!("{} downloads from {server}", client.name);
        client.run(streams(Task::Download(server), 1))?;
        wait_until_unlimited(client)?;
        client.run(Load::Rest)?;
    }

    assert_eq!(dropped(&node)?, 0.0);
    job.run(streams(Task::Download(FAR), 1))?;
    wait_until_limited(&job)
}

#[test]
fn the_limit_ends_with_a_pause_and_when_the_agent_stops_or_dies() -> Result<()> {
    let node = Node::new()?;
    let link = Link::new(&node)?;
    let node = node.guard(FIXED)?;
    let (agent, _job) = (node.agent()?, node.after("batch/job", streams(Task::Upload(FAR), 4))?);
    wait_until_limited(&link.far)?;

    levee("pause")?;
    wait_until_unlimited(&link.far)?;
    wait_until("a record of what it would have done", || {
        Ok(agent.records(&["throttle"])?.iter().any(|it| it["dry_run"] == true))
    })?;
    levee("resume")?;
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        wait_until_limited(&link.far)?;
        agent.signal(signal)?;
        wait_until_unlimited(&link.far)?;
        agent.signal(Signal::SIGCONT)?;
    }
    Ok(())
}

#[test]
fn no_connection_fails_when_far_too_many_share_the_lowest_allowance() -> Result<()> {
    let node = Node::new()?;
    let link = Link::new(&node)?;
    let node = node.guard("network.allowance = '64 kbit/s'\ncpu.mode = 'off'")?;
    node.agent()?.settle()?;

    let job = node.after("batch/job", streams(Task::Upload(FAR), 40))?;

    // TCP gives up on a socket that has been refused for about eight seconds.
    let rate = megabits(&link.far, 25)?;
    expect!(rate < 1.0, "{rate} Mbit/s got through");
    assert!(job.is_running());
    Ok(())
}

#[test]
fn without_a_speed_it_only_counts_and_says_so() -> Result<()> {
    let node = Node::new()?;
    let _link = Link::new(&node)?;
    levee_tests::run("ip route delete default")?;
    let node = node.guard("cpu.mode = 'off'")?;
    let (agent, job) = (node.agent()?, node.after("batch/job", streams(Task::Download(FAR), 1))?);
    wait_until_unlimited(&job)?;
    wait_until("`levee top` to show the traffic", || {
        let rates: Vec<Value> = serde_json::from_value(levee_json("top")?)?;
        Ok(rates.iter().any(|it| it["received_bytes_per_second"].as_f64() > Some(1e6)))
    })?;

    job.run(Load::Rest)?;

    agent.watch_for(2)?;
    let counted = agent.metric("levee_workload_network_bytes_total", &["batch/job", "ingress"])?;
    let kernels =
        levee_tests::kernel::figure("/sys/class/net/link0/statistics/rx_bytes", "")? as f64;
    // The veth counts one set of headers for many segments, and the probe counts a set for each.
    assert!((1.0..1.06).contains(&(counted / kernels)), "{counted} against {kernels}");
    assert!(kernels > NETWORK_BLOCK as f64 * 100.0 && dropped(&node)? == 0.0);
    assert!(levee("status")?.contains("traffic is only counted"));
    assert_eq!(levee_json("status")?["network_allowance"]["link_bits_per_second"], Value::Null);
    Ok(())
}

#[test]
fn a_plan_caps_iperf_on_a_link_whose_speed_the_interface_gives() -> Result<()> {
    let node = Node::new()?;
    let _link = Link::new(&node)?;
    let plan = "capacity.plan = [{ time_zone = 'UTC', network = '0.04%' }]\ncpu.mode = 'off'";
    let node = node.guard(plan)?;
    let _server = node
        .after("far", Load::exec("nsenter --net=/run/netns/far iperf3 -s --logfile /dev/null"))?;
    node.agent()?.watch_for(2)?;

    for protocol in ["", "-u -b 20M"] {
        let client = format!("iperf3 -c 10.9.0.2 -t 6 -J --logfile /tmp/iperf.json {protocol}");
        let status = node.after("batch/iperf", Load::exec(&client))?.exit_status()?;

        let report: Value = serde_json::from_slice(&std::fs::read("/tmp/iperf.json")?)?;
        std::fs::remove_file("/tmp/iperf.json")?;
        assert!(status.success() && report["error"].is_null(), "{report}");
        let rate =
            report["end"]["sum_received"]["bits_per_second"].as_f64().unwrap_or_default() / 1e6;
        expect!((1.0..5.0).contains(&rate), "iperf3 {protocol} got {rate} Mbit/s");
    }
    Ok(())
}
