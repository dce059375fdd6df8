//! Prometheus metrics. Nothing is counted or served until the settings give an address.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::ready;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio_stream::wrappers::{BroadcastStream, TcpListenerStream};
use tonic::Code;

use crate::error::{Context, Result, if_port_taken};
use crate::proto::v1::{ContainerEventType, ContainerState};
use crate::runtime::{Event, Runtime};

/// Upper bounds, in seconds.
const BUCKETS: [f64; 12] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0, 120.0];
const MAX_SCRAPES: usize = 16;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(5);

static METRICS: OnceLock<Metrics> = OnceLock::new();

/// The `[metrics]` table of the settings.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub address: Option<SocketAddr>,
}

struct Metrics {
    runtime: Arc<Runtime>,
    /// By gRPC method.
    calls: Mutex<BTreeMap<String, Calls>>,
    oom_kills: AtomicU64,
}

#[derive(Default)]
struct Calls {
    within: [u64; BUCKETS.len()],
    count: u64,
    seconds: f64,
    errors: BTreeMap<i32, u64>,
}

pub async fn serve(settings: &Settings, runtime: Arc<Runtime>) -> Result<()> {
    let Some(address) = settings.address else { return Ok(()) };
    let listener = TcpListener::bind(address).await.map_err(if_port_taken("choose another port"));
    let listener = listener.context(|| format!("listen on metrics.address {address}"))?;
    let metrics = METRICS.get_or_init(|| Metrics { runtime, calls: Mutex::default(), oom_kills: 0.into() });
    let events = BroadcastStream::new(metrics.runtime.subscribe()).filter_map(|event| ready(event.ok()));
    tokio::spawn(events.for_each(async |event| metrics.notice(&event)));
    tokio::spawn(TcpListenerStream::new(listener).for_each_concurrent(
        MAX_SCRAPES,
        async |connection| match connection {
            Ok(connection) => drop(tokio::time::timeout(SCRAPE_TIMEOUT, metrics.answer(connection)).await),
            // Out of descriptors, most likely.
            Err(_) => tokio::time::sleep(SCRAPE_TIMEOUT).await,
        },
    ));
    Ok(())
}

/// Times one gRPC call, up to its first answer. One that is dropped unanswered counts as cancelled.
pub struct Timer {
    metrics: &'static Metrics,
    method: String,
    began: Instant,
    code: Code,
}

impl Timer {
    pub fn start(path: &str) -> Option<Self> {
        let (metrics, method) = (METRICS.get()?, path.trim_start_matches('/').into());
        Some(Self { metrics, method, began: Instant::now(), code: Code::Cancelled })
    }

    pub fn finish<B>(mut self, response: &Response<B>) {
        self.code = response.headers().get("grpc-status").map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // A client chooses the path, and must not be able to make up labels.
        let is_ours = self.code != Code::Unimplemented
            && self.method.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./".contains(&byte));
        let method = if is_ours { std::mem::take(&mut self.method) } else { "unknown".into() };
        let (seconds, mut all) = (self.began.elapsed().as_secs_f64(), self.metrics.calls.lock());
        let calls = all.entry(method).or_default();
        calls.count += 1;
        calls.seconds += seconds;
        calls.within.iter_mut().zip(BUCKETS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        if self.code != Code::Ok {
            *calls.errors.entry(self.code.into()).or_default() += 1;
        }
    }
}

impl Metrics {
    fn notice(&self, event: &Event) {
        if event.kind == ContainerEventType::ContainerStoppedEvent {
            let stopped = event.sandbox.containers().into_iter().find(|container| container.id() == event.id);
            self.oom_kills
                .fetch_add(stopped.is_some_and(|container| container.status().reason == "OOMKilled").into(), Relaxed);
        }
    }

    async fn answer(&self, connection: TcpStream) -> hyper::Result<()> {
        let service = service_fn(|request| {
            let found = request.uri().path() == "/metrics";
            let mut response = Response::new(if found { self.render() } else { "see /metrics\n".into() });
            *response.status_mut() = if found { StatusCode::OK } else { StatusCode::NOT_FOUND };
            response
                .headers_mut()
                .insert(header::CONTENT_TYPE, header::HeaderValue::from_static("text/plain; version=0.0.4"));
            ready(Ok::<_, Infallible>(response))
        });
        http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(connection), service).await
    }

    fn render(&self) -> String {
        let (sandboxes, containers, images) =
            (self.runtime.sandboxes(), self.runtime.containers(), self.runtime.images());
        let pods = [("ready", true), ("not_ready", false)].map(|(state, ready)| {
            format!("{{state=\"{state}\"}} {}", sandboxes.iter().filter(|sandbox| sandbox.is_ready() == ready).count())
        });
        let dropped = containers.iter().map(|container| container.dropped_log_bytes()).sum();
        let states = [
            ("created", ContainerState::ContainerCreated),
            ("running", ContainerState::ContainerRunning),
            ("exited", ContainerState::ContainerExited),
        ];
        let containers = states.map(|(name, state)| {
            format!("{{state=\"{name}\"}} {}", containers.iter().filter(|container| container.state() == state).count())
        });
        let pulls = images.pull_counts();
        let pulls =
            [format!("{{result=\"ok\"}} {}", pulls.succeeded), format!("{{result=\"error\"}} {}", pulls.failed)];
        let single = |value: u64| [format!(" {value}")];
        let calls = self.calls.lock();
        let errors = calls.iter().flat_map(|(method, calls)| {
            calls
                .errors
                .iter()
                .map(move |(code, count)| format!("{{method=\"{method}\",code=\"{:?}\"}} {count}", Code::from(*code)))
        });
        [
            family("hull_call_seconds", "histogram", "Time to answer a gRPC call", calls.iter().flat_map(histogram)),
            family("hull_call_errors_total", "counter", "gRPC calls that failed", errors),
            family("hull_pods", "gauge", "Pod sandboxes", pods),
            family("hull_containers", "gauge", "Containers", containers),
            family(
                "hull_oom_kills_total",
                "counter",
                "Containers that ended as OOMKilled",
                single(self.oom_kills.load(Relaxed)),
            ),
            family("hull_log_dropped_bytes", "gauge", "Bytes that the logs of listed containers lack", single(dropped)),
            family("hull_pulls_total", "counter", "Image pulls that ran to their end", pulls),
            family("hull_images", "gauge", "Stored images", single(images.list().len() as u64)),
            family("hull_image_bytes", "gauge", "Disk space that layers take", single(images.usage().bytes)),
        ]
        .concat()
    }
}

/// Each sample is the text that follows the family's name.
fn family(name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = String>) -> String {
    let samples: String = samples.into_iter().map(|sample| format!("{name}{sample}\n")).collect();
    format!("# HELP {name} {help}.\n# TYPE {name} {kind}\n{samples}")
}

fn histogram((method, calls): (&String, &Calls)) -> Vec<String> {
    let bounds = BUCKETS.iter().map(f64::to_string).zip(calls.within).chain([("+Inf".into(), calls.count)]);
    let buckets = bounds.map(|(bound, count)| format!("_bucket{{method=\"{method}\",le=\"{bound}\"}} {count}"));
    let totals = [
        format!("_sum{{method=\"{method}\"}} {}", calls.seconds),
        format!("_count{{method=\"{method}\"}} {}", calls.count),
    ];
    buckets.chain(totals).collect()
}
