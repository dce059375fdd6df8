//! `hull port-forward`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use clap::Args;
use futures_util::future::try_join_all;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::ReaderStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;

use super::client::{Client, messages, query_for};
use super::format;
use super::targets::Namespace;
use crate::cli::print;
use crate::error::{Context, Result, if_port_taken};
use crate::proto::hull::control::v1::{self as api, control_client::ControlClient};
use crate::standalone::object::{Json, containers};
use crate::standalone::{port_number, target_port};
use crate::{bail, ensure, error};

#[derive(Args)]
pub struct PortForward {
    /// A pod, or TYPE/NAME for one of a workload's or a Service's pods
    pod: String,
    /// PORT, LOCAL:PORT, or :PORT for any free local port
    #[arg(required = true)]
    ports: Vec<String>,
    #[command(flatten)]
    namespace: Namespace,
    /// The addresses to listen on
    #[arg(long, default_value = "localhost", value_delimiter = ',')]
    address: Vec<String>,
}

impl PortForward {
    pub async fn run(self, client: &Client) -> Result<()> {
        let (object, pod) = client.pod(self.namespace.name(), &self.pod).await?;
        let phase = pod["status"]["phase"].text();
        ensure!(
            phase == "Running",
            Precondition,
            "unable to forward port because pod is not running. Current status={phase}"
        );
        let mut listeners = Vec::new();
        for pair in &self.ports {
            let (local, remote) = resolve(pair, &object, &pod)?;
            for listener in self.listen(local).await? {
                print::line(format_args!("Forwarding from {} -> {remote}", listener.local_addr()?))?;
                listeners.push((listener, remote));
            }
        }
        let (api, mut versions) = (client.api().await?, client.versions(query_for(&pod)).await?);
        let name =
            api::ContainerName { namespace: pod.namespace().into(), pod: pod.name().into(), container: String::new() };
        let pod_ends = async {
            while versions.try_next().await?.flatten().is_some_and(|now| now.uid() == pod.uid() && !now.is_finished()) {
            }
            bail!(Failed, "lost connection to pod")
        };
        tokio::select! {
            outcome = try_join_all(listeners.iter().map(|(listener, port)| serve(listener, &api, &name, *port))) => outcome.map(drop),
            outcome = pod_ends => outcome,
        }
    }

    async fn listen(&self, mut port: u16) -> Result<Vec<TcpListener>> {
        let mut listeners = Vec::new();
        for text in &self.address {
            let address: IpAddr = if text == "localhost" {
                Ipv4Addr::LOCALHOST.into()
            } else {
                text.parse().context(|| format!("--address {text}"))?
            };
            let listener =
                TcpListener::bind((address, port)).await.map_err(if_port_taken("write :PORT for any free local port"));
            let listener = listener.context(|| format!("listen on {address}:{port}"))?;
            port = listener.local_addr()?.port();
            listeners.push(listener);
            if text == "localhost" {
                // A machine may have no IPv6.
                listeners.extend(TcpListener::bind((Ipv6Addr::LOCALHOST, port)).await.ok());
            }
        }
        Ok(listeners)
    }
}

/// The local port and the pod's. A Service's port stands for its target.
fn resolve(pair: &str, object: &Value, pod: &Value) -> Result<(u16, u16)> {
    let (local, remote) = pair.split_once(':').map_or((None, pair), |(local, remote)| (Some(local), remote));
    let wanted = remote.parse::<u16>().map_or_else(|_| Value::from(remote), Value::from);
    let (named, target) =
        match object["spec"]["ports"].items().iter().find(|port| port["port"] == wanted || port["name"] == wanted) {
            Some(port) => (Some(port["port"].int() as u16), target_port(port, pod)),
            None => (None, port_number(&wanted, containers(&pod["spec"])).filter(|_| object["kind"] != "Service")),
        };
    let target = target
        .filter(|port| *port != 0)
        .ok_or_else(|| error!(Invalid, "{} has no port {remote}", format::reference(object)))?;
    let local = match local {
        None => named.unwrap_or(target),
        Some("") => 0,
        Some(text) => text.parse().map_err(|_| error!(Invalid, "{text:?} is not a port"))?,
    };
    Ok((local, target))
}

async fn serve(
    listener: &TcpListener,
    api: &ControlClient<Channel>,
    name: &api::ContainerName,
    port: u16,
) -> Result<()> {
    loop {
        let (connection, _) = listener.accept().await?;
        print::line(format_args!("Handling connection for {}", listener.local_addr()?.port()))?;
        let relay = relay(
            connection,
            api.clone(),
            api::ForwardInput { name: Some(name.clone()), port: port.into(), data: Vec::new() },
        );
        tokio::spawn(async move { relay.await.inspect_err(|cause| eprintln!("forward to port {port}: {cause}")) });
    }
}

async fn relay(connection: TcpStream, mut api: ControlClient<Channel>, first: api::ForwardInput) -> Result<()> {
    let (reader, mut writer) = connection.into_split();

    let (sender, receiver) = mpsc::channel(4);
    let _feeding = AbortOnDropHandle::new(tokio::spawn(async move {
        let mut chunks = ReaderStream::with_capacity(reader, 64 << 10);
        while let Ok(Some(data)) = chunks.try_next().await
            && sender.send(api::ForwardInput { data: data.into(), ..Default::default() }).await.is_ok()
        {}
    }));
    let mut outputs = messages(api.forward(stream::iter([first]).chain(ReceiverStream::new(receiver))).await)?;
    while let Some(output) = outputs.try_next().await? {
        writer.write_all(&output.data).await?;
    }
    Ok(())
}
