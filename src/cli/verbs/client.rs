//! Calls to the daemon that several verbs share.

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use serde_json::Value;
use tokio::sync::OnceCell;
use tonic::transport::Channel;
use tonic::{Response, Status, Streaming};

use super::targets::{Targets, query};
use crate::cli::connect::{self, refusal};
use crate::daemon::Paths;
use crate::error::{self, Error, Result};
use crate::proto::hull::control::v1::control_client::ControlClient;
use crate::proto::hull::control::v1::{self as api, get_request::Form};
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, containers};
use crate::standalone::selector::Selector;
use crate::{bail, ensure};

/// The messages of a streaming call.
pub fn messages<T: 'static + Send>(
    answer: Result<Response<Streaming<T>>, Status>,
) -> Result<BoxStream<'static, Result<T>>> {
    Ok(answer.map_err(refusal)?.into_inner().map_err(refusal).boxed())
}

pub fn control(channel: Channel) -> ControlClient<Channel> {
    ControlClient::new(channel).max_decoding_message_size(usize::MAX)
}

pub fn parse(item: &api::Item) -> Result<Value> {
    Ok(serde_json::from_slice(&item.json)?)
}

/// Connects when first used, so that mistakes in arguments are reported without a daemon.
pub struct Client {
    paths: Paths,
    channel: OnceCell<Channel>,
}

impl Client {
    pub fn new(paths: &Paths) -> Self {
        Self { paths: paths.clone(), channel: OnceCell::new() }
    }

    pub async fn api(&self) -> Result<ControlClient<Channel>> {
        Ok(control(self.channel.get_or_try_init(|| connect::running(&self.paths)).await?.clone()))
    }

    pub async fn listings(
        &self,
        query: api::Query,
        form: Form,
        watch: bool,
    ) -> Result<BoxStream<'static, Result<api::Listing>>> {
        messages(self.api().await?.get(api::GetRequest { query: Some(query), form: form.into(), watch }).await)
    }

    pub async fn listing(&self, query: api::Query, form: Form) -> Result<api::Listing> {
        Ok(self.listings(query, form, false).await?.try_next().await?.unwrap_or_default())
    }

    pub async fn objects(&self, queries: impl IntoIterator<Item = api::Query>) -> Result<Vec<Value>> {
        let mut objects = Vec::new();
        for query in queries {
            for item in self.listing(query, Form::Objects).await?.items {
                objects.push(parse(&item)?);
            }
        }
        Ok(objects)
    }

    /// The objects that arguments name; there must be some.
    pub async fn targets(&self, targets: &Targets, words: &[String]) -> Result<Vec<Value>> {
        let objects = self.objects(targets.chosen_queries(words)?).await?;
        ensure!(!objects.is_empty(), NotFound, "no matching resources found");
        Ok(objects)
    }

    /// Each version of one object, from the present one on. `None` stands for its absence.
    pub async fn versions(&self, query: api::Query) -> Result<BoxStream<'static, Result<Option<Value>>>> {
        let listings = self.listings(query, Form::Objects, true).await?;
        let version = |listing: api::Listing| listing.items.first().filter(|item| !item.is_gone).map(parse).transpose();
        Ok(listings
            .map(move |listing| version(listing?))
            .chain(stream::iter([Err(Error::new(error::Kind::Failed, "the daemon hung up"))]))
            .boxed())
    }

    /// The objects of a kind that a workload's or a Service's selector matches.
    pub async fn selected(&self, owner: &Value, kind: Kind) -> Result<Vec<Value>> {
        let selector = Selector::of(owner);
        let wanted = api::Query { label_selector: selector.to_string(), ..query(kind, owner.namespace(), None) };
        self.objects((!selector.is_empty()).then_some(wanted)).await
    }

    /// Whether the patch changed anything.
    pub async fn patch(&self, object: &Value, patch: Value) -> Result<bool> {
        let request = api::PatchRequest { query: Some(query_for(object)), merge_patch: patch.to_string().into() };
        let answer = self.api().await?.patch(request).await.map_err(refusal)?.into_inner();
        Ok(answer.outcomes.iter().any(|outcome| outcome.verb != "unchanged"))
    }

    /// What `web` or `deployment/web` names, and the pod that stands for it: a ready one if there is any.
    pub async fn pod(&self, namespace: &str, word: &str) -> Result<(Value, Value)> {
        let (kind, name) = word.split_once('/').unwrap_or(("pod", word));
        let object =
            self.objects([query(Kind::from_argument(kind)?, namespace, Some(name))]).await?.pop().unwrap_or_default();
        let pods =
            if object["kind"] == "Pod" { vec![object.clone()] } else { self.selected(&object, Kind::Pod).await? };
        let best = pods.into_iter().max_by_key(|pod| {
            (!pod.is_deleting(), pod.has_condition("Ready"), pod["status"]["phase"] == "Running", pod.created())
        });
        let Some(pod) = best else { bail!(NotFound, "{word} has no pod") };
        Ok((object, pod))
    }
}

pub fn query_for(object: &Value) -> api::Query {
    query(Kind::of(object), object.namespace(), Some(object.name()))
}

/// The container that was asked for, or else the pod's default one.
pub fn container_name(pod: &Value, asked: Option<&str>, quiet: bool) -> api::ContainerName {
    let annotated = Some(pod.annotation("kubectl.kubernetes.io/default-container")).filter(|name| !name.is_empty());
    let container = asked.or(annotated).unwrap_or_else(|| {
        let (first, all) = (
            pod["spec"]["containers"][0]["name"].text(),
            containers(&pod["spec"]).map(|container| container["name"].text()),
        );
        let all: Vec<&str> = all.collect();
        if all.len() > 1 && !quiet {
            eprintln!("Defaulted container {first:?} out of: {}", all.join(", "));
        }
        first
    });
    api::ContainerName { namespace: pod.namespace().into(), pod: pod.name().into(), container: container.into() }
}
