//! A container's life, as CRI reports it.

use crate::support::*;

#[test]
fn endings_have_their_codes_and_reasons() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::new("endings")).await;
        let ending = async |name, script| pod.start(ContainerSpec::script(name, script)).await.ending().await;
        assert_eq!(ending("succeeds", "true").await, (0, "Completed".into()));
        assert_eq!(ending("fails", "exit 7").await, (7, "Error".into()));
        assert_eq!(ending("pretends", "exit 137").await, (137, "Error".into()));
    });
}
