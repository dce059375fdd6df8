//! Gets a pod its images, by their pull policies and with its pull secrets.

use std::sync::Arc;
use std::time::Instant;

use base64::prelude::*;
use serde_json::Value;

use super::{Obstacle, Worker};
use crate::error;
use crate::error::Result;
use crate::image::{DockerConfig, Image, Progress, Reference};
use crate::proto::hull::images::v1::LayerProgress;
use crate::proto::v1::AuthConfig;
use crate::standalone::kinds::Kind;
use crate::standalone::object::Json;

impl Worker {
    pub(super) async fn image(&self, name: &Value, policy: &Value) -> Result<Arc<Image>, Obstacle> {
        let (name, images) = (name.text(), self.standalone.runtime.images());
        let reference: Reference = name.parse().map_err(Obstacle::named("InvalidImageName"))?;
        match (images.find(name).ok().flatten(), policy.text()) {
            (Some(image), "Never" | "IfNotPresent") => {
                self.note("Pulled", format!("Container image {name:?} already present on machine"));
                Ok(image)
            }
            (None, "Never") => {
                let cause = error!(
                    NotFound,
                    "Container image {name:?} is not present with pull policy of Never; get it with `hull image pull` or `import`"
                );
                Err(Obstacle::named("ErrImageNeverPull")(cause))
            }
            _ => self.pull(name, &reference).await.map_err(Obstacle::named("ErrImagePull")),
        }
    }

    /// How far the pod's pulls have come. One that has ended is reported once more.
    pub fn take_pull_progress(&self) -> Vec<LayerProgress> {
        let mut pulls = self.pulls.lock();
        let layers = pulls.values().flat_map(|(progress, _)| progress.layers()).collect();
        pulls.retain(|_, (_, has_ended)| !*has_ended);
        layers
    }

    /// Tries each login that covers the image, or none if none does.
    async fn pull(&self, name: &str, reference: &Reference) -> Result<Arc<Image>> {
        let (progress, started) = (Progress::default(), Instant::now());
        self.note("Pulling", format!("Pulling image {name:?}"));
        self.pulls.lock().insert(name.into(), (progress.clone(), false));
        let mut logins = self.logins(reference).into_iter();
        let images = self.standalone.runtime.images();
        let mut outcome = images.pull(name, logins.next(), Some(progress.clone())).await;
        while let (Err(_), Some(login)) = (&outcome, logins.next()) {
            outcome = images.pull(name, Some(login), Some(progress.clone())).await;
        }
        self.pulls.lock().entry(name.into()).and_modify(|(_, has_ended)| *has_ended = true);
        outcome.inspect(|_| {
            self.note("Pulled", format!("Successfully pulled image {name:?} in {:.0?}", started.elapsed()))
        })
    }

    /// From the pod's secrets, and then, as a kubelet does, from the daemon's own Docker settings.
    fn logins(&self, reference: &Reference) -> Vec<AuthConfig> {
        let pod = self.pod();
        let mut configs = Vec::new();
        for name in pod["spec"]["imagePullSecrets"].items().iter().map(|secret| secret["name"].text()) {
            let Some(secret) = self.standalone.store.read(|objects| objects.get(Kind::Secret, pod.namespace(), name))
            else {
                self.warn("FailedToRetrieveImagePullSecret", Kind::Secret.not_found(name));
                continue;
            };
            let content = |key: &str| BASE64_STANDARD.decode(secret["data"][key].as_str()?).ok();
            let older = || Some([&b"{\"auths\":"[..], &content(".dockercfg")?, b"}"].concat());
            configs.extend(content(".dockerconfigjson").or_else(older));
        }
        configs.extend(DockerConfig::path().and_then(|path| std::fs::read(path).ok()));
        configs.iter().filter_map(|config| DockerConfig::parse(config).ok()?.credentials(reference)).collect()
    }
}
