//! Requests about running containers: logs, sessions, forwarded ports and usage.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{self, StreamExt, TryStreamExt};
use jiff::Timestamp;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use super::Messages;
use super::query::Query;
use crate::error::Result;
use crate::proto::hull::control::v1::{self as api, session_input::Input};
use crate::runtime::{Container, Streams, TerminalSize};
use crate::standalone::kinds::Kind;
use crate::standalone::object::Json;
use crate::standalone::pod::{Slot, Worker};
use crate::standalone::{Standalone, logs};
use crate::task::blocking;
use crate::{bail, ensure, error};

const CHUNK: usize = 64 << 10;
/// CPU use is measured over this long.
const SAMPLE: Duration = Duration::from_millis(500);

fn worker(standalone: &Standalone, name: &api::ContainerName) -> Result<Arc<Worker>> {
    let pod = standalone.store.read(|objects| objects.get(Kind::Pod, &name.namespace, &name.pod));
    let pod = pod.ok_or_else(|| Kind::Pod.not_found(&name.pod))?;
    standalone
        .worker(&pod)
        .ok_or_else(|| error!(Precondition, "pod {:?} is not being run; is `hull serve` running?", name.pod))
}

fn in_slot<T>(worker: &Worker, name: &api::ContainerName, look: impl FnOnce(&Slot) -> Result<T>) -> Result<T> {
    let state = worker.state.borrow();
    let slot = state.slots.iter().find(|slot| slot.name == name.container);
    look(slot.ok_or_else(|| error!(Invalid, "container {} is not valid for pod {}", name.container, name.pod))?)
}

impl From<logs::Output> for api::Output {
    fn from(output: logs::Output) -> Self {
        Self { data: output.data, is_stderr: output.is_stderr, exit_code: None }
    }
}

pub async fn logs(standalone: &Standalone, request: api::LogsRequest) -> Result<Messages<api::Output>> {
    let name = request.name.unwrap_or_default();
    let (worker, subject) =
        (worker(standalone, &name)?, format!("container {:?} in pod {:?}", name.container, name.pod));
    let (attempt, container) = in_slot(&worker, &name, |slot| {
        // While a container waits to restart, its newest run is also its previous one.
        let back = request.previous && slot.last_state["terminated"]["containerID"] != slot.id;
        match slot.attempt.and_then(|attempt| attempt.checked_sub(back.into())) {
            Some(attempt) => Ok((attempt, slot.container.clone().filter(|_| request.follow && !request.previous))),
            None if request.previous => bail!(Invalid, "previous terminated {subject} not found"),
            None => bail!(Precondition, "{subject} is waiting to start: {}", slot.state["waiting"]["reason"].text()),
        }
    })?;
    let since = request.since_unix_seconds.map(Timestamp::from_second).transpose()?;
    let (path, options) = (
        worker.folder.log(&name.container, attempt),
        logs::Options { tail: request.tail, since, timestamps: request.timestamps },
    );
    Ok(blocking(move || logs::Reader::open(&path, options)).await?.stream(container).map_ok(Into::into).boxed())
}

fn output(reader: impl AsyncRead + Send + 'static, is_stderr: bool) -> Messages<api::Output> {
    ReaderStream::with_capacity(reader, CHUNK)
        .map(move |data| Ok(api::Output { data: data?.into(), is_stderr, exit_code: None }))
        .boxed()
}

/// Runs `input` for as long as `messages` is wanted.
fn alongside<T: Send + 'static>(
    messages: Messages<T>,
    input: impl Future<Output: Send + 'static> + Send + 'static,
) -> Messages<T> {
    let task = AbortOnDropHandle::new(tokio::spawn(input));
    messages.inspect(move |_| _ = &task).boxed()
}

pub async fn session(
    standalone: &Standalone,
    mut inputs: Streaming<api::SessionInput>,
) -> Result<Messages<api::Output>> {
    let Some(Input::Start(start)) = inputs.message().await?.and_then(|first| first.input) else {
        bail!(Invalid, "a session must start by naming its container")
    };
    let name = start.name.unwrap_or_default();
    let container = in_slot(&*worker(standalone, &name)?, &name, |slot| {
        let running = slot
            .container
            .clone()
            .filter(|_| slot.exit_code().is_none() && slot.last_state["terminated"]["containerID"] != slot.id);
        running
            .ok_or_else(|| error!(Precondition, "container {:?} in pod {:?} is not running", name.container, name.pod))
    })?;
    let streams = Streams { stdin: start.stdin, stdout: true, stderr: !start.tty, tty: start.tty };
    let session = if start.command.is_empty() {
        container.attach(streams).await?
    } else {
        container.exec(start.command, streams).await?
    };
    let readers = [(session.stdout, false), (session.stderr, true)]
        .into_iter()
        .filter_map(|(reader, is_stderr)| Some(output(reader?, is_stderr)));
    let exit = stream::once(session.exit).map_ok(|code| api::Output { exit_code: Some(code), ..Default::default() });
    Ok(alongside(stream::select_all(readers).chain(exit).boxed(), feed(inputs, session.stdin, session.resize)))
}

async fn feed(
    mut inputs: Streaming<api::SessionInput>,
    mut stdin: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    resize: Option<mpsc::Sender<TerminalSize>>,
) {
    while let Ok(Some(api::SessionInput { input })) = inputs.message().await {
        match (input, &mut stdin, &resize) {
            // A process that has closed its input loses the rest, as in a pipe.
            (Some(Input::Data(data)), Some(stdin), _) => drop(stdin.write_all(&data).await),
            (Some(Input::EndOfInput(_)), ..) => stdin = None,
            (Some(Input::Resize(size)), _, Some(resize)) => {
                _ = resize.send(TerminalSize { width: size.width as u16, height: size.height as u16 }).await
            }
            _ => {}
        }
    }
}

pub async fn forward(
    standalone: &Standalone,
    mut inputs: Streaming<api::ForwardInput>,
) -> Result<Messages<api::Output>> {
    let first = inputs.message().await?.unwrap_or_default();
    let name = first.name.unwrap_or_default();
    let sandbox = worker(standalone, &name)?.state.borrow().sandbox.clone().filter(|sandbox| sandbox.is_ready());
    let sandbox = sandbox.ok_or_else(|| error!(Precondition, "pod {:?} is not running", name.pod))?;
    let (reader, mut writer) = sandbox.dial(first.port.try_into()?).await?.into_split();
    // Dropping the writer ends the pod's input.
    let feed = async move {
        while let Ok(Some(input)) = inputs.message().await
            && writer.write_all(&input.data).await.is_ok()
        {}
    };
    Ok(alongside(output(reader, false), feed))
}

pub async fn top(standalone: &Standalone, query: api::Query) -> Result<api::Usages> {
    let query = Query::new(Some(query))?;
    ensure!(query.kind == Kind::Pod, Invalid, "only pods have usage");
    let mut running = Vec::new();
    for pod in standalone.store.read(|objects| query.find(objects))? {
        let Some(worker) = standalone.worker(&pod) else { continue };
        running.extend(worker.state.borrow().slots.iter().filter(|slot| slot.is_running()).filter_map(|slot| {
            let usage = api::Usage {
                namespace: pod.namespace().into(),
                pod: pod.name().into(),
                container: slot.name.clone(),
                ..Default::default()
            };
            Some((usage, slot.container.clone()?))
        }));
    }
    let measure = move || {
        let before: Vec<_> = running.iter().map(|(_, container)| sample(container)).collect();
        std::thread::sleep(SAMPLE);
        // A container that has ended meanwhile is left out.
        let usages = running.into_iter().zip(before).filter_map(|((usage, container), before)| {
            let ((then, used_before, _), (now, used, memory_bytes)) = (before?, sample(&container)?);
            Some(api::Usage {
                millicores: used.saturating_sub(used_before).div_ceil((now - then).as_micros() as u64),
                memory_bytes,
                ..usage
            })
        });
        Ok(api::Usages { usages: usages.collect() })
    };
    blocking(measure).await
}

/// The time, the CPU nanoseconds so far, and the working set.
fn sample(container: &Container) -> Option<(Instant, u64, u64)> {
    let stats = container.stats().ok()?;
    Some((Instant::now(), stats.cpu?.usage_core_nano_seconds?.value, stats.memory?.working_set_bytes?.value))
}
