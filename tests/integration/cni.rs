//! Pod networks through real CNI plugins, and through ones that fail.

use std::fs;

use hull::proto::v1;
use serde_json::{Value, json};

use crate::support::*;

fn change_configuration(change: impl FnOnce(&mut Vec<Value>)) {
    let mut configuration: Value =
        serde_json::from_slice(&fs::read(repository().join("lab/bridge.conflist")).unwrap()).unwrap();
    change(configuration["plugins"].as_array_mut().unwrap());
    fs::write(Node::CNI_FILE, configuration.to_string()).unwrap();
}

/// Adds a last plugin that keeps its input in a file named after the command, fails for as long as
/// the file `broken` exists, and waits while `slow` does.
async fn add_unreliable_plugin(node: &Node) {
    let scratch = node.scratch.display();
    let script = format!(
        "#!/bin/bash\ninput=$(tee {scratch}/$CNI_COMMAND)\nwhile [ -e {scratch}/slow ]; do sleep 0.05; done\n\
         [ ! -e {scratch}/broken ] || {{ echo '{{\"code\": 11, \"msg\": \"switch is down\"}}'; exit 1; }}\n\
         [ $CNI_COMMAND != ADD ] || /usr/bin/jq .prevResult <<<$input\n"
    );
    fs::write(node.scratch.join("unreliable"), script).unwrap();
    sh(&format!(
        "chmod +x {scratch}/unreliable; sed -i 's|^plugin_dirs = \\[|&\"{scratch}\", |' /etc/hull/config.toml"
    ));
    change_configuration(|plugins| plugins.push(json!({"type": "unreliable"})));
    node.restart().await;
}

fn leases() -> String {
    sh("ls /var/lib/cni/networks/lab 2>/dev/null | grep -c '^10\\.' || true")
}

#[test]
fn a_host_port_reaches_the_pod() {
    on_node(async |node| {
        let mapping = |host_port| v1::PortMapping { container_port: 80, host_port, ..Default::default() };
        let pod =
            node.pod(PodSpec::new("web").with(|config| config.port_mappings = vec![mapping(8080), mapping(0)])).await;
        pod.start(ContainerSpec::script("web", "echo hello >/tmp/index.html; httpd -h /tmp; echo up; exec sleep 9999"))
            .await
            .await_output("up")
            .await;
        assert_eq!(sh("curl -sf $NODE_IP:8080; curl -sf 127.0.0.1:8080"), "hello\nhello");
        node.restart().await;
        pod.stop().await;
        assert_eq!(leases(), "0");
    });
}

#[test]
fn a_configuration_can_appear_and_change_with_dual_stack_and_bandwidth() {
    on_node(async |node| {
        let mut kubelet = v1::runtime_service_client::RuntimeServiceClient::new(node.kubelet_channel());
        let mut network = async || {
            kubelet
                .status(v1::StatusRequest::default())
                .await
                .unwrap()
                .into_inner()
                .status
                .unwrap()
                .conditions
                .remove(1)
        };
        fs::remove_file(Node::CNI_FILE).unwrap();
        until("the network is not ready", async || network().await.reason == "NetworkPluginNotReady").await;
        change_configuration(|_| {});
        until("the network is ready", async || network().await.status).await;

        add_unreliable_plugin(node).await;
        change_configuration(|plugins| {
            plugins[0]["ipam"]["ranges"] = json!([[{"subnet": "fd00:88::/64"}], [{"subnet": "10.88.0.0/16"}]]);
            plugins.push(json!({"type": "unreliable", "capabilities": {"bandwidth": true}}));
        });
        let annotations = [("kubernetes.io/ingress-bandwidth".to_owned(), "10M".to_owned())].into();
        let addresses = node
            .pod(PodSpec::new("dual").with(|config| config.annotations = annotations))
            .await
            .status()
            .await
            .network
            .unwrap();
        assert!(
            addresses.ip.starts_with("10.88.") && addresses.additional_ips[0].ip.starts_with("fd00:88:"),
            "{addresses:?}"
        );
        assert_eq!(
            sh(&format!("jq -c '.runtimeConfig | [keys, .bandwidth.ingressRate]' {}/ADD", node.scratch.display())),
            r#"[["bandwidth"],10000000]"#
        );
    });
}

#[test]
fn an_address_is_freed_however_long_a_plugin_fails() {
    on_node(async |node| {
        add_unreliable_plugin(node).await;
        let broken = node.scratch.join("broken");
        fs::write(&broken, "").unwrap();
        assert_contains(node.try_pod(PodSpec::new("unlucky")).await.err().unwrap().message(), "switch is down");
        node.restart().await;
        fs::remove_file(&broken).unwrap();
        until("the sandbox is undone", async || node.sandboxes().await.is_empty() && leases() == "0").await;

        let pod = node.pod(PodSpec::new("unlucky")).await;
        fs::write(&broken, "").unwrap();
        assert_contains(node.cri().stop_pod_sandbox(pod.reference()).await.unwrap_err().message(), "switch is down");
        assert!(!pod.is_ready().await);
        fs::remove_file(&broken).unwrap();
        pod.stop().await;
        assert_eq!(leases(), "0");
    });
}

#[test]
fn a_hanging_plugin_holds_up_only_its_own_pod() {
    on_node(async |node| {
        add_unreliable_plugin(node).await;
        fs::write(node.scratch.join("slow"), "").unwrap();
        let meanwhile = async {
            until("the first plugin has run", async || leases() == "1").await;
            let other = node.pod(PodSpec::on_host_network("other")).await;
            assert_eq!(other.output_of(ContainerSpec::script("app", "echo prompt")).await, "prompt");
            assert_eq!(node.sandboxes().await.len(), 1);
            fs::remove_file(node.scratch.join("slow")).unwrap();
        };
        let (slow, ()) = tokio::join!(node.pod(PodSpec::new("slow")), meanwhile);
        assert!(slow.ip().await.starts_with("10.88."));
    });
}
