//! The built-in network, as the host and its neighbours see it.

use hickory_proto::op::Message;
use hickory_proto::rr::{RData, Record, rdata::A};

use super::*;

const SERVE: &str = "trap exit TERM; hostname > /tmp/index.html; httpd -p 80 -h /tmp; sleep 999 & wait";

/// Makes the other end of the node's link a machine of its own, which routes everything through the node.
/// A second one is behind another link.
fn add_neighbours() {
    sh("ip netns add near; ip link set eth0-end netns near; ip -n near addr add 192.0.2.2/24 dev eth0-end
        ip -n near link set eth0-end up; ip -n near route add default via 192.0.2.1
        ip netns add far; ip link add eth1 type veth peer name end netns far; ip addr add 198.51.100.1/24 dev eth1
        ip link set eth1 up; ip -n far addr add 198.51.100.2/24 dev end; ip -n far link set end up
        ip -n far route add default via 198.51.100.1");
}

fn neighbour_gets(url: &str) -> String {
    sh(&format!("ip netns exec near curl -s -m1 {url} || true"))
}

#[test]
fn other_machines_reach_only_the_ports_that_were_asked_for() {
    standalone(async |node| {
        add_neighbours();

        sh("echo 0 > /proc/sys/net/ipv4/ip_forward; ip route add 10.200.7.0/24 dev eth0");
        file(node, "site/index.html", "far away");
        let mut far = Background::start(
            node,
            &format!(
                "ip netns exec far python3 -u -m http.server 80 -b 198.51.100.2 -d {}/site",
                node.scratch.display()
            ),
        );
        let ports = "ports: [{containerPort: 80, hostPort: 8001}, {containerPort: 80, hostPort: 8002, hostIP: 127.0.0.1}], readinessProbe: {tcpSocket: {port: 80}}";
        apply(
            pod("web", "", SERVE, ports) + &object("Service", "s", "spec: {selector: {app: web}, ports: [{port: 80}]}"),
        );
        let (address, service) = (ready("web")["status"]["podIP"].plain(), get("svc/s")["spec"]["clusterIP"].plain());
        assert!(address.starts_with("10.201."), "{address}");

        for url in [&address, &service, "127.0.0.1:8001", "192.0.2.1:8001", "127.0.0.1:8002"] {
            assert_eq!(eventually(url, async || fetch(url)).await, "web");
        }
        eventually("the far machine serves", async || fetch("198.51.100.2/")).await;
        assert_eq!(exec("web", "wget -qO- 198.51.100.2/?pod; echo; wget -qO- 192.0.2.1:8001"), "far away\nweb");
        far.says("?pod").await;
        assert!(far.output().lines().any(|line| line.starts_with("198.51.100.1 ") && line.contains("?pod")));
        until("the neighbour is served", async || neighbour_gets("192.0.2.1:8001") == "web").await;
        for closed in [&address, &service, "192.0.2.1:8002", "198.51.100.2"] {
            assert_eq!(neighbour_gets(closed), "", "{closed}");
        }
        let reach_name_server = "bash -c ': < /dev/tcp/10.201.0.1/53'";
        sh(&format!("timeout 60 {reach_name_server}; ! ip netns exec near timeout 3 {reach_name_server}"));

        apply(pod("second", "", SERVE, ports));
        assert_contains(
            once("pod/second", ".status.conditions[0].reason", "Unschedulable")["status"]["conditions"][0]["message"]
                .text(),
            "host port 8001",
        );
        hull("delete pod web");
        ready("second");
        assert_eq!(fetch("127.0.0.1:8001").unwrap(), "second");
        hull("delete pod second");
        sh(
            "ip -n near link set eth0-end netns $$; ip link delete eth1; ip netns delete near; ip netns delete far; umount -l /run/netns",
        );
    });
}

/// The node's resolver, which has one address for every name.
fn serve_names() {
    let socket = std::net::UdpSocket::bind("127.0.0.1:53").unwrap();
    std::thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut buffer) {
            let mut message = Message::from_vec(&buffer[..length]).unwrap().into_response();
            message.add_answer(Record::from_rdata(message.queries[0].name.clone(), 1, RData::A(A::new(192, 0, 2, 77))));
            socket.send_to(&message.to_vec().unwrap(), client).unwrap();
        }
    });
}

#[test]
fn pods_resolve_other_names_through_the_hosts_resolver() {
    standalone(async |_| {
        serve_names();
        let alias = object("Service", "alias", "spec: {type: ExternalName, externalName: outside.example}");
        apply(pod("cluster", "", IDLE, "") + &pod("plain", "dnsPolicy: Default", IDLE, "") + &alias);
        apply(pod(
            "own",
            "dnsPolicy: None, dnsConfig: {nameservers: [192.0.2.53], options: [{name: edns0}]}",
            IDLE,
            "",
        ));
        all_ready(&["cluster", "plain", "own"]);
        for (pod, name) in [
            ("cluster", "outside.example."),
            ("plain", "outside.example."),
            ("cluster", "alias.default.svc.cluster.local."),
        ] {
            let ask = format!("nslookup -type=a {name} || true");
            until(&format!("{pod} resolves {name}"), async || exec(pod, &ask).contains("192.0.2.77")).await;
        }
        assert_eq!(exec("own", "cat /etc/resolv.conf"), "nameserver 192.0.2.53\noptions edns0");
    });
}
