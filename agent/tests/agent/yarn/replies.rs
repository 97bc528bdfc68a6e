use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use levee::platform::yarn::http::Http;
use levee::platform::yarn::node_manager;
use levee::platform::yarn::replies::Size;
use levee::platform::yarn::resource_manager::ResourceManager;
use serde_json::{Value, json};

use crate::read_config;

/// Gives these replies in turn, and passes on the first line and the body of each request.
fn server(replies: &[&str]) -> (String, Receiver<(String, Value)>) {
    let (listener, (sender, requests)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = listener.local_addr().unwrap().to_string();
    let replies: Vec<_> = replies
        .iter()
        .map(|it| if it.starts_with('{') { format!("200 OK\r\n\r\n{it}") } else { (*it).into() })
        .collect();
    thread::spawn(move || {
        for reply in replies {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            let head: Vec<_> = (&mut stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|it| !it.is_empty())
                .collect();
            let length =
                head.iter().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
            let body = serde_json::from_reader((&mut stream).take(length.unwrap_or(0)));
            let _ = sender.send((head[0].clone(), body.unwrap_or_default()));
            let _ = stream.get_mut().write_all(format!("HTTP/1.1 {reply}").as_bytes());
        }
    });
    (address, requests)
}

fn manager(addresses: &[&str]) -> ResourceManager {
    let config = format!(
        "[yarn]\nresource_managers = {addresses:?}\nnode_manager = '{}'\nuser = 'a b'",
        addresses[0]
    );
    ResourceManager::new(Http::new((&read_config(config).unwrap().yarn).into()).unwrap())
}

fn node(state: &str, memory: u32, gpus: u32) -> String {
    let kinds = json!({"resourceInformation": [{"name": "vcores", "value": 2}, {"name": "yarn.io/gpu", "value": gpus}]});
    json!({"node": {"state": state, "totalResource": {"memory": memory, "vCores": 2, "resourceInformations": kinds}}}).to_string()
}

#[tokio::test]
async fn every_spelling_of_a_list_of_containers_is_understood() {
    let one = r#"{"id": "c", "user": 1007, "state": "RUNNING", "totalMemoryNeededMB": "512", "totalVCoresNeeded": 1}"#;
    let count = async |list: &str| {
        let (address, _) = server(&[&format!("{{{list}}}")]);
        node_manager::containers(&manager(&[&address]).http).await.map(|it| it.len()).ok()
    };
    assert_eq!(count("").await, Some(0));
    for empty in ["null", "{}", "\"\"", "[]", r#"{"container": null}"#, r#"{"container": []}"#] {
        assert_eq!(count(&format!("\"containers\": {empty}")).await, Some(0), "{empty}");
    }
    for (list, length) in
        [(one.to_owned(), Some(1)), (format!("[{one}, {one}]"), Some(2)), ("[7]".into(), None)]
    {
        assert_eq!(count(&format!("\"containers\": {{\"container\": {list}}}")).await, length);
    }
}

#[tokio::test]
async fn a_bad_reply_leads_to_the_next_address_which_is_then_kept() {
    let oversized = format!("{{\"node\": \"{}\"}}", "x".repeat(5 << 20));
    let (elsewhere, followed) = server(&["{}"]);
    for bad in [
        "200 OK\r\n\r\nThis is standby RM.",
        &format!("307 Temporary Redirect\r\nLocation: http://{elsewhere}/\r\n\r\n"),
        "404 Not Found\r\n\r\n<html></html>",
        "503 Unavailable\r\n\r\n{\"RemoteException\": {\"message\": \"no\"}}",
        "200 OK\r\nContent-Length: 100\r\n\r\n{",
        &oversized,
    ] {
        let good = node("RUNNING", 1024, 0);
        let ((first, asked), (second, _)) = (server(&[bad, bad]), server(&[&good, &good]));
        let manager = manager(&[&first, &second]);
        for _ in 0..2 {
            assert_eq!(manager.node("n:1").await.unwrap().size.memory_mb, 1024);
        }
        assert_eq!(asked.try_iter().count(), 1);
    }
    assert_eq!(followed.try_iter().count(), 0);
}

#[tokio::test]
async fn a_resize_moves_the_deadline_away_and_is_read_back() {
    let (old, new) = (node("RUNNING", 2048, 0), node("RUNNING", 1024, 0));
    let (address, requests) = server(&[&old, "{}", &old, &new]);
    let manager = manager(&[&address]);

    let before = manager.node("n:1").await.unwrap();
    manager.resize("n:1", &before, Size { memory_mb: 1024, vcores: 2 }).await.unwrap();

    let requests: Vec<_> = requests.try_iter().collect();
    assert_eq!(
        (requests.len(), &*requests[1].0),
        (4, "POST /ws/v1/cluster/nodes/n:1/resource?user.name=a+b HTTP/1.1")
    );
    assert_eq!(
        requests[1].1,
        json!({"resource": {"memory": 1024, "vCores": 2}, "overCommitTimeout": i32::MAX})
    );
}

#[tokio::test]
async fn a_node_that_has_gpus_or_is_being_decommissioned_is_not_resized() {
    for (node, why) in [
        (node("RUNNING", 2048, 4), "yarn.io/gpu"),
        (node("DECOMMISSIONING", 2048, 0), "DECOMMISSIONING"),
    ] {
        let (address, requests) = server(&[&node, "{}"]);
        let manager = manager(&[&address]);
        let refusal =
            manager.resize("n:1", &manager.node("n:1").await.unwrap(), Size::default()).await;
        assert!(refusal.unwrap_err().to_string().contains(why));
        assert_eq!(requests.try_iter().count(), 1);
    }
}
