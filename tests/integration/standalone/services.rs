//! Services: addresses, ports on the host, and names.

use std::collections::BTreeSet;

use crate::standalone::*;

fn server() -> String {
    let script =
        "trap exit TERM; hostname > /tmp/index.html; touch /tmp/ready; httpd -p 8080 -h /tmp; sleep 999 & wait";
    container(
        "app",
        script,
        "ports: [{name: web, containerPort: 8080}], readinessProbe: {httpGet: {port: web, path: /ready}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1}",
    )
}

fn service(name: &str, more: &str) -> String {
    object(
        "Service",
        name,
        &format!("spec: {{selector: {{app: store}}, ports: [{{name: http, port: 81, targetPort: web}}], {more}}}"),
    )
}

async fn answers(url: &str, expected: &[&str]) {
    let expected: BTreeSet<_> = expected.iter().map(|name| Some(name.to_string())).collect();
    until(&format!("{url} is served by {expected:?}"), async || {
        (0..6).map(|_| fetch(url)).collect::<BTreeSet<_>>() == expected
    })
    .await;
}

#[test]
fn a_service_balances_over_ready_pods_under_all_its_addresses_and_names() {
    standalone(async |node| {
        let services = [
            service("inner", ""),
            service("outer", "type: LoadBalancer"),
            service("store", "clusterIP: None"),
            service("sticky", "sessionAffinity: ClientIP"),
        ];
        apply(services.concat() + &workload("StatefulSet", "store", "replicas: 2, serviceName: store", &server()));
        rolled_out("sts/store");
        let [inner, sticky] = ["inner", "sticky"].map(|name| get(&format!("svc/{name}"))["spec"]["clusterIP"].plain());
        let node_port = get("svc/outer")["spec"]["ports"][0]["nodePort"].int();
        for url in [format!("{inner}:81"), format!("127.0.0.1:{node_port}"), "192.0.2.1:81".into()] {
            answers(&url, &["store-0", "store-1"]).await;
        }
        assert_eq!((0..6).map(|_| fetch(&format!("{sticky}:81")).unwrap()).collect::<BTreeSet<_>>().len(), 1);
        assert_contains(&hull("get svc outer"), &format!("192.0.2.1     81:{node_port}/TCP"));
        assert_eq!(apply(services.concat()).matches("unchanged").count(), 4);
        assert_contains(
            &fails(
                "apply -f -",
                service("twin", "type: NodePort").replace("port: 81", &format!("port: 81, nodePort: {node_port}")),
            ),
            "already allocated",
        );
        apply(service("late", "type: LoadBalancer"));
        assert_contains(&hull("get svc late"), "<pending>");

        let calls = "for url in inner:81 inner.default:81 $INNER_SERVICE_HOST:$INNER_SERVICE_PORT_HTTP inner.default.svc.cluster.local:81; do wget -qO- $url; done | sort -u";
        assert_eq!(exec("store-0", calls), "store-0\nstore-1");
        assert_eq!(
            exec("store-0", "hostname -f; wget -qO- store-1.store.default.svc.cluster.local:8080"),
            "store-0.store.default.svc.cluster.local\nstore-1"
        );
        let ask = |question: &str| exec("store-0", &format!("nslookup {question} || true"));
        assert_eq!(ask("-type=a store.default.svc.cluster.local").matches("Name:").count(), 2);
        assert_contains(
            &ask("-type=srv _http._tcp.store.default.svc.cluster.local"),
            "8080 store-1.store.default.svc.cluster.local",
        );
        assert_contains(&ask(&inner), "inner.default.svc.cluster.local");
        assert_contains(&ask("none.default.svc.cluster.local"), "NXDOMAIN");

        node.kill_daemon();
        answers(&format!("{inner}:81"), &["store-0", "store-1"]).await;
        node.start_daemon().await;
        exec("store-0", "rm /tmp/ready");
        answers(&format!("{inner}:81"), &["store-1"]).await;
        assert_contains(&ask("store-0.store.default.svc.cluster.local"), "NXDOMAIN");
        exec("store-1", "rm /tmp/ready");
        until("connections are refused", async || {
            attempt("exec store-0 -- timeout 5 wget -qO- inner:81", "").2.contains("refused")
        })
        .await;
    });
}

#[test]
fn services_move_with_the_range() {
    standalone(async |node| {
        apply(service("inner", "") + &workload("StatefulSet", "store", "", &server()));
        rolled_out("sts/store");
        node.set_settings("[network]\nrange = '172.30.0.0/24'");
        reboot(node).await;
        let moved = eventually("it moves", async || {
            Some(get("svc/inner")["spec"]["clusterIP"].plain()).filter(|address| address.starts_with("172.30.0."))
        })
        .await;
        answers(&format!("{moved}:81"), &["store-0"]).await;
    });
}
