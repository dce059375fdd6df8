//! What a probe or a hook does. All but `exec` act from outside the container.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use reqwest::redirect::Policy;
use serde_json::Value;
use tokio::net::TcpStream;

use super::environment::{self, Data};
use crate::error::{Context, Result};
use crate::runtime::Container;
use crate::standalone::object::Json;
use crate::standalone::services::port_number;
use crate::{bail, ensure, error};

const MAX_REDIRECTS: usize = 10;
const SERVING: i32 = 1;

/// The container that actions are aimed at.
pub struct Target {
    pub container: Arc<Container>,
    pub spec: Value,
    pub address: String,
}

impl Target {
    /// Runs a probe once.
    pub async fn probe(&self, probe: &Value) -> Result<()> {
        let limit = Duration::from_secs(probe["timeoutSeconds"].int() as u64);
        if probe["exec"].is_set() {
            // As in a kubelet, only variables with a plain value are known here.
            let plain = self.spec["env"].items().iter().filter(|variable| variable["valueFrom"].is_null());
            let variables: Data =
                plain.map(|variable| (variable["name"].plain(), variable["value"].plain().into())).collect();
            return self.exec(environment::expand_all(&probe["exec"]["command"], &variables), Some(limit)).await;
        }
        let attempt = async {
            if probe["httpGet"].is_set() {
                let status = self.get(&probe["httpGet"], "kube-probe/1.36").await?;
                ensure!((200..400).contains(&status), Failed, "HTTP probe failed with statuscode: {status}");
                Ok(())
            } else if probe["grpc"].is_set() {
                self.check_health(&probe["grpc"]).await
            } else {
                let peer = self.peer(&probe["tcpSocket"])?;
                TcpStream::connect(&peer).await.map(drop).context(|| format!("dial tcp {peer}"))
            }
        };
        tokio::time::timeout(limit, attempt).await.unwrap_or_else(|_| bail!(Timeout, "no answer within {limit:?}"))
    }

    /// Runs a hook to its end. Any HTTP answer counts as success, as in a kubelet.
    pub async fn hook(&self, hook: &Value) -> Result<()> {
        if hook["exec"].is_set() {
            self.exec(hook["exec"]["command"].texts(), None).await
        } else if hook["httpGet"].is_set() {
            self.get(&hook["httpGet"], "kube-lifecycle/1.36").await.map(drop)
        } else {
            let _ = tokio::time::timeout(
                Duration::from_secs(hook["sleep"]["seconds"].int() as u64),
                self.container.exited(),
            )
            .await;
            Ok(())
        }
    }

    async fn exec(&self, command: Vec<String>, limit: Option<Duration>) -> Result<()> {
        let result = self.container.exec_sync(command, limit).await?;
        let output = [result.stdout, result.stderr].concat();
        ensure!(
            result.exit_code == 0,
            Failed,
            "exited with {}: {}",
            result.exit_code,
            String::from_utf8_lossy(&output).trim()
        );
        Ok(())
    }

    fn peer(&self, action: &Value) -> Result<String> {
        let port = port_number(&action["port"], [&self.spec])
            .ok_or_else(|| error!(Invalid, "the container has no port named {}", action["port"]))?;
        let host = action["host"].as_str().unwrap_or(&self.address);
        Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }

    async fn get(&self, action: &Value, agent: &str) -> Result<u16> {
        let (scheme, path) = (action["scheme"].text().to_lowercase(), action["path"].text());
        let url = format!("{scheme}://{}/{}", self.peer(action)?, path.strip_prefix('/').unwrap_or(path));
        let (mut request, headers) = (client()?.get(url), action["httpHeaders"].items());
        if !headers.iter().any(|header| header["name"].text().eq_ignore_ascii_case("user-agent")) {
            request = request.header("user-agent", agent);
        }
        for header in headers {
            request = request.header(header["name"].text(), header["value"].text());
        }
        Ok(request.send().await?.status().as_u16())
    }

    async fn check_health(&self, action: &Value) -> Result<()> {
        #[derive(Clone, prost::Message)]
        struct Request {
            #[prost(string, tag = "1")]
            service: String,
        }
        #[derive(Clone, prost::Message)]
        struct Response {
            #[prost(int32, tag = "1")]
            status: i32,
        }
        let channel =
            tonic::transport::Endpoint::from_shared(format!("http://{}", self.peer(action)?))?.connect().await?;
        let mut client = tonic::client::Grpc::new(channel);
        client.ready().await?;
        let (request, method) =
            (tonic::Request::new(Request { service: action["service"].plain() }), "/grpc.health.v1.Health/Check");
        let response: Response =
            client.unary(request, method.parse()?, tonic_prost::ProstCodec::default()).await?.into_inner();
        ensure!(response.status == SERVING, Failed, "service unhealthy (responded with status {})", response.status);
        Ok(())
    }
}

/// Like a kubelet's, it checks no certificate, uses no proxy, and follows no redirect to another host.
fn client() -> Result<reqwest::Client> {
    static CLIENT: LazyLock<Result<reqwest::Client>> = LazyLock::new(|| {
        let redirects = Policy::custom(|attempt| match attempt.previous() {
            earlier if earlier.len() > MAX_REDIRECTS => attempt.error("too many redirects"),
            [first, ..] if first.host() == attempt.url().host() => attempt.follow(),
            _ => attempt.stop(),
        });
        let builder = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).redirect(redirects);
        Ok(builder.tls_danger_accept_invalid_certs(true).build()?)
    });
    CLIENT.clone()
}
