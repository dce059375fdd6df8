//! Starts of pods that ask for more than the plain one.

use std::time::Duration;

use hull::error::Result;
use hull::proto::v1::NamespaceMode::{Node, Pod as Cni};

use crate::pod::Pod;
use crate::pods::{life_of, turns};
use crate::pulls;
use crate::report::Report;
use crate::runtime::Runtime;

#[derive(Clone, Copy)]
enum Shape {
    Containers,
    Mounts,
    Seccomp,
    Users,
    Layers,
}

const SHAPES: [(Shape, &str); 5] = [
    (Shape::Containers, "Start a pod of 10 containers, host network"),
    (Shape::Mounts, "Start a pod with 30 mounts, host network"),
    (Shape::Seccomp, "Start a pod with RuntimeDefault seccomp, host network"),
    (Shape::Users, "Start a pod in a user namespace, CNI"),
    (Shape::Layers, "Start a pod of a 100-layer image, host network"),
];
const LAYERED: &str = "many-layers";

async fn start(runtime: &Runtime, shape: Shape) -> Result<Duration> {
    let plain = |network| Pod::prepare(runtime, network);
    let pod = match shape {
        Shape::Containers => plain(Node)?.with_containers(10),
        Shape::Mounts => plain(Node)?.with_mounts(30)?,
        Shape::Seccomp => plain(Node)?.with_seccomp(),
        Shape::Users => plain(Cni)?.with_user_namespace(),
        Shape::Layers => plain(Node)?.with_image(runtime.image_if_absent(&pulls::reference(LAYERED)).await?),
    };
    Ok(life_of(pod).await?.0)
}

pub async fn measure(all: &[Runtime], samples: usize, report: &mut Report) -> Result<()> {
    for (shape, title) in SHAPES {
        // The first start is not counted. It shows which peers can do this at all.
        start(&all[0], shape).await?;
        let mut able = vec![&all[0]];
        for peer in &all[1..] {
            match start(peer, shape).await {
                Ok(_) => able.push(peer),
                Err(error) => eprintln!("no figure for \"{title}\": {error}"),
            }
        }
        for runtime in turns(&able, samples) {
            report.time(title, &runtime.name, start(runtime, shape).await?);
        }
    }
    for runtime in all {
        runtime.remove_image(&pulls::reference(LAYERED)).await?;
    }
    Ok(())
}
