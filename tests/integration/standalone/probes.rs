//! Probes and hooks that act from outside the container.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use http_body_util::{BodyExt, Full};
use hyper::{HeaderMap, Response, body::Bytes, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::standalone::*;

#[test]
fn failed_readiness_only_marks_a_container_and_failed_liveness_restarts_it_ever_later() {
    standalone(async |node| {
        let probe = |path: &str| {
            format!(
                "{{httpGet: {{port: web, path: /{path}}}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1}}"
            )
        };
        let [ready_file, alive_file] = ["ready", "alive"].map(|name| file(node, &format!("site/{name}"), ""));
        let volume = format!("volumes: [{{name: v, hostPath: {{path: {}/site}}}}]", node.scratch.display());
        let server = format!(
            "{{name: app, image: 'nginx:1.25', ports: [{{name: web, containerPort: 80}}], volumeMounts: [{{name: v, mountPath: /usr/share/nginx/html}}], \
             startupProbe: {{tcpSocket: {{port: web}}}}, readinessProbe: {}, livenessProbe: {}}}",
            probe("ready"),
            probe("alive")
        );
        // This image holds one program, and it listens on nothing.
        let deaf = "{name: app, image: 'registry.k8s.io/pause:3.10', ports: [{name: web, containerPort: 80}], livenessProbe: {tcpSocket: {port: web}, periodSeconds: 1, failureThreshold: 1}}";
        apply(
            object("Pod", "p", &format!("spec: {{{volume}, containers: [{server}]}}"))
                + &object("Pod", "deaf", &format!("spec: {{containers: [{deaf}]}}")),
        );
        ready("p");
        fs::remove_file(&ready_file).unwrap();
        assert_eq!(app_status(&once("pod/p", ".status.containerStatuses[0].ready", "false"))["restartCount"], 0);
        assert_contains(&hull("describe pod p"), "Readiness probe failed: HTTP probe failed with statuscode: 404");
        fs::write(ready_file, "").unwrap();
        ready("p");
        fs::remove_file(alive_file).unwrap();
        for name in ["pod/p", "pod/deaf"] {
            assert!(app_status(&once(name, ".status.containerStatuses[0].state.waiting.reason", "CrashLoopBackOff"))["restartCount"].int() >= 1);
        }
    });
}

/// Serves gRPC's health check, answering with the status in `status`.
async fn serve_health(status: Arc<AtomicU8>) -> u16 {
    let listener = tokio::net::TcpListener::bind("0.0.0.0:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let answer = service_fn(move |request: hyper::Request<_>| {
        assert_eq!(request.uri().path(), "/grpc.health.v1.Health/Check");
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), "0".parse().unwrap())]);
        let body = Full::new(Bytes::from(vec![0, 0, 0, 0, 2, 8, status.load(Relaxed)]))
            .with_trailers(std::future::ready(Some(Ok(trailers))));
        std::future::ready(Ok::<_, Infallible>(
            Response::builder().header("content-type", "application/grpc").body(body).unwrap(),
        ))
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), answer.clone()),
            );
        }
    });
    port
}

#[test]
fn a_grpc_probe_follows_the_health_service() {
    standalone(async |_| {
        let status = Arc::new(AtomicU8::new(1));
        let port = serve_health(status.clone()).await;
        apply(pod(
            "p",
            "hostNetwork: true",
            IDLE,
            &format!(
                "readinessProbe: {{grpc: {{port: {port}}}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1}}"
            ),
        ));
        ready("p");
        status.store(2, Relaxed);
        once("pod/p", ".status.containerStatuses[0].ready", "false");
        assert_contains(&hull("get events"), "service unhealthy");
    });
}

#[test]
fn an_https_probe_takes_any_certificate_and_an_exec_probe_times_out() {
    standalone(async |node| {
        sh(&format!(
            "cd {}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x -keyout key -out cert 2>&1",
            node.scratch.display()
        ));
        let volume = format!("volumes: [{{name: v, hostPath: {{path: {}}}}}]", node.scratch.display());
        let more = "volumeMounts: [{name: v, mountPath: /v}], readinessProbe: {httpGet: {port: 443, scheme: HTTPS}}";
        apply(
            pod(
                "tls",
                &volume,
                "trap exit TERM; openssl s_server -www -port 443 -cert /v/cert -key /v/key & wait",
                more,
            )
            .replace(BUSYBOX, "host"),
        );
        apply(pod("slow", "", IDLE, "readinessProbe: {exec: {command: [sleep, '99']}, periodSeconds: 1}"));
        ready("tls");
        until("the probe times out", async || hull("describe pod slow").contains("Readiness probe failed")).await;
        assert!(!get("pod/slow").has_condition("Ready"));
    });
}

#[test]
fn hooks_call_over_http_and_sleep_and_a_failed_one_ends_the_container() {
    standalone(async |node| {
        apply(object(
            "Pod",
            "web",
            "spec: {containers: [{name: app, image: 'nginx:1.25', readinessProbe: {tcpSocket: {port: 80}}}]}",
        ));
        let address = ready("web")["status"]["podIP"].plain();
        let call = |path: &str| format!("{{httpGet: {{host: {address}, port: 80, path: /{path}}}}}");
        apply(pod(
            "calls",
            "",
            IDLE,
            &format!("lifecycle: {{postStart: {}, preStop: {}}}", call("started"), call("stopping")),
        ));
        apply(pod(
            "naps",
            "",
            "trap 'date +%s; exit' TERM; echo up; sleep 999 & wait",
            "lifecycle: {preStop: {sleep: {seconds: 3}}}",
        ));
        apply(pod(
            "broken",
            "restartPolicy: Never, terminationGracePeriodSeconds: 1",
            "sleep 999",
            "lifecycle: {postStart: {exec: {command: ['false']}}}",
        ));
        all_ready(&["calls", "naps"]);
        let mut log = Background::hull(node, "logs -f naps");
        log.says("up\n").await;
        let asked: i64 = sh("date +%s").parse().unwrap();
        hull("delete pod calls naps");
        assert_eq!(log.code().await, 0);
        assert!(log.output().lines().last().unwrap().parse::<i64>().unwrap() >= asked + 3);
        for request in ["GET /started", "GET /stopping"] {
            until(request, async || hull("logs web").contains(request)).await;
        }
        once("pod/broken", ".status.phase", "Failed");
        assert_contains(&hull("describe pod broken"), "FailedPostStartHook");
    });
}
