//! What CNI plugins are told, seen by one that writes it down.

use std::fs;

use hull::proto::v1;
use serde_json::{Value, json};

use crate::support::*;

/// Saves each command's environment and input, and fails STATUS while a file exists.
const PLUGIN: &str = r#"#!/bin/sh
cd "$(dirname "$0")"
env > "$CNI_COMMAND.env"
cat > input.$$ && mv input.$$ "$CNI_COMMAND.json"
case $CNI_COMMAND in
  STATUS) [ ! -e busy ] || { echo '{"code": 50, "msg": "no addresses left"}'; exit 1; } ;;
  ADD) echo '{"cniVersion": "1.1.0", "ips": [{"address": "2001:db8::9/64"}, {"address": "198.51.100.9/24"}]}' ;;
esac
"#;

#[test]
fn a_plugin_gets_status_gc_its_capabilities_and_nothing_of_the_daemons_environment() {
    on_node(async |node| {
        let folder = node.scratch.display();
        fs::write(node.scratch.join("notes"), PLUGIN).unwrap();
        sh(&format!("chmod +x {folder}/notes; sed -i 's|/usr/lib/cni|{folder}|' /etc/hull/config.toml"));
        let plugin = json!({"type": "notes", "capabilities": {"portMappings": true, "dns": false}});
        fs::write(
            Node::CNI_FILE,
            json!({"cniVersion": "1.0.0", "cniVersions": ["1.1.0", "9.0.0"], "name": "n", "plugins": [plugin]})
                .to_string(),
        )
        .unwrap();
        node.restart().await;
        let input = |command: &str| {
            serde_json::from_slice::<Value>(&fs::read(node.scratch.join(format!("{command}.json"))).ok()?).ok()
        };
        let network = async || {
            let status = node.cri().status(v1::StatusRequest::default()).await.unwrap().into_inner().status.unwrap();
            status.conditions.into_iter().find(|condition| condition.r#type == "NetworkReady").unwrap()
        };
        // A plugin that is slow to answer STATUS counts as not ready.
        until("the network is ready", async || network().await.status).await;
        sh(&format!("touch {folder}/busy"));
        until("the plugin's message shows", async || network().await.message.contains("no addresses left")).await;

        let ports = [0, 8080].map(|host_port| v1::PortMapping { host_port, container_port: 80, ..Default::default() });
        let pod = node.pod(PodSpec::new("p").with(|config| config.port_mappings = ports.into())).await;
        assert_eq!(pod.ip().await, "198.51.100.9");
        let mapping = json!({"hostPort": 8080, "containerPort": 80, "protocol": "tcp", "hostIP": ""});
        let add = input("ADD").unwrap();
        assert_eq!((&add["cniVersion"], &add["runtimeConfig"]), (&json!("1.1.0"), &json!({"portMappings": [mapping]})));
        let variables = sh(&format!("cut -d= -f1 {folder}/ADD.env | grep -v -e PWD -e SHLVL -e '^_$' | sort | xargs"));
        assert_eq!(variables, "CNI_ARGS CNI_COMMAND CNI_CONTAINERID CNI_IFNAME CNI_NETNS CNI_PATH PATH");

        // GC would free another runtime's addresses: neither a daemon without CNI pods nor a passing one sends it.
        node.kill_daemon();
        succeeded(node.hull().args(["image", "ls"]));
        sh("flock /run/hull true");
        assert_eq!(input("GC"), None);

        node.start_daemon().await;
        let valid = json!([{"containerID": pod.reference().pod_sandbox_id, "ifname": "eth0"}]);
        until("GC names the pod", async || {
            input("GC").is_some_and(|input| input["cni.dev/valid-attachments"] == valid)
        })
        .await;
        // DEL needs only what was recorded.
        fs::remove_file(Node::CNI_FILE).unwrap();
        node.cri().stop_pod_sandbox(pod.reference()).await.unwrap();
        assert_eq!(input("DEL").unwrap()["prevResult"]["ips"][1]["address"], "198.51.100.9/24");
    });
}
