//! Exec, attach and port-forward over SPDY, which is what a kubelet relays. Each reaches a shell in the pod.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/integration/streaming/client.rs"]
mod client;

use std::time::{Duration, Instant};

use hull::bail;
use hull::error::{Context, Result};
use hull::proto::v1::{self, NamespaceMode};
use tokio::time::{sleep, timeout};

use self::client::{Client, ERROR, Event, STDERR, STDIN, STDOUT, Transport};
use crate::pod::{PATIENCE, Pod};
use crate::pods::{PAUSE, turns};
use crate::report::Report;
use crate::runtime::Runtime;

const PORT: i32 = 7000;
const MEBIBYTES: usize = 64;

#[derive(Clone, Copy)]
enum Way {
    Exec,
    Attach,
    PortForward,
}

pub async fn measure(all: &[Runtime], samples: usize, rounds: usize, report: &mut Report) -> Result<()> {
    let shells = format!(
        "exec 3<&0; sh <&3 & nc -ll -p {PORT} -e sh & until netstat -ltn | grep -q :{PORT}; do :; done; echo ready"
    );
    let mut pods = Vec::new();
    for runtime in all {
        let mut pod = Pod::prepare(runtime, NamespaceMode::Pod)?.running(&shells);
        pod.container().stdin = true;
        pods.push(pod.started().await?);
    }
    let flood = format!("dd if=/dev/zero bs=1M count={MEBIBYTES} 2>/dev/null");
    for (way, name) in [(Way::Exec, "Exec"), (Way::Attach, "Attach"), (Way::PortForward, "Port-forward")] {
        for pod in turns(&pods, samples) {
            let time = receive(pod, way, "echo", 1).await.context(|| name)?;
            report.time(&format!("{name}, to the first byte"), &pod.runtime.name, time);
        }
        for pod in turns(&pods, rounds) {
            let time = receive(pod, way, &flood, MEBIBYTES << 20).await.context(|| name)?;
            report.time(&format!("{name}, {MEBIBYTES} MiB from the pod"), &pod.runtime.name, time);
        }
    }
    for pod in pods {
        pod.remove().await?;
    }
    Ok(())
}

/// The time from the CRI call until that many bytes of the script's output have come.
async fn receive(pod: &Pod<'_>, way: Way, script: &str, bytes: usize) -> Result<Duration> {
    sleep(PAUSE / 3).await;
    let began = Instant::now();
    let transfer = async {
        let (mut client, mut received) = (open(pod, way, script).await?, 0);
        while received < bytes {
            match client.events.recv().await {
                Some(Event::Data(STDOUT, data)) => received += data.len(),
                Some(_) => {}
                None => bail!(Failed, "the stream ended after {received} bytes"),
            }
        }
        Ok(began.elapsed())
    };
    timeout(PATIENCE, transfer).await.map_err(Into::into).flatten().context(|| &pod.runtime.name)
}

/// The script's output comes on `STDOUT`. Channels open in ascending order, as SPDY demands.
async fn open(pod: &Pod<'_>, way: Way, script: &str) -> Result<Client> {
    let (mut cri, container_id) = (pod.runtime.cri(), pod.container_id());
    match way {
        Way::Exec => {
            let cmd = vec!["sh".into(), "-c".into(), script.into()];
            let request = v1::ExecRequest { container_id, cmd, stdout: true, stderr: true, ..Default::default() };
            let url = cri.exec(request).await?.into_inner().url;
            Ok(Client::command(&url, Transport::Spdy, &[STDOUT, STDERR, ERROR]).await)
        }
        Way::Attach => {
            let request = v1::AttachRequest { container_id, stdin: true, stdout: true, stderr: true, tty: false };
            let url = cri.attach(request).await?.into_inner().url;
            let client = Client::command(&url, Transport::Spdy, &[STDIN, STDOUT, STDERR, ERROR]).await;
            client.send(STDIN, format!("{script}\n")).await;
            Ok(client)
        }
        Way::PortForward => {
            let request = v1::PortForwardRequest { pod_sandbox_id: pod.sandbox_id.clone(), port: vec![PORT] };
            let url = cri.port_forward(request).await?.into_inner().url;
            let client = Client::port_forward(&url, Transport::Spdy).await;
            for (channel, kind) in [(STDOUT - 1, "error"), (STDOUT, "data")] {
                let headers = vec![("streamtype", kind.into()), ("port", PORT.to_string()), ("requestid", "0".into())];
                client.tell(Event::Open(channel, headers)).await;
            }
            client.send(STDOUT, format!("{script}; exit\n")).await;
            Ok(client)
        }
    }
}
