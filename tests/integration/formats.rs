//! What each format version stored must open whole. `tests/formats/README.md` says what a sample holds.

use hull::proto::v1;

use crate::support::*;

#[test]
fn a_root_folder_of_format_1_opens_whole() {
    on_node(async |node| {
        node.kill_daemon();
        sh(&format!(
            "find /var/lib/hull -mindepth 1 -delete; tar -xf {}/tests/formats/1.tar.gz -C /var/lib/hull",
            repository().display()
        ));
        node.start_daemon().await;

        let (sandbox, stored) = (node.sandboxes().await.remove(0), node.containers().await.remove(0));
        assert_eq!((sandbox.state(), sandbox.labels["kept"].as_str()), (v1::PodSandboxState::SandboxNotready, "yes"));
        let status = Container { node, id: stored.id }.status().await;
        assert_eq!((status.exit_code, status.reason.as_str(), status.metadata.unwrap().attempt), (7, "Error", 2));

        let hull = |arguments: &str| succeeded(node.hull().args(arguments.split(' ')));
        assert_eq!(hull("get configmap/sample -o jsonpath={.data.word}"), "plain");
        assert_eq!(hull("get secret/sample -o jsonpath={.data.word}"), "c2VhbGVk");
        let image = Some(v1::ImageSpec { image: "sample:1".into(), ..Default::default() });
        let reader =
            ContainerSpec::script("reader", "cat /image/word").mount_with("", "/image", |mount| mount.image = image);
        assert_eq!(node.pod(PodSpec::on_host_network("reader")).await.output_of(reader).await, "layered");
        assert_eq!(sh("ls /var/lib/hull/damaged"), "");
    });
}
